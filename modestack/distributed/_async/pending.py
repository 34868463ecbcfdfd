"""The collectives in flight in this process, and the memory that each reads and writes.

On gloo, a second `wait()` hangs a send or a receive and overwrites a reduce-scatter's output, and
`is_completed()` stays false for those until the first. On NCCL, `wait()` returns at once, having
ordered the current stream and no other. So torch's `Work` is waited for only here, and only once.
An event then takes its place, for other streams to wait on.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from itertools import chain, islice

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._callsite import entry_into
from modestack._torch.collectives import API_MODULE, is_capturing
from modestack._torch.disable import modes_disabled, no_torch_function, writing_with_modes_disabled
from modestack._torch.subclasses import is_wrapper
from modestack.distributed._async.memory_regions import Region, RegionIndex, regions

Owner = dict["Collective", None]  # an ordered set, which a collective leaves when it is over


class Collective:
    """One collective, or one batch, from its start until it is known to be over."""

    def __init__(self, operator: str, device: torch.device | None, uses_streams: bool) -> None:
        """`device` is the accelerator that holds its tensors, if one does."""
        function, self.site = entry_into(API_MODULE)
        self.name = function or operator.strip("_")
        self.is_point_to_point = operator.startswith(("send", "recv"))
        self.device, self.uses_streams = device, uses_streams
        self._started_on = None if device is None else torch.accelerator.current_stream(device)
        self.work: dist.Work | None = None  # None before a batch has ended, and after the wait
        self.handle: dist.Work | None = None  # held for C++ callers, who cannot keep it alive
        self.future: torch.futures.Future[object] | None = None
        self.note_wait: Callable[[], None] | None = None
        self.is_waited = False
        self.failure: str | None = None
        self._tensors: list[Tensor] = []  # held, so that their addresses stay theirs
        self._copies: list[tuple[Tensor, Tensor]] = []
        self.owners: list[Owner] = []
        self._event: torch.Event | None = None
        self._streams: set[torch.Stream] = set()  # those that are ordered after it
        self._captured = False  # whether the event belongs to a graph
        self._waiting, self._copying = threading.Lock(), threading.Lock()

    def __str__(self) -> str:
        return f"{self.name}, started at {self.site}"

    def add(
        self,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        copies: Sequence[tuple[Tensor, Tensor]],
    ) -> None:
        """Guards these tensors. Each of `copies` is a target, and its source once we are done."""
        self._tensors += (*reads, *writes)
        self._copies += copies
        with no_torch_function():
            pending.add(self, regions(reads), regions(writes))

    def join(self, owner: Owner | None) -> None:
        if owner is not None and self not in owner:
            owner[self] = None
            self.owners.append(owner)

    def wait(self, timeout: timedelta | None = None) -> None:
        """Orders the current stream after the collective. A failure is raised, and ends it."""
        if self.note_wait is not None:
            self.note_wait()
        self.settle(timeout)
        if self.failure is not None:
            self.release()
            raise RuntimeError(f"{self}, failed: {self.failure}")
        if self._event is not None:
            self._order_stream(self._event)

    def poll(self) -> bool:
        """Whether it has ended, without blocking. A failure stays, to be raised at a use."""
        work = self.work
        if work is not None and not self._is_capturing() and work.is_completed():
            self.settle()
        return self.is_waited or self.failure is not None

    def settle(self, timeout: timedelta | None = None) -> None:
        """Waits for torch's `Work`, unless that has been done, and notes a failure."""
        future, work = self.future, self.work
        if work is None:
            return
        # Gloo's threads run a future's callbacks before they complete the work, so one would hang
        # below. NCCL's future is done from the start, and that of a batch orders no stream.
        is_main = threading.get_ident() == threading.main_thread().ident
        if (
            not (self.uses_streams or is_main)
            and future
            and future.done()
            and not work.is_completed()
        ):
            future.wait()
            self._copy_back()
            return
        if not self._waiting.acquire(timeout=timeout.total_seconds() if timeout else -1):
            raise RuntimeError(f"The wait for {self}, timed out.")
        try:
            if self.work is not None and self.failure is None:
                self._wait_for(work, timeout)
        finally:
            self._waiting.release()

    def _wait_for(self, work: dist.Work, timeout: timedelta | None) -> None:
        try:
            with writing_with_modes_disabled(self._tensors):  # Gloo's reduce-scatter copies here.
                work.wait(timeout) if timeout else work.wait()
            self.finish()
        except RuntimeError as error:
            if timeout and not work.is_completed():
                raise  # Only this wait has run out.
            self.failure = str(error)

    def finish(self) -> None:
        """Copies results back and lets go. The current stream must be ordered after it already."""
        self._copy_back()
        if self.device is not None:
            stream = torch.accelerator.current_stream(self.device)
            self._streams.add(stream)
            self._event, self._captured = stream.record_event(), self._is_capturing()
        self.release()

    def _copy_back(self) -> None:
        if self._copies:
            with self._copying, writing_with_modes_disabled(self._tensors):
                for target, source in self._copies:
                    target.copy_(source)
                self._copies = []
        if self.device is not None:
            self._record_stream(torch.accelerator.current_stream(self.device))

    def _record_stream(self, stream: torch.Stream) -> None:
        """Keeps the allocator from reusing our tensors before `stream` has got this far.

        We may hold the last reference, as we do to a copy. Freed memory goes straight back to the
        stream that allocated it, which has not waited if the first wait is on another.
        """
        if stream != self._started_on:
            with modes_disabled():
                for tensor in self._tensors:
                    is_plain = tensor.layout is torch.strided and not is_wrapper(tensor)
                    if is_plain and tensor.device == self.device:
                        tensor.record_stream(stream)

    def release(self) -> None:
        """Lets go of the tensors, and of the `Work`, which holds them too."""
        self.is_waited = True
        self.work = self.handle = self.future = self.note_wait = None
        self._tensors, self._copies = [], []
        pending.mark_waited(self, has_event=self._event is not None)

    def _order_stream(self, event: torch.Event) -> None:
        stream = torch.accelerator.current_stream(self.device)
        # CUDA forbids a wait that crosses into a graph or out of one.
        if stream not in self._streams and self._captured == self._is_capturing():
            stream.wait_event(event)
            self._streams.add(stream)

    def is_over(self) -> bool:
        """Whether no stream needs to wait for it any more. Ask only once it has been waited for."""
        if self._is_capturing():
            return False
        return self._event is None or self._captured or self._event.query()

    def _is_capturing(self) -> bool:
        return self.device is not None and is_capturing(self.device)


class Pending:
    """Every collective that a use may have to wait for. Threads share it."""

    def __init__(self) -> None:
        self._unwaited: OrderedDict[Collective, None] = OrderedDict()  # oldest first
        self._on_device: OrderedDict[Collective, None] = OrderedDict()  # only an event is left
        self._reads: RegionIndex[Collective] = RegionIndex()
        self._writes: RegionIndex[Collective] = RegionIndex()
        self._lock = threading.RLock()

    def any(self) -> bool:
        if self._on_device:
            with self._lock:
                while self._on_device and (oldest := next(iter(self._on_device))).is_over():
                    del self._on_device[oldest]
                    self._forget(oldest)
        return bool(self._unwaited or self._on_device)

    def all(self) -> list[Collective]:
        with self._lock:
            return [*self._on_device, *self._unwaited]

    def count_unwaited(self) -> int:
        return len(self._unwaited)

    def oldest_unwaited(self, count: int, skip: int = 0) -> list[Collective]:
        with self._lock:
            return list(islice(self._unwaited, skip, skip + count))

    def in_the_way(self, reads: Sequence[Region], writes: Sequence[Region]) -> list[Collective]:
        """Those that write to `reads`, and those that touch `writes`."""
        with self._lock:
            writers = self._writes.overlapping(chain(reads, writes))
            return list(dict.fromkeys(chain(writers, self._reads.overlapping(writes))))

    def add(self, collective: Collective, reads: list[Region], writes: list[Region]) -> None:
        with self._lock:
            self._unwaited[collective] = None
            self._reads.add(collective, reads)
            self._writes.add(collective, writes)

    def mark_waited(self, collective: Collective, has_event: bool) -> None:
        with self._lock:
            self._unwaited.pop(collective, None)
            if has_event:
                self._on_device[collective] = None
            else:
                self._forget(collective)

    def _forget(self, collective: Collective) -> None:
        self._reads.remove(collective)
        self._writes.remove(collective)
        while collective.owners:
            collective.owners.pop().pop(collective, None)


pending = Pending()


def use(reads: Iterable[Tensor], writes: Iterable[Tensor], whole_storage: bool = False) -> None:
    """Waits for whatever writes to `reads`, and for whatever touches `writes`."""
    with no_torch_function():
        found = regions(reads), regions(writes, whole_storage)
    for collective in pending.in_the_way(*found):
        collective.wait()
