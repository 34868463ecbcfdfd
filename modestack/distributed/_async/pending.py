"""The collectives in flight in this process, and the memory that each reads and writes.

On gloo, a second `wait()` hangs a send or a receive and overwrites a reduce-scatter's output, and
`is_completed()` stays false for those until the first. On NCCL, `wait()` orders the current stream
and no other. So torch's work is waited for only here, once a stream, and users get a `Handle`.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch.collectives import API_MODULE, is_batching, is_tracing, source_rank
from modestack._torch.disable import no_torch_function, writing_with_modes_disabled
from modestack.distributed._async.memory_regions import Region, regions

# Oldest first. Threads share it, so loop over a copy.
pending: dict["Transfer", None] = {}


def _stream(device: torch.device) -> Hashable:
    return None if device.type in ("cpu", "meta") else torch.accelerator.current_stream(device)


class Transfer:
    """One collective, from its start until it is known to be over."""

    limit: ClassVar[int] = 128  # how many may be pending
    patience: ClassVar[float] = 3.0  # seconds to wait for the oldest before raising the limit

    def __init__(
        self,
        name: str,
        work: dist.Work | None,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        note_wait: Callable[[], None] | None,
    ) -> None:
        self.name, self.site = _origin(name)
        self.tensors = (*reads, *writes)  # held, so that their addresses stay theirs
        with no_torch_function():
            self.reads, self.writes = regions(reads), regions(writes)
            self.device = self.tensors[0].device
        self.work = work
        self.future: torch.futures.Future[Any] | None = None
        self.failure: str | None = None
        self.owners: list[dict[Transfer, None]] = []
        self._note_wait = note_wait
        self._streams: set[Hashable] = set()  # those that have waited
        self._lock = threading.Lock()
        # Python keeps the overriding methods, so C++'s reference to the handle is not enough.
        self.handle = None if work is None else Handle(self, work)

    def join(self, owner: dict["Transfer", None]) -> None:
        """Stays in `owner` until it is over."""
        owner[self] = None
        self.owners.append(owner)

    def blocks(self, reads: Sequence[Region], writes: Sequence[Region]) -> bool:
        return any(
            ours.overlaps(used) for ours in self.writes for used in (*reads, *writes)
        ) or any(ours.overlaps(used) for ours in self.reads for used in writes)

    def wait(self, timeout: timedelta | None = None) -> None:
        """Orders the current stream after the collective. A failure is raised, and ends it."""
        if self._note_wait is not None:
            self._note_wait()
        self._settle(timeout)
        if self.failure is not None:
            self._forget()
            raise RuntimeError(f"{self.name}, started at {self.site}, failed: {self.failure}")

    def poll(self) -> bool:
        """Whether it is over. One that failed stays pending, to be raised at the use."""
        work = self.work
        if work is not None and work.is_completed():
            self._settle()
        return not self.tensors or self.failure is not None

    def finish(self) -> None:
        """Blocks the host until it is over, without raising."""
        self._settle()
        while not self.poll():
            time.sleep(0.001)

    def _settle(self, timeout: timedelta | None = None) -> None:
        future, work = self.future, self.work
        if future is not None and future.done() and work is not None and not work.is_completed():
            # Gloo runs a future's callbacks before it completes the work, so one would hang below.
            future.wait()
            return
        stream = _stream(self.device)
        with self._lock:
            work = self.work
            if not self.tensors or self.failure is not None or (work is None and is_batching()):
                return
            if work is None:
                # NCCL gives no work for the members of a batch, so wait for the whole device.
                if stream is not None:
                    torch.accelerator.synchronize(self.device)
            elif stream not in self._streams:
                try:
                    with writing_with_modes_disabled(
                        self.tensors
                    ):  # gloo's reduce-scatter copies in here
                        work.wait(timeout) if timeout else work.wait()
                except RuntimeError as error:
                    if timeout and not work.is_completed():
                        raise  # only this wait has run out
                    self.failure = str(error)
                    return
                self._streams.add(stream)
            if work is None or stream is None or work.is_completed():
                self._forget()

    def _forget(self) -> None:
        for owner in self.owners:
            owner.pop(self, None)
        self.tensors = ()
        self.work = self.future = self.handle = self._note_wait = None


class Handle(dist.Work):
    """What the caller gets in place of torch's work. It may be waited for any number of times."""

    _orphans: ClassVar[deque["Handle"]] = deque(maxlen=1024)

    def __init__(self, transfer: Transfer, work: dist.Work) -> None:
        super().__init__()
        self.transfer = transfer
        self._work: Any = work
        self._waited = False

    def __del__(self) -> None:
        # C++, DDP's reducer for one, may be about to wait, and would hang without this object.
        # So it lives on for a while, holding no tensor.
        if not self._waited:
            self._work = None
            self._orphans.append(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.transfer.wait(timeout)
        self._waited = True
        return True

    def is_completed(self) -> bool:
        return self.transfer.poll()

    def get_future(self) -> Any:
        future = self._work.get_future()
        if self.transfer.work is not None:
            self.transfer.future = future
        return future

    def _source_rank(self) -> int:
        return source_rank(self._work)

    def __getattribute__(self, name: str) -> Any:
        # `__getattr__` would not do: the base class has these methods, and knows nothing.
        inherited = name in vars(dist.Work) and name not in vars(Handle)
        if inherited and name not in ("boxed", "unbox") and not name.startswith(("__", "_pybind")):
            return getattr(self._work, name)
        return super().__getattribute__(name)


def _origin(operator: str) -> tuple[str, str]:
    """The collective as the user spelled it, and the line that did."""
    name, site = operator.strip("_"), None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == API_MODULE:  # the outermost counts, since users' modes may lie between
            name, site = frame.f_code.co_name, None
        elif site is None and module.partition(".")[0] not in ("torch", "modestack", "contextlib"):
            site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return name, site or "an unknown line"


def wait_for(reads: Sequence[Region], writes: Sequence[Region]) -> None:
    """Waits for whatever writes to `reads`, and for whatever touches `writes`."""
    for transfer in list(pending):
        if transfer.blocks(reads, writes):
            transfer.wait()


def make_room() -> None:
    """Drops what is over and, at the limit, waits for the oldest."""
    if is_tracing():  # a trace must not depend on timing
        return
    for transfer in list(pending):
        transfer.poll()
    waiting = list(pending)
    if len(waiting) < Transfer.limit or is_batching():
        return
    # The oldest may need a message that we have yet to send, so this wait must be one that we can
    # walk away from. A timeout would not do: on gloo it closes the connection.
    waiter = threading.Thread(target=waiting[0].finish, daemon=True)
    waiter.start()
    waiter.join(Transfer.patience)
    if waiter.is_alive():
        Transfer.limit *= 2
    elif waiting[0].failure is not None:
        waiting[0].wait()
