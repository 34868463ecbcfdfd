"""Counts the bytes of sim's live storages, for `torch.accelerator`'s memory functions."""

import dataclasses
import os
import threading
from collections import defaultdict
from typing import Any

import torch

from modestack._torch.sim import runtime


@dataclasses.dataclass
class _Stat:
    """The fields are those of torch's allocators."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0


_bytes: defaultdict[int, _Stat] = defaultdict(_Stat)  # by device index
_lock = threading.RLock()  # The garbage collector may free a storage while this is held.


class Allocation:
    """Counts as `nbytes` on a device for as long as it lives."""

    def __init__(self, index: int, nbytes: int) -> None:
        self.lock, self.stat, self.nbytes = _lock, _bytes[index], nbytes
        with _lock:
            self.stat.allocated += nbytes
            self.stat.current += nbytes
            self.stat.peak = max(self.stat.peak, self.stat.current)

    def __del__(self) -> None:
        with self.lock:  # The module's globals may be gone when Python exits.
            self.stat.freed += self.nbytes
            self.stat.current -= self.nbytes


def _stat(device: runtime.Where) -> _Stat:
    return _bytes[runtime.index_of(device)]


def _device_stats(device: runtime.Where) -> dict[str, Any]:
    # sim caches nothing and rounds nothing up, so the four kinds agree.
    kinds = ("active_bytes", "allocated_bytes", "requested_bytes", "reserved_bytes")
    with _lock:
        return {kind: {"all": dataclasses.asdict(_stat(device))} for kind in kinds}


def _reset_peak(device: runtime.Where) -> None:
    with _lock:
        _stat(device).peak = _stat(device).current


def _reset_accumulated(device: runtime.Where) -> None:
    with _lock:
        _stat(device).allocated = _stat(device).freed = 0


def _free_and_total(device: runtime.Where) -> tuple[int, int]:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total - _stat(device).current, total


def take_over_accelerator() -> None:
    """A Python backend has no allocator, and torch fails an assertion when it asks for one."""
    vars(torch._C).update(
        _accelerator_isAllocatorInitialized=runtime.is_initialized,
        _accelerator_getDeviceStats=_device_stats,
        _accelerator_resetPeakStats=_reset_peak,
        _accelerator_resetAccumulatedStats=_reset_accumulated,
        _accelerator_getMemoryInfo=_free_and_total,
        _accelerator_emptyCache=lambda: None,
        _accelerator_emptyHostCache=lambda: None,
    )
    # Another thread may hold the lock at a fork, and the child frees what it inherited.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
