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
from modestack._torch.dynamo import compiler_disable
from modestack._torch.function_modes import DeviceContext, entries
from modestack._torch.sharding_prop import take_local
from modestack._torch.trees import leaves, replaced
from modestack.distributed._async.auto_wait import AutoWait
from modestack.distributed._base.gathers import allowing_gathers, announce_gather, whole_bytes
from modestack.distributed._base.layout import (
    Layout,
    as_regular,
    as_replicated,
    from_local,
    to_local,
)
from modestack.distributed._base.origin import Origin, Strict, attributed_to, label_nodes
from modestack.distributed._base.rank_checks import disagreeing, name_in_model
from modestack.distributed._base.report import is_reporting
from modestack.distributed._fallback.backward import (
    BackwardHooks,
    in_fallback,
)
from modestack.distributed._fallback.dispatch_mode import (
    FallbackMode,
    current_fallback,
    only_fallback,
)
from modestack.distributed._fallback.plan import is_replicated_spec
from modestack.distributed._fallback.plan_costs import is_spread
from modestack.distributed._fallback.pointwise_shortcut import (
    needs_no_fallback,
    taking_regular_gradients,
)
from modestack.distributed._fallback.redistribute import has_partials
from modestack.distributed._fallback.rng import may_draw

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
_SET_DATA, _SET_GRAD = (getattr(Tensor, name).__set__ for name in ("data", "grad"))
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}


class MeshMode(ms.Mode):
    """The part of `on_mesh` that takes whatever no handler does."""

    def __init__(self, mesh: DeviceMesh, *, check: bool = False, strict: Strict = False) -> None:
        super().__init__()
        self.mesh = mesh
        self.check = check
        self.strict = strict
        self._backward = BackwardHooks(mesh, strict)
        self._process = os.getpid()
        self._untracked: WeakValueDictionary[int, DTensor] = WeakValueDictionary()

    def _tracked(self, result: object) -> Any:
        """What an `autograd.Function` makes gets its node only if it is returned.

        No mode sees that happen, so its results are kept here to be hooked later.
        """
        if autograd.in_function_forward():
            self._untracked.update({id(t): t for t in leaves(result, DTensor)})
        return result

    def _hook_last_functions(self) -> None:
        """When the block ends, for the results that no later call has been given."""
        if not autograd.in_function_forward() and (results := list(self._untracked.values())):
            self._untracked.clear()
            self._backward.hook_functions(results)

    @override
    @compiler_disable
    def fallback(self, call: ms.Call) -> Any:
        if call.func in _METADATA:
            return call.proceed()
        distributed = leaves((call.args, call.kwargs), DTensor)
        if not distributed:
            return self._regular(call)
        if in_fallback():  # An inner block has taken the call already.
            return call.proceed()
        if _name(call.func) == "__set__":
            with attributed_to(self._origin(call)):
                return self._assign(call)
        if (lowest := _lowest_other_mode()) is not None and _is_taken_below(call.func):
            return self._after_others(call, lowest)
        with attributed_to(self._origin(call)):
            self._admit(call, distributed)
            if needs_no_fallback(call):
                return self._tracked(taking_regular_gradients(call.proceed()))
            if call.func not in _AUTOGRAD:
                return self._tracked(self._run_fallback(call))
        return call.proceed()

    def _origin(self, call: ms.Call) -> Origin:
        module = getattr(call, "module_name", None) if is_reporting() else None
        return Origin(_name(call.func), module, strict=self.strict)

    def _run_fallback(self, call: ms.Call) -> Any:
        """`dispatch`, by way of `proceed`, so that descending modes get to look inside."""

        @functools.wraps(call.func, assigned=["__name__"], updated=[])
        def proceed(*args: Any, **kwargs: Any) -> Any:
            call.args, call.kwargs = args, kwargs
            return call.proceed()

        return self.dispatch(proceed, *call.args, **call.kwargs)

    def dispatch(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `func`, with the fallback on for every operator, now and in backward."""
        distributed = leaves((args, kwargs), DTensor)
        learning = torch.is_grad_enabled()
        if any(not isinstance(t, DTensor) for t in _written(func, args, kwargs)):
            # A regular tensor cannot become a DTensor in place, so the operands come to it.
            args, kwargs = _made_regular(_name(func), (args, kwargs))
            distributed = []
        elif distributed and learning:
            mesh = dtensor.spec_of(distributed[0]).mesh
            if any(map(_is_regular_with_grad, leaves((args, kwargs)))):
                args, kwargs = replaced(
                    (args, kwargs),
                    lambda t: as_replicated(t, mesh) if _is_regular_with_grad(t) else t,
                )
        # Nodes are numbered as they are made, which tells this call's from those before it.
        first_node = autograd.next_node_number()
        with only_fallback(FallbackMode(self.mesh)):
            result = func(*args, **kwargs)
            if distributed and learning:
                whole = all(is_replicated_spec(dtensor.spec_of(t)) for t in distributed)
                self._backward.hook_nodes(leaves(result) + distributed, first_node, whole)
        return result

    @contextmanager
    def _on_again(self, below: TorchFunctionMode | None = None) -> Iterator[None]:
        """For a handler that makes a call on DTensors. An outer block must not take it."""
        device = ms.device(ms.get_default_device())
        with ms.suspend(MeshMode), ms.use(self, below=below), device:
            yield

    def _after_others(self, call: ms.Call, lowest: TorchFunctionMode) -> Any:
        """Modes below must see the user's call, as in one process, and not our work on parts."""
        with self._on_again(below=lowest):
            return call.proceed()

    def _assign(self, call: ms.Call) -> None:
        """`x.data = y` and `x.grad = y`."""
        target, value = call.args
        if not isinstance(target, DTensor):
            call.func(target, _made_regular("assignment", value))
        elif call.func == _SET_DATA and isinstance(value, Tensor):
            value = value.detach()
            if not isinstance(value, DTensor):
                value = as_replicated(value, target.device_mesh)
            call.func(target, value)
            take_local(target, value)  # torch has changed only the wrapper, which holds no values.
        elif call.func == _SET_GRAD and type(value) is Tensor and value.shape == target.shape:
            layout = Layout.of(target).simple
            call.func(target, from_local(to_local(value, layout), layout))
        else:
            call.proceed()

    def _regular(self, call: ms.Call) -> Any:
        # A forked DataLoader worker inherits the stack, but it is not a rank.
        if not may_draw(call.func) or in_fallback() or os.getpid() != self._process:
            return call.proceed()
        with attributed_to(self._origin(call)), only_fallback(FallbackMode(self.mesh)):
            return call.proceed()

    def _admit(self, call: ms.Call, distributed: list[DTensor]) -> None:
        """What every call on DTensors needs first."""
        if torch.is_grad_enabled():
            self._backward.hook_operands(distributed)
        elif autograd.in_function_forward():  # One `Function` may be given what another returned.
            self._backward.hook_functions([t for t in distributed if not autograd.is_view(t)])
        regular = self.check and [
            t for t in leaves((call.args, call.kwargs)) if not isinstance(t, DTensor)
        ]
        mesh = dtensor.spec_of(distributed[0]).mesh
        if regular and (culprit := disagreeing(mesh, regular)) is not None:
            raise RuntimeError(
                f"{_describe(culprit, call)} differs between ranks, but a regular tensor that "
                "meets a DTensor counts as replicated. Seed the ranks alike, or broadcast it."
            )


# Layers that may see our work on the parts. `auto_wait` even has to.
_NEUTRAL = (MeshMode, AutoWait, DeviceContext, ms.device)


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
            distributed = leaves((call.args, call.kwargs), DTensor)
            if not distributed:
                return self._regular(call)
            if in_fallback():  # An inner block has taken it already.
                return call.proceed()
            if (lowest := _lowest_other_mode()) is not None:
                return self._after_others(call, lowest)
            # torch's own DTensor calls, outside the block, can leave a reduction unfinished.
            if any(has_partials(dtensor.spec_of(tensor)) for tensor in distributed):
                args, kwargs = replaced((call.args, call.kwargs), _reduced, DTensor)
                with self._on_again():
                    return call.func(*args, **kwargs)
            origin = self._origin(call)
            with attributed_to(origin):
                self._admit(call, distributed)
                first_node = autograd.next_node_number()
                result = attempt(self, call) if call.kwargs.get("out") is None else NotImplemented
                if result is NotImplemented:
                    result = self._run_fallback(call)
                else:
                    label_nodes(leaves(result), first_node, origin)
            return self._tracked(result)

        return ms.handles(*funcs)(compiler_disable(handler))  # type: ignore[return-value]

    return decorate


def _lowest_other_mode() -> TorchFunctionMode | None:
    # This is far quicker than `stack`.
    if all(isinstance(entry, DeviceContext) for entry in entries()):
        return None
    return next((layer.mode for layer in ms.stack() if not isinstance(layer.mode, _NEUTRAL)), None)


def _is_taken_below(func: Callable[..., Any]) -> bool:
    try:
        return not all(isinstance(layer.mode, _NEUTRAL) for layer in ms.explain(func))
    except TypeError:  # `explain` does not know the function, but a fallback would take it.
        return True


def _made_regular(name: str, operands: object) -> Any:
    """For the operands of a write to a regular tensor."""
    specs = [dtensor.spec_of(tensor) for tensor in leaves(operands, DTensor)]
    if spread := [spec for spec in specs if is_spread(spec) and not has_partials(spec)]:
        announce_gather(whole_bytes(*spread), f"{name} to a regular tensor", has_rule=False)
    with allowing_gathers():
        return replaced(operands, as_regular)


def _reduced(tensor: DTensor) -> DTensor:
    if not has_partials(dtensor.spec_of(tensor)):
        return tensor
    layout = Layout.of(tensor).simple
    return from_local(to_local(tensor, layout), layout)


def _name(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


def _written(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    name = _name(func)
    if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return leaves(args[:1])
    return leaves(kwargs["out"]) if "out" in kwargs else []


def _is_regular_with_grad(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) and tensor.requires_grad


def _describe(tensor: Tensor, call: ms.Call) -> str:
    given = [*enumerate(call.args), *call.kwargs.items()]
    place = next(key for key, value in given if any(t is tensor for t in leaves(value)))
    where = f"argument {place!r} of {_name(call.func)}, with shape {tuple(tensor.shape)}"
    name = name_in_model(tensor)
    return f"{name} ({where})" if name else f"The regular tensor that is {where},"
