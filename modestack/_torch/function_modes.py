"""Torch's own stack of function modes, and its two other records of the default device.

CPython runs a signal handler, and since 3.12 the garbage collector, on entering a function, on a
backward jump and after a call. So `x = pop()` can lose `x` to a KeyboardInterrupt, and a loop of
pops and pushes can stop halfway. Neither happens inside an iterator that is written in C.

Dynamo can trace `entries`, `replace` and `call_under`.
"""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat, starmap
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from modestack._torch import private_names
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import is_dynamo_compiling, skip_own_frame

with private_names():
    from torch import _GLOBAL_DEVICE_CONTEXT
    from torch._C import _current_graph_task_id, _get_default_device
    from torch._C import _get_function_stack_at as entry_at
    from torch._C import _is_torch_function_mode_enabled as modes_apply
    from torch._C import _len_torch_function_stack as depth
    from torch._C import _pop_torch_function_stack as pop
    from torch._C import _push_on_torch_function_stack as push
    from torch.utils import _device
    from torch.utils._device import DeviceContext

    _queue_callback = torch.autograd.Variable._execution_engine.queue_callback

__all__ = ["DeviceContext", "depth", "entry_at", "modes_apply", "pop", "push"]

_T = TypeVar("_T")

# The functions that run with entries off the stack, and put them back when they return.
_HOLD_ENTRIES = frozenset({"__torch_function__", "handle_torch_function", "call_under"})

gate_holds_entries: Callable[[], bool] = bool
"""A gate holds entries too, and has no frame to show for it. `gates` sets this."""

pops: Iterator[TorchFunctionMode] = starmap(pop, repeat(()))
"""`for top in pops:` is `top = pop()`, with no moment at which an interrupt would lose `top`."""

# Running through `pop_all` empties the stack. It takes from `pops` unless the depth is 0, and then
# from an empty iterator. That stops `map`, which unlike other iterators can start again.
_sources: dict[int, Iterator[TorchFunctionMode]] = {0: iter(())}
pop_all = map(next, map(_sources.get, starmap(depth, repeat(())), repeat(pops)))
exhaust = deque[object](maxlen=0).extend


def entries() -> list[TorchFunctionMode]:
    """The stack, bottom first."""
    try:
        return [entry_at(index) for index in range(depth())]
    except RuntimeError:  # The garbage collector has just closed a scope.
        return [entry_at(index) for index in range(depth())]


def replace(new: Sequence[TorchFunctionMode]) -> None:
    """Makes `new` the stack, in one step that nothing can interrupt."""
    if not is_dynamo_compiling():
        exhaust(chain(pop_all, map(push, new)))
        return
    for _ in range(depth()):
        pop()
    for entry in new:
        push(entry)


@skip_own_frame
def call_under(
    stack: Sequence[TorchFunctionMode], func: Callable[..., _T], /, *args: Any, **kwargs: Any
) -> _T:
    """Calls `func` with `stack` in the place of the present one."""
    found = entries() if depth() else []
    if is_dynamo_compiling():
        replace(stack)
        try:
            return func(*args, **kwargs)
        finally:
            replace(found)
    restore = chain(pop_all, map(push, found))
    try:
        exhaust(chain(pop_all, map(push, stack)) if stack else pop_all)
        return func(*args, **kwargs)
    finally:
        exhaust(restore)  # A Python function, such as `replace`, could be interrupted as it began.


def in_handler() -> bool:
    """Whether a call is being handled. Torch pops modes for that, and keeps no note of it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name not in _HOLD_ENTRIES:
        frame = frame.f_back
    return frame is not None or gate_holds_entries()


def scope_passed(func: object, handler: object) -> DeviceContext | None:
    """The innermost `with torch.device` that this call of `func` met on its way to `handler`."""
    if DeviceContext.__torch_function__ is handler:  # After `install()` it meets none.
        return None
    found, code = None, getattr(handler, "__code__", None)
    frame = sys._getframe(2).f_back  # Frame 2 is `handler`'s own.
    # A second frame of `handler` is an earlier call, inside which this one is made.
    while frame is not None and frame.f_code is not code:
        if frame.f_code.co_name == "__torch_function__":
            variables = frame.f_locals
            if type(variables.get("self")) is DeviceContext and variables.get("func") is func:
                found = variables["self"]
        frame = frame.f_back
    return found


def in_backward() -> bool:
    return _current_graph_task_id() != -1


def global_device_context() -> DeviceContext | None:
    """The context that `torch.set_default_device` will exit the next time this thread calls it."""
    return getattr(_GLOBAL_DEVICE_CONTEXT, "device_context", None)


def set_global_device_context(context: DeviceContext | None) -> None:
    _GLOBAL_DEVICE_CONTEXT.device_context = context


def set_current_device(device: torch.device | None) -> None:
    """Sets the process-wide copy of the default that `torch.compile` guards on."""
    _device.CURRENT_DEVICE = device


def bare_device() -> torch.device:
    """Where tensors go with no mode on: cpu, unless `set_default_tensor_type` says otherwise."""
    with no_torch_function():
        return torch.device(_get_default_device())


class _BackwardStorage(dict[str, Any]):
    def __call__(self) -> None:
        """Autograd keeps a callback until the pass ends, which is all that this one is for."""


_backward_storage: weakref.WeakValueDictionary[tuple[int, int], _BackwardStorage]
_backward_storage = weakref.WeakValueDictionary()


def storage() -> dict[str, Any]:
    """Where this thread keeps "device_context", which is torch's, and our "modestack_state".

    Autograd puts the stack back after each hook, and its device threads serve one caller after
    another. So a backward pass has storage of its own on each thread, which ends with the pass.
    Torch's `_stash_obj_in_tls` would do that for us, but 2.11 cannot remove what it stores, and a
    thread that ends with something stored can abort the process.
    """
    if _current_graph_task_id() == -1:
        return _GLOBAL_DEVICE_CONTEXT.__dict__
    key = _current_graph_task_id(), threading.get_ident()
    found = _backward_storage.get(key)
    if found is None:
        found = _backward_storage[key] = _BackwardStorage()
        _queue_callback(found)
    return found


def thread_state() -> Any:
    """Our state outside backward, or None. Unlike `storage`, Dynamo can trace this."""
    return getattr(_GLOBAL_DEVICE_CONTEXT, "modestack_state", None)


class Record(Protocol):
    """What a test runner may know of the core's records."""

    closed: bool
    thread_wide: bool
    site: tuple[str, int] | None

    @property
    def is_layer(self) -> bool: ...
    @property
    def is_marker(self) -> bool: ...
    def describe(self) -> str: ...


class StoredState(Protocol):
    @property
    def records(self) -> Sequence[Record]: ...


class ThreadState(NamedTuple):
    """All that decides what a thread has on, for a test runner to put back after a leak."""

    stack: list[TorchFunctionMode]
    context: DeviceContext | None
    current_device: torch.device | None
    state: StoredState | None
    records: list[Record]

    @classmethod
    def now(cls) -> "ThreadState":
        state: StoredState | None = thread_state()
        records = [record for record in state.records if not record.closed] if state else []
        return cls(entries(), global_device_context(), _device.CURRENT_DEVICE, state, records)

    def reinstate(self) -> None:
        for record in self.records:
            record.closed = False
        replace(self.stack)
        storage().update(modestack_state=self.state, device_context=self.context)
        set_current_device(self.current_device)
