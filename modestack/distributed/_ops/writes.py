"""Calls that write to a tensor or assign to its attributes, which cannot change its class."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch import dtensor
from modestack._torch.names import is_in_place
from modestack._torch.sharding_prop import take_local
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.gathers import allowing_gathers, announce_gather, whole_bytes
from modestack.distributed._base.layout import (
    Layout,
    as_regular,
    as_replicated,
    placed_as,
)
from modestack.distributed._base.origin import operator_name
from modestack.distributed._fallback.plan_costs import is_spread
from modestack.distributed._fallback.redistribute import has_partials

_SET_DATA, _SET_GRAD = (getattr(Tensor, name).__set__ for name in ("data", "grad"))


def written(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if is_in_place(operator_name(func)):
        return leaves(args[:1])
    return leaves(kwargs["out"]) if "out" in kwargs else []


def made_regular(name: str, operands: object) -> Any:
    """For the operands of a write to a regular tensor."""
    specs = [dtensor.spec_of(tensor) for tensor in leaves(operands, DTensor)]
    if spread := [spec for spec in specs if is_spread(spec) and not has_partials(spec)]:
        announce_gather(whole_bytes(*spread), f"{name} to a regular tensor", has_rule=False)
    with allowing_gathers():
        return replaced(operands, as_regular)


def assign(call: ms.Call) -> None:
    """`x.data = y` and `x.grad = y`."""
    target, value = call.args
    if not isinstance(target, DTensor):
        call.func(target, made_regular("assignment", value))
    elif call.func == _SET_DATA and isinstance(value, Tensor):
        value = value.detach()
        if not isinstance(value, DTensor):
            value = as_replicated(value, target.device_mesh)
        call.func(target, value)
        take_local(target, value)  # torch has changed only the wrapper, which holds no values.
    elif call.func == _SET_GRAD and type(value) is Tensor and value.shape == target.shape:
        layout = Layout.of(target).simple
        call.func(target, placed_as(value, layout))
    else:
        call.proceed()
