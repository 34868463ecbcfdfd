"""Torch's own stack of function modes, and its two other records of the default device.

Dynamo can trace `entries` and `replace`.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from modestack._torch import private_names
from modestack._torch.disable import no_torch_function

with private_names():
    from torch import _GLOBAL_DEVICE_CONTEXT as record_of_default
    from torch._C import _current_graph_task_id, _get_default_device
    from torch._C import _get_function_stack_at as entry_at
    from torch._C import _is_torch_function_mode_enabled as modes_apply
    from torch._C import _len_torch_function_stack as depth
    from torch._C import _pop_torch_function_stack as pop
    from torch._C import _push_on_torch_function_stack as push
    from torch.utils import _device
    from torch.utils._device import DeviceContext

__all__ = [
    "DeviceContext",
    "ThreadState",
    "bare_device",
    "depth",
    "entries",
    "entry_at",
    "in_backward",
    "in_handler",
    "modes_apply",
    "notes",
    "pop",
    "push",
    "record_of_default",
    "recorded",
    "replace",
    "scope_passed",
    "set_guarded_device",
    "set_recorded",
]


def entries() -> list[TorchFunctionMode]:
    """The stack, bottom first."""
    return [entry_at(index) for index in range(depth())]


def replace(new: Sequence[TorchFunctionMode]) -> None:
    for _ in range(depth()):
        pop()
    for entry in new:
        push(entry)


def _handler_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__torch_function__":
            yield frame
        frame = frame.f_back


def in_handler() -> bool:
    """Whether a call is being handled. Torch pops modes for that, and keeps no note of it."""
    return any(_handler_frames())


def scope_passed(func: object, handler: object) -> DeviceContext | None:
    """The innermost `with torch.device` that this call of `func` met on its way to `handler`."""
    found = None
    for frame in list(_handler_frames())[1:]:
        if frame.f_code is getattr(handler, "__code__", None):
            break  # an earlier call, inside which this one is made
        variables = frame.f_locals
        if type(variables.get("self")) is DeviceContext and variables.get("func") is func:
            found = variables["self"]
    return found


def in_backward() -> bool:
    return _current_graph_task_id() != -1


def recorded() -> DeviceContext | None:
    """The context that `torch.set_default_device` will exit the next time this thread calls it."""
    return getattr(record_of_default, "device_context", None)


def set_recorded(context: DeviceContext | None) -> None:
    record_of_default.device_context = context


def set_guarded_device(device: torch.device | None) -> None:
    """Sets the process-wide copy of the default that `torch.compile` guards on."""
    _device.CURRENT_DEVICE = device


def bare_device() -> torch.device:
    """Where tensors go with no mode on: cpu, unless `set_default_tensor_type` says otherwise."""
    with no_torch_function():
        return torch.device(_get_default_device())


class _Notes(threading.local):
    state: Any = None


# The core's notes on this thread's stack. They live here so that `ThreadState` is complete.
notes = _Notes()


class ThreadState(NamedTuple):
    """All that decides what a thread has on, for a test runner to put back after a leak."""

    stack: list[TorchFunctionMode]
    recorded: DeviceContext | None
    guarded: torch.device | None
    notes: Any

    @classmethod
    def now(cls) -> "ThreadState":
        return cls(entries(), recorded(), _device.CURRENT_DEVICE, notes.state)

    def reinstate(self) -> None:
        replace(self.stack)
        set_recorded(self.recorded)
        set_guarded_device(self.guarded)
        notes.state = self.notes
