"""One rank: a pytest session of its own, which runs the tests that the parent names.

Nothing of a test is pickled. The rank collects the same files and sets up the same fixtures, so
any parameter or fixture works, and assertions are explained as usual.
"""

import faulthandler
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import pytest
import torch
import torch.distributed as dist
from _pytest.runner import runtestprotocol
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from modestack.testing._devices import enable_sim
from modestack.testing._ranks.marker import MESH
from modestack.testing._ranks.pool import Done, Job, Launch, Outcome, RankResult

_IMPORT_SEED = 0x5EED_1DE5  # Ranks must agree on parameters that are drawn at import.

# Options that would have every rank repeat what is the parent's job, or wait for a terminal.
_PARENT_ONLY = {
    "cacheclear": False,
    "dist": "no",
    "lf": False,
    "log_file": os.devnull,
    "numprocesses": 0,
    "stepwise": False,
    "trace": False,
    "usepdb": False,
    "xmlpath": None,
}


class Worker:
    """A pytest plugin that takes over the session's loop."""

    def __init__(self, pipe: Connection, folder: Path, launch: Launch) -> None:
        self.pipe, self.folder, self.launch = pipe, folder, launch
        self.rank = int(os.environ["RANK"])
        self.items: dict[str, pytest.Item] = {}
        self.collection_errors: list[str] = []
        self.job: Job | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_PARENT_ONLY, basetemp=self.folder / f"tmp{self.rank}")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.config.stash[MESH] = self.make_mesh()
        session.perform_collect(self.launch.files)
        if torch.initial_seed() == _IMPORT_SEED:  # With no seed, ranks differ, as under torchrun.
            torch.seed()
        return True

    def make_mesh(self) -> DeviceMesh:
        size, device_type = int(os.environ["WORLD_SIZE"]), self.launch.device_type
        if device_type != "cpu":
            torch.accelerator.set_device_index(0 if self.launch.share_device else self.rank)
        native = dist.get_default_backend_for_device(device_type)
        store = (self.folder / "store").as_uri()
        backend = native if native == "gloo" else f"cpu:gloo,{device_type}:{native}"
        dist.init_process_group(backend, store, rank=self.rank, world_size=size)
        # The default group takes cpu tensors, for a test's own use. The mesh's does not, just as
        # in a program that starts with `init_device_mesh("cuda", ...)`.
        override: Any = None if native == "gloo" else {0: native}
        return init_device_mesh(device_type, (size,), backend_override=override)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items[item.nodeid] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        world = dist.group.WORLD
        while True:
            self.pipe.send(Done(reusable=dist.group.WORLD is world))
            self.job = self.pipe.recv()
            if self.job is None:
                self.tear_down(session, keeping=None)
                self.pipe.send(Done(reusable=False))
                return True
            self.run(session, self.job.nodeid)

    def run(self, session: pytest.Session, nodeid: str) -> None:
        item = self.items.get(nodeid)
        if item is None:
            why = self.collection_errors or ["Its id must be the same in every process."]
            self.tell("failed", "\n".join([f"This rank did not collect {nodeid}.", *why]))
            return
        # The next test is unknown until it comes, so wider fixtures are kept until then.
        self.tear_down(session, keeping=item)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=cast(pytest.Item, item.parent))

    def tear_down(self, session: pytest.Session, keeping: pytest.Item | None) -> None:
        try:
            session._setupstate.teardown_exact(keeping)
        except (Exception, pytest.fail.Exception):
            self.tell("failed", f"In a wider fixture's teardown:\n{traceback.format_exc()}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item) -> bool:
        runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        # Told at once: teardown may never end, if it needs the other ranks.
        report = yield
        if call.excinfo is None:
            return report
        if hasattr(report, "wasxfail"):
            self.tell("xfailed", report.wasxfail)
        elif report.skipped:
            self.tell("skipped", str(call.excinfo.value))
        else:
            self.tell("failed", report.longreprtext)
        return report

    def tell(self, outcome: Outcome, text: str) -> None:
        self.pipe.send(RankResult(outcome, self.rank, text))

    @pytest.fixture
    def tmp_path(self) -> Path:
        """The parent's folder, so that ranks can share files."""
        assert self.job is not None
        return self.job.tmp_path


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    pipe, folder = Connection(int(sys.argv[1])), Path(sys.argv[2])
    threading.Thread(target=_die_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    launch: Launch = pipe.recv()
    random.seed(_IMPORT_SEED)
    torch.manual_seed(_IMPORT_SEED)
    if launch.sim:
        enable_sim()
    with (folder / f"rank{os.environ['RANK']}.trace").open("w") as trace:
        faulthandler.register(signal.SIGUSR1, trace, all_threads=False)
        args = ["-p", "modestack.testing.plugin", "--capture=no", "--color=no"]
        cut = launch.args.index("--") if "--" in launch.args else len(launch.args)
        code = pytest.main(
            [*launch.args[:cut], *args, *launch.args[cut:]], [Worker(pipe, folder, launch)]
        )
    sys.exit(code)


if __name__ == "__main__":
    main()
