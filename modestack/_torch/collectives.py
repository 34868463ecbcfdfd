"""Collectives as the dispatcher sees them, and their waits in a `make_fx` trace."""

import operator
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FrameType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch import private_names, require_in_source
from modestack._torch.disable import no_torch_function
from modestack._torch.dispatch_modes import dispatch_modes
from modestack._torch.dynamo import skip_frame
from modestack._torch.trees import leaves

with private_names():
    from torch._C import (
        DispatchKey,
        _dispatch_keyset_full_after,
        _dispatch_tls_is_dispatch_key_included,
        _get_dispatch_mode,
        _TorchDispatchModeKey,
    )
    from torch.fx.node import has_side_effect

__all__ = ["has_side_effect"]

# The module of `dist.all_reduce` and its kin.
API_MODULE = dist.all_reduce.__module__


def is_collective(op: Any) -> bool:
    return getattr(op, "namespace", None) == "c10d" and op.name() != "c10d::check_for_nan"


def group_of(arguments: dict[str, Any]) -> dist.ProcessGroup | None:
    """The group in a collective's arguments, unless a tracer has put a fake in its place."""
    group = arguments["process_group"]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else None


def is_broadcast_source(op: Any, arguments: dict[str, Any]) -> bool:
    if op is not torch.ops.c10d.broadcast_.default or len(arguments["tensors"]) != 1:
        return False
    group = group_of(arguments)
    return group is not None and group.rank() == arguments["root_rank"]


def uses_streams(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether `wait()` only orders a stream, as on NCCL. On gloo it blocks the host."""
    return group._get_backend(device).name() not in ("gloo", "fake")


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, in which nothing may be asked of an event or a `Work`."""
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


# It takes the group, the type of device, and a function that carries on with the call.
BatchHook = Callable[[dist.ProcessGroup, str, Callable[[], dist.Work | None]], dist.Work | None]


def intercept_batches(start: BatchHook, end: BatchHook, is_backend: bool = False) -> None:
    """From now on these are called to start and to end each batch. A backend's are called last.

    A batch's members are launched at its end, which gives their only usable `Work`. Neither call
    passes through the dispatcher.
    """
    for name, hook in (("_start_coalescing", start), ("_end_coalescing", end)):
        hooks = _hooks_of(name)
        hooks.insert(0 if is_backend else len(hooks), hook)


@cache
def _hooks_of(name: str) -> list[BatchHook]:
    """Wraps a method of `ProcessGroup` in the hooks of the returned list, innermost first."""
    original = getattr(dist.ProcessGroup, name)
    hooks: list[BatchHook] = []

    @wraps(original)
    def method(group: dist.ProcessGroup, device_type: torch.device) -> dist.Work | None:
        call: Callable[[], dist.Work | None] = partial(original, group, device_type)
        for hook in hooks:
            call = partial(hook, group, torch.device(device_type).type, call)
        return call()

    setattr(dist.ProcessGroup, name, method)
    return hooks


_LISTS_OF_LISTS = ("allgather_", "allgather_coalesced_", "gather_", "reduce_scatter_", "scatter_")
_OTHERS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "alltoall_", "alltoall_base_"),
    *("_allgather_base_", "allgather_into_tensor_coalesced_", "send", "recv_", "recv_any_source_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)


def dispatch_collectives_to(subclass: type[Tensor]) -> None:
    """Makes collectives find `subclass` where torch would not.

    The dispatcher does not look in a `Tensor[][]`, which is how `all_gather` passes its outputs.
    In a symbolic trace a collective is dispatched in Python, which tries no subclass at all.
    """
    _register(subclass, _LISTS_OF_LISTS)
    if _dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher):
        _register(subclass, _OTHERS)


@cache
def _register(subclass: type[Tensor], names: tuple[str, ...]) -> torch.library.Library:
    """The cache keeps the kernels registered."""

    @skip_frame
    def kernel(op: Any, below: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if leaves(args, subclass):
            return subclass.__torch_dispatch__(op, (subclass,), args, kwargs)
        with no_torch_function():
            return op.redispatch(keys & below, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    for name in names:
        op = getattr(torch.ops.c10d, name).default
        # The first comes before any tracer; the second is there in inference mode too.
        for key in (DispatchKey.ADInplaceOrView, DispatchKey.BackendSelect):
            below = _dispatch_keyset_full_after(key)
            library.impl(op, partial(kernel, op, below), key.name, with_keyset=True)
    return library


_taking_lazy_tensors: set[type] = set()


def pass_lazy_tensors_to(kind: type) -> None:
    """Lets a subclass or dispatch mode see a collective's lazily negated or conjugated tensors.

    The schemas mark no writes, so torch would pass on a resolved clone and drop what is written.
    """
    _taking_lazy_tensors.add(kind)
    _register_for_lazy_tensors()


@cache
def _register_for_lazy_tensors() -> torch.library.Library:
    """The cache keeps the kernels registered. Only a call with such a tensor reaches them."""

    @skip_frame
    def kernel(op: Any, torchs: Any, below: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_taken = leaves((args, dispatch_modes()), tuple(_taking_lazy_tensors))
        with no_torch_function():
            if is_taken:
                return op.redispatch(keys & below, *args, **kwargs)
            return torchs.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    for name in (*_LISTS_OF_LISTS, *_OTHERS):
        op = getattr(torch.ops.c10d, name).default
        for key in (DispatchKey.Negative, DispatchKey.Conjugate):
            torchs, below = torch.library.get_kernel(op, key), _dispatch_keyset_full_after(key)
            library.impl(op, partial(kernel, op, torchs, below), key.name, with_keyset=True)
    return library


class PythonWork(dist.Work):
    """A `Work` written in Python, which C++ may hold for longer than Python does.

    The overriding methods belong to the Python object. Without it, a `wait()` from C++, as in DDP's
    reducer or `wait_tensor`, would hang. So the object outlives its last reference for a while.
    """

    _unreferenced: ClassVar[deque["PythonWork"]] = deque(maxlen=4096)
    _being_returned: ClassVar[dict[int, "PythonWork"]] = {}  # by thread

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def release(self) -> None:
        """Lets go of any tensor, now that only C++ can use this."""

    def hold_until_returned(self) -> None:
        """An operator's result passes through C++ alone on its way to the Python caller."""
        self._being_returned[self._thread] = self

    def returned(self) -> None:
        if self._being_returned.get(self._thread) is self:
            self._being_returned.pop(self._thread, None)

    def __del__(self) -> None:
        self.release()
        self._unreferenced.append(self)


def source_rank(work: dist.Work) -> int:
    return work._source_rank()


def _tracer() -> Any:
    mode = _get_dispatch_mode(_TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer


def _busy_tracer() -> Any:
    """The tracer that is off its stack, running the operator that it has just recorded.

    That is how a tensor subclass that it knows gets its calls.
    """
    require_in_source("fx/experimental/proxy_tensor.py", "def proxy_call(")
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "proxy_call" and "proxy_out" in frame.f_locals:
            return frame.f_locals["proxy_mode"].tracer
        frame = frame.f_back
    return None


def is_tracing() -> bool:
    return (_tracer() or _busy_tracer()) is not None


def trace_as(tensor: Tensor, known: Tensor) -> None:
    """Makes `tensor` the value that `known` is in the trace, or else it would be a constant."""
    if (tracer := _tracer()) is not None:
        slots = tracer.tensor_tracker
        if known in slots and tensor not in slots:
            slots[tensor] = slots[known]


def retarget_traced_call(op: Any, function: Callable[..., Any]) -> None:
    """If a tracer is running `op`, which it has recorded, its graph calls `function(op, ...)`."""
    if _tracer() is None and (tracer := _busy_tracer()) is not None:
        node = next(node for node in reversed(tracer.graph.nodes) if node.target is op)
        node.target, node.args = function, (op, *node.args)


@has_side_effect
def wait_for_collective(boxed: torch.ScriptObject) -> None:
    if (work := dist.Work.unbox(boxed)) is not None:
        work.wait()


def trace_wait(op: Any) -> Callable[[], None] | None:
    """Puts a wait straight after `op`, just traced, and returns a function that moves it to "now".

    `make_fx` does not record `Work.wait`. Placed at once, the wait is in the graph even when the
    first use comes after the trace has ended.
    """
    if (tracer := _tracer() or _busy_tracer()) is None:
        return None
    work = next(node for node in reversed(tracer.graph.nodes) if node.target is op)
    if (returns := len(op._schema.returns)) > 1:
        work = tracer.graph.call_function(operator.getitem, (work, returns - 1))
    node = tracer.graph.call_function(wait_for_collective, (work,))
    moved = False

    def move() -> None:
        nonlocal moved
        last = next(iter(reversed(tracer.graph.nodes)))
        if not moved and last is not node:
            if _tracer() is tracer:
                last.append(node)
            elif _busy_tracer() is tracer:
                last.prepend(node)
        moved = True

    return move
