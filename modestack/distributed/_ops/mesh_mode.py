"""What every handler of `on_mesh` builds on, and the way into the general path."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

import modestack as ms
from modestack._torch import autograd, dtensor
from modestack._torch.dynamo import compiler_disable
from modestack._torch.function_modes import DeviceContext, entries
from modestack._torch.sharding_prop import take_parts
from modestack.distributed._async.auto_wait import AutoWait
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._base.rank_checks import disagreeing, name_in_model
from modestack.distributed._base.trees import leaves, replaced
from modestack.distributed._fallback.backward import (
    BackwardRoutes,
    as_plain,
    as_replicated,
    in_routed_call,
)
from modestack.distributed._fallback.dispatch_mode import (
    Router,
    announce_gather,
    current_router,
    only_router,
)
from modestack.distributed._fallback.pointwise_shortcut import (
    needs_no_routing,
    taking_plain_gradients,
)
from modestack.distributed._fallback.redistribute import has_partials
from modestack.distributed._fallback.rng import may_draw

_Handler = TypeVar("_Handler", bound=Callable[..., Any])

# Calls that are about the very tensors that they are given, not about their values.
_AUTOGRAD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_BOOKKEEPING = {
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

    def __init__(self, mesh: DeviceMesh, *, check: bool = False, strict: bool = False) -> None:
        super().__init__()
        self.mesh = mesh
        self.check = check
        self.strict = strict
        self._backward = BackwardRoutes(mesh, strict)
        self._process = os.getpid()
        self._untracked: WeakValueDictionary[int, DTensor] = WeakValueDictionary()

    def _noted(self, result: Any) -> Any:
        """What an `autograd.Function` makes gets its node only if it is returned, and unseen."""
        if autograd.in_function_forward():
            self._untracked.update({id(t): t for t in leaves(result, DTensor)})
        return result

    def _cover_last_functions(self) -> None:
        """When the block ends, for the results that no later call has been given."""
        if not autograd.in_function_forward() and (results := list(self._untracked.values())):
            self._untracked.clear()
            self._backward.cover_functions(results)

    @compiler_disable
    def fallback(self, call: ms.Call) -> Any:
        if call.func in _BOOKKEEPING:
            return call.proceed()
        distributed = leaves((call.args, call.kwargs), DTensor)
        if not distributed:
            return self._plain(call)
        if in_routed_call():
            return call.proceed()
        if _name(call.func) == "__set__":
            return self._assign(call)
        if (lowest := _lowest_other_mode()) is not None and _is_taken_below(call.func):
            return self._after_others(call, lowest)
        self._admit(call, distributed)
        if call.func in _AUTOGRAD:
            return call.proceed()
        if needs_no_routing(call):
            return self._noted(taking_plain_gradients(call.proceed()))
        return self._noted(self._route(call))

    def _route(self, call: ms.Call) -> Any:
        """`dispatch`, by way of `proceed`, so that descending modes get to look inside."""

        @functools.wraps(call.func, assigned=["__name__"], updated=[])
        def proceed(*args: Any, **kwargs: Any) -> Any:
            call.args, call.kwargs = args, kwargs
            return call.proceed()

        return self.dispatch(proceed, *call.args, **call.kwargs)

    def dispatch(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `func`, routing every operator that it runs, now and in backward."""
        distributed = leaves((args, kwargs), DTensor)
        learning = torch.is_grad_enabled()
        if any(not isinstance(t, DTensor) for t in _written(func, args, kwargs)):
            self._announce_plain(_name(func), distributed)
            args, kwargs = replaced((args, kwargs), as_plain)  # what is written stays plain
            distributed = []
        elif distributed and learning:
            mesh = dtensor.spec_of(distributed[0]).mesh
            if any(map(_learns_plainly, leaves((args, kwargs)))):
                args, kwargs = replaced(
                    (args, kwargs), lambda t: as_replicated(t, mesh) if _learns_plainly(t) else t
                )
        first_node = autograd.next_node_number()
        with only_router(Router(self.mesh, self.strict)):
            result = func(*args, **kwargs)
            if distributed and learning:
                self._backward.cover(leaves(result) + distributed, first_node)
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
            self._announce_plain("assignment", [value])
            call.func(target, as_plain(value))
        elif call.func == _SET_DATA and isinstance(value, Tensor):
            value = value.detach()
            if not isinstance(value, DTensor):
                value = as_replicated(value, target.device_mesh)
            call.func(target, value)
            take_parts(target, value)  # torch has changed only the wrapper, which holds no values
        elif call.func == _SET_GRAD and type(value) is Tensor and value.shape == target.shape:
            layout = Layout.of(target).plain
            call.func(target, from_local(to_local(value, layout), layout))
        else:
            call.proceed()

    def _announce_plain(self, name: str, sources: list[DTensor]) -> None:
        if any(t.shape[dim] > 1 for t in sources for dim in Layout.of(t).sharded_dims):
            what = f"{name} to a plain tensor"
            announce_gather(what, what, self.strict)

    def _plain(self, call: ms.Call) -> Any:
        # A forked DataLoader worker inherits the stack, but it is not a rank.
        if not may_draw(call.func) or in_routed_call() or os.getpid() != self._process:
            return call.proceed()
        with only_router(Router(self.mesh, self.strict)):
            return call.proceed()

    def _admit(self, call: ms.Call, distributed: list[DTensor]) -> None:
        """What every call on DTensors needs first."""
        if torch.is_grad_enabled():
            self._backward.cover_operands(distributed)
        elif autograd.in_function_forward():  # one `Function` may be given what another returned
            self._backward.cover_functions([t for t in distributed if not autograd.is_view(t)])
        plain = self.check and [
            t for t in leaves((call.args, call.kwargs)) if not isinstance(t, DTensor)
        ]
        mesh = dtensor.spec_of(distributed[0]).mesh
        if plain and (culprit := disagreeing(mesh, plain)) is not None:
            raise RuntimeError(
                f"{_describe(culprit, call)} differs between ranks, but a plain tensor that meets "
                "a DTensor counts as replicated. Seed the ranks alike, or broadcast it."
            )


# Layers that may see our work on the parts. `auto_wait` even has to.
_NEUTRAL = (MeshMode, AutoWait, DeviceContext, ms.device)


def handles_shards(*funcs: Callable[..., Any]) -> Callable[[_Handler], _Handler]:
    """`ms.handles` for a method of a `MeshMode` that deals with DTensors.

    The method runs only if some argument is a DTensor, and none that it gets is `Partial`. By
    returning NotImplemented, before it sends anything, it hands the call to the general path.
    """

    def decorate(method: _Handler) -> _Handler:
        def attempt(self: MeshMode, call: ms.Call) -> Any:
            if current_router() is None:
                return method(self, call)
            # A checkpoint recomputes inside a routed node, and must do just what forward did.
            with only_router(None):
                return method(self, call)

        @functools.wraps(method)
        def handler(self: MeshMode, call: ms.Call) -> Any:
            distributed = leaves((call.args, call.kwargs), DTensor)
            if not distributed:
                return self._plain(call)
            if in_routed_call():  # an inner block has taken it already
                return call.proceed()
            if (lowest := _lowest_other_mode()) is not None:
                return self._after_others(call, lowest)
            if any(has_partials(dtensor.spec_of(tensor)) for tensor in distributed):
                args, kwargs = replaced((call.args, call.kwargs), _reduced, DTensor)
                with self._on_again():
                    return call.func(*args, **kwargs)
            self._admit(call, distributed)
            result = attempt(self, call) if call.kwargs.get("out") is None else NotImplemented
            if result is NotImplemented:
                result = self._route(call)
            return self._noted(result)

        return ms.handles(*funcs)(compiler_disable(handler))  # type: ignore[return-value]

    return decorate


def _lowest_other_mode() -> TorchFunctionMode | None:
    if all(isinstance(entry, DeviceContext) for entry in entries()):  # far quicker than `stack`
        return None
    return next((layer.mode for layer in ms.stack() if not isinstance(layer.mode, _NEUTRAL)), None)


def _is_taken_below(func: Callable[..., Any]) -> bool:
    try:
        return not all(isinstance(layer.mode, _NEUTRAL) for layer in ms.explain(func))
    except TypeError:  # a function that `explain` does not know, which a fallback would take
        return True


def _reduced(tensor: DTensor) -> DTensor:
    if not has_partials(dtensor.spec_of(tensor)):
        return tensor
    layout = Layout.of(tensor).plain
    return from_local(to_local(tensor, layout), layout)


def _name(func: Callable[..., Any]) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


def _written(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    name = _name(func)
    if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return leaves(args[:1])
    return leaves(kwargs["out"]) if "out" in kwargs else []


def _learns_plainly(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor) and tensor.requires_grad


def _describe(tensor: Tensor, call: ms.Call) -> str:
    given = [*enumerate(call.args), *call.kwargs.items()]
    place = next(key for key, value in given if any(t is tensor for t in leaves(value)))
    where = f"argument {place!r} of {_name(call.func)}, with shape {tuple(tensor.shape)}"
    name = name_in_model(tensor)
    return f"{name} ({where})" if name else f"The plain tensor that is {where},"
