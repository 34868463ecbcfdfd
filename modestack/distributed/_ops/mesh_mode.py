"""What every handler of `on_mesh` builds on, and the way into the fallback."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

import modestack as ms
from modestack._torch import autograd, dtensor
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import DeviceContext, entries
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.layout import (
    Layout,
    as_replicated,
    placed_as,
)
from modestack.distributed._base.origin import (
    Origin,
    Strict,
    attributed_to,
    current_origin,
    label_nodes,
    operator_name,
)
from modestack.distributed._base.rank_checks import trust
from modestack.distributed._base.report import is_reporting
from modestack.distributed._compile.rules import trace
from modestack.distributed._fallback.backward import (
    BackwardHooks,
    in_fallback,
    in_users_backward,
)
from modestack.distributed._fallback.dispatch_mode import (
    FallbackMode,
    current_fallback,
    only_fallback,
)
from modestack.distributed._fallback.moves import place_gradients, sparing_sources
from modestack.distributed._fallback.plan import is_replicated_spec
from modestack.distributed._fallback.pointwise_shortcut import POINTWISE, run_pointwise
from modestack.distributed._fallback.redistribute import has_partials
from modestack.distributed._fallback.rng import may_draw
from modestack.distributed._ops import subclasses
from modestack.distributed._ops.call_checks import check_operands
from modestack.distributed._ops.modes_below import ModesBelow
from modestack.distributed._ops.writes import assign, made_regular, written

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

# Calls that are about the very tensors that they are given, not about their values.
_AUTOGRAD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "grad")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")),
    *(Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel, Tensor.is_contiguous, Tensor.__len__),
    *(Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.requires_grad_),
    *(Tensor.is_floating_point, Tensor.register_hook, Tensor.retain_grad, Tensor.detach_),
}


class MeshMode(ms.Mode):
    """The part of `on_mesh` that takes whatever no handler does."""

    def __init__(self, mesh: DeviceMesh, *, check: bool = False, strict: Strict = False) -> None:
        super().__init__()
        self.mesh = mesh
        self.check = check
        self.strict = strict
        self._backward = BackwardHooks(mesh, strict)
        self._below = ModesBelow(MeshMode)
        self._process = os.getpid()
        self._untracked: WeakValueDictionary[int, DTensor] = WeakValueDictionary()

    def _tracked(self, result: object) -> Any:
        """What an `autograd.Function` makes gets its node only if it is returned.

        No mode sees that happen, so its results are kept here to be hooked later.
        """
        if autograd.in_function_forward():
            self._untracked.update({id(t): t for t in leaves(result, DTensor)})
        if self.check:
            for tensor in leaves(result, DTensor):
                trust(tensor)
        return subclasses.kept_distributed(result)

    def _hook_last_functions(self) -> None:
        """When the block ends, for the results that no later call has been given."""
        if not autograd.in_function_forward() and (results := list(self._untracked.values())):
            self._untracked.clear()
            self._backward.hook_functions(results, self)

    @override
    @skip_frame
    def fallback(self, call: ms.Call) -> Any:
        if is_dynamo_compiling():
            return self._trace(call)
        func = call.func
        if func in _METADATA:
            return call.proceed()
        if func in POINTWISE and not self.check and not self._below.take(func):
            result = run_pointwise(call, self._backward, self)
            if result is not NotImplemented:
                return self._tracked(result)
        distributed = leaves((call.args, call.kwargs), DTensor)
        if not distributed:
            return self._regular(call)
        if in_fallback():  # An inner block has taken the call already.
            return call.proceed()
        if operator_name(func) == "__set__":
            with attributed_to(self._origin(call)):
                return assign(call)
        if self._below.take(func):
            return self._after_others(call)
        if func not in _AUTOGRAD and (subclass := subclasses.waiting(call)) is not None:
            with self._on_again():
                return subclasses.show(subclass, call)
        with attributed_to(self._origin(call)):
            self._admit(call.func, call.args, call.kwargs, distributed)
            if func not in _AUTOGRAD:
                return self._tracked(self._run_fallback(call))
        return call.proceed()

    def _trace(self, call: ms.Call) -> Any:
        if call.func in _METADATA:
            return call.proceed()
        # A mode below must see the user's call, and would be shown only the graph's node.
        alone = all(isinstance(mode, (MeshMode, DeviceContext, ms.device)) for mode in entries())
        return trace(call, may_compile=alone and not self.check)

    def _origin(self, call: ms.Call) -> Origin:
        module, site = (call.module_name, call.site) if is_reporting() else (None, None)
        return Origin(operator_name(call.func), module, site, self.strict, in_users_backward())

    def _run_fallback(self, call: ms.Call) -> Any:
        """`dispatch`, by way of `proceed`, so that descending modes get to look inside."""

        @functools.wraps(call.func, assigned=["__name__"], updated=[])
        def proceed(*args: Any, **kwargs: Any) -> Any:
            call.args, call.kwargs = args, kwargs
            return call.proceed()

        return self.dispatch(proceed, *call.args, **call.kwargs)

    def take(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`dispatch`, for a call on DTensors that torch shows to no mode."""
        origin = Origin(operator_name(func), strict=self.strict, backward=in_users_backward())
        with attributed_to(origin):
            self._admit(func, args, kwargs, leaves((args, kwargs), DTensor))
            return self._tracked(self.dispatch(func, *args, **kwargs))

    def dispatch(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `func`, with the fallback on for every operator, now and in backward."""
        distributed = leaves((args, kwargs), DTensor)
        learning = torch.is_grad_enabled()
        if any(not isinstance(t, DTensor) for t in written(func, args, kwargs)):
            # A regular tensor cannot become a DTensor in place, so the operands come to it.
            args, kwargs = made_regular(operator_name(func), (args, kwargs))
            distributed = []
        else:
            args, kwargs = subclasses.made_plain((args, kwargs))
        if distributed and learning:
            mesh = dtensor.spec_of(distributed[0]).mesh
            if any(map(_is_regular_with_grad, leaves((args, kwargs)))):
                first_node = autograd.next_node_number()
                args, kwargs = replaced(
                    (args, kwargs),
                    lambda t: as_replicated(t, mesh) if _is_regular_with_grad(t) else t,
                )
                # A report should say whose gradient it is that backward makes whole.
                if is_reporting() and (origin := current_origin()):
                    label_nodes(leaves((args, kwargs), DTensor), first_node, origin)
        # Nodes are numbered as they are made, which tells this call's from those before it.
        first_node = autograd.next_node_number()
        with only_fallback(FallbackMode(self.mesh)):
            with sparing_sources(distributed):
                result = func(*args, **kwargs)
            if distributed and learning:
                whole = all(is_replicated_spec(dtensor.spec_of(t)) for t in distributed)
                self._backward.hook_nodes(leaves(result) + distributed, first_node, whole)
                place_gradients(leaves(result), distributed, first_node)
        return result

    @contextmanager
    def _on_again(self, below: TorchFunctionMode | None = None) -> Iterator[None]:
        """For a handler that makes a call on DTensors. An outer block must not take it."""
        device = ms.device(ms.get_default_device())
        with ms.suspend(MeshMode), ms.use(self, below=below), device:
            yield

    def _after_others(self, call: ms.Call) -> Any:
        """Modes below must see the user's call, as in one process, and not our work on parts."""
        with self._on_again(below=self._below.lowest()):
            return call.proceed()

    def _regular(self, call: ms.Call) -> Any:
        # A forked DataLoader worker inherits the stack, but it is not a rank.
        if not may_draw(call.func) or in_fallback() or os.getpid() != self._process:
            return call.proceed()
        with attributed_to(self._origin(call)), only_fallback(FallbackMode(self.mesh)):
            return call.proceed()

    def _admit(
        self, func: object, args: Sequence[Any], kwargs: dict[str, Any], distributed: list[DTensor]
    ) -> None:
        """What every call on DTensors needs first."""
        self._backward.hook_operands(distributed, self)
        if self.check:
            check_operands(operator_name(func), {**dict(enumerate(args)), **kwargs}, distributed)


def handles_shards(*funcs: Callable[..., Any]) -> Callable[[_Handler], _Handler]:
    """`ms.handles` for a method of a `MeshMode` that deals with DTensors.

    The method runs only if some argument is a DTensor, and none that it gets is `Partial`. By
    returning NotImplemented, before it sends anything, it hands the call to the fallback.
    """

    def decorate(method: _Handler) -> _Handler:
        def attempt(self: MeshMode, call: ms.Call) -> Any:
            if current_fallback() is None:
                return method(self, call)
            # A checkpoint recomputes inside a hooked node, and must do just what forward did.
            with only_fallback(None):
                return method(self, call)

        @functools.wraps(method)
        def handler(self: MeshMode, call: ms.Call) -> Any:
            if is_dynamo_compiling():
                return self._trace(call)
            distributed = leaves((call.args, call.kwargs), DTensor)
            if not distributed:
                return self._regular(call)
            if in_fallback():  # An inner block has taken it already.
                return call.proceed()
            if self._below.lowest() is not None:
                return self._after_others(call)
            # torch's own DTensor calls, outside the block, can leave a reduction unfinished.
            if any(has_partials(dtensor.spec_of(tensor)) for tensor in distributed):
                args, kwargs = replaced((call.args, call.kwargs), _reduced, DTensor)
                with self._on_again():
                    return call.func(*args, **kwargs)
            origin = self._origin(call)
            with attributed_to(origin):
                self._admit(call.func, call.args, call.kwargs, distributed)
                first_node = autograd.next_node_number()
                result = attempt(self, call) if call.kwargs.get("out") is None else NotImplemented
                if result is NotImplemented:
                    result = self._run_fallback(call)
                else:
                    label_nodes(leaves(result), first_node, origin)
            return self._tracked(result)

        return ms.handles(*funcs)(skip_frame(handler))  # type: ignore[return-value]

    return decorate


def _reduced(tensor: DTensor) -> DTensor:
    if not has_partials(dtensor.spec_of(tensor)):
        return tensor
    layout = Layout.of(tensor).simple
    return placed_as(tensor, layout)


def _is_regular_with_grad(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) and tensor.requires_grad
