"""The processes behind ``@pytest.mark.ranks``: starting them, hearing from them, ending them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Literal, NamedTuple

SESSION_SECONDS = 300.0  # for a rank's session to start, or to end
# How long the other ranks may go on once one has stopped. After a failure they are usually stuck in
# a collective, but those that fail too are worth hearing. After a skip they are usually just late.
FAILURE_GRACE_SECONDS = 2.0
SKIP_GRACE_SECONDS = 15.0

Outcome = Literal["died", "failed", "hung", "xfailed", "skipped"]


@dataclass(frozen=True)
class Launch:
    """What a rank needs to repeat the parent's pytest session."""

    device_type: str
    args: tuple[str, ...]
    cwd: str
    sys_path: tuple[str, ...]
    files: tuple[str, ...]
    sim: bool
    share_device: bool


class Job(NamedTuple):
    nodeid: str
    tmp_path: Path


class RankResult(NamedTuple):
    """Anything but a pass. A rank sends any number for a job, then a `Done`."""

    outcome: Outcome
    rank: int
    text: str


class Done(NamedTuple):
    reusable: bool


class _Rank:
    def __init__(self, rank: int, size: int, folder: Path, launch: Launch) -> None:
        self.rank = rank
        self.pipe, theirs = Pipe()
        log = folder / f"rank{rank}.log"
        env = {
            "OMP_NUM_THREADS": "1",
            "PYTHONHASHSEED": "0",  # Every rank must walk a set in the same order.
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "PYTHONPATH": os.pathsep.join(launch.sys_path),
            **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        }
        if launch.share_device:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            env |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        with theirs, log.open("ab") as output:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-um",
                    "modestack.testing._ranks.worker",
                    str(theirs.fileno()),
                    folder,
                ],
                stdin=subprocess.PIPE,  # Its closing tells the rank that we are gone.
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                cwd=launch.cwd,
                env=env,
                start_new_session=True,  # Its own children can then be ended with it.
            )
        self._log = log.open(errors="replace")
        self.send(launch)

    def send(self, message: Launch | Job | None) -> None:
        with contextlib.suppress(OSError):  # A dead rank is reported when we listen to it.
            self.pipe.send(message)

    def receive(self) -> RankResult | Done | None:
        """The next message, if there is one yet."""
        # A child of the rank may keep the pipe open, so silence is no proof of life.
        alive = self.process.poll() is None
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                message: RankResult | Done = self.pipe.recv()
                return message
            if alive:
                return None
        code = self.process.wait()
        how = f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
        return RankResult("died", self.rank, f"The process ended with {how}.")

    def output(self) -> str:
        """What the rank has printed since the last call."""
        return self._log.read()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        self.pipe.close()
        self._log.close()


class Pool:
    """The ranks of one process group. It serves test after test, until one goes wrong."""

    def __init__(self, size: int, launch: Launch) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="modestack-ranks-")
        self._ranks = [_Rank(i, size, Path(self._folder.name), launch) for i in range(size)]
        self._started = False
        self.reusable = False

    def run(self, job: Job, timeout: float) -> list[RankResult]:
        """Runs one test on every rank. No results means that it passed on all."""
        if not self._started:
            if results := self._listen(SESSION_SECONDS):
                return results
            self._started = True
            self.output()  # This drops pytest's banner.
        for rank in self._ranks:
            rank.send(job)
        return self._listen(timeout)

    def output(self) -> list[str]:
        return [rank.output() for rank in self._ranks]

    def close(self) -> list[RankResult]:
        """Ends the ranks. Idle ones first tear down their wider fixtures, which may fail."""
        try:
            if not self.reusable:
                return []
            for rank in self._ranks:
                rank.send(None)
            results = self._listen(SESSION_SECONDS)
            for rank in self._ranks:
                # Coverage and profilers write their data as the process exits.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    rank.process.wait(FAILURE_GRACE_SECONDS)
            return results
        finally:
            for rank in self._ranks:
                rank.kill()
            self._folder.cleanup()

    def _listen(self, timeout: float) -> list[RankResult]:
        self.reusable = False  # It stays so if we are interrupted.
        reusable = True
        results: list[RankResult] = []
        busy = list(self._ranks)
        deadline = time.monotonic() + timeout
        while busy and time.monotonic() < deadline:
            pipes: list[Connection] = [rank.pipe for rank in busy]
            wait(pipes, timeout=0.2)
            for rank in list(busy):
                message = rank.receive()
                if isinstance(message, Done):
                    reusable &= message.reusable
                    busy.remove(rank)
                elif message is not None:
                    results.append(message)
                    skipped = message.outcome == "skipped"
                    reusable &= skipped
                    grace = SKIP_GRACE_SECONDS if skipped else FAILURE_GRACE_SECONDS
                    deadline = min(deadline, time.monotonic() + grace)
                    if message.outcome == "died":
                        busy.remove(rank)
        self.reusable = reusable and not busy
        if busy and not results:
            results = [self._describe_hang(rank, timeout) for rank in busy]
        return results

    def _describe_hang(self, rank: _Rank, timeout: float) -> RankResult:
        trace = Path(self._folder.name, f"rank{rank.rank}.trace")
        rank.process.send_signal(signal.SIGUSR1)  # faulthandler answers even from inside C++.
        time.sleep(0.3)
        stacks = trace.read_text() if trace.exists() else ""
        lines = [s for s in stacks.splitlines() if "/_pytest/" not in s and "/pluggy/" not in s]
        advice = f"Timed out after {timeout:g} s; ranks(n, timeout=seconds) allows longer."
        return RankResult("hung", rank.rank, "\n".join([advice, *lines]))
