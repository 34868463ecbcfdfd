"""Working out a call's geometry once, and raising its errors before any message is sent."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import modestack as ms
from modestack._torch.disable import without_torch_function
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack.distributed._base.cache import BoundedCache
from modestack.distributed._base.dry_run import dry_run, dummy_zeros
from modestack.distributed._base.layout import Layout, as_regular, memory_order

Plan = TypeVar("Plan")

_plans = BoundedCache(4096)


def planned(
    make: Callable[..., Plan], call: ms.Call, layout: Layout, operands: Sequence[Any], *more: Any
) -> Plan:
    """`make(call, layout, *more)`, remembered for calls that differ only in `operands`' values."""

    def make_plan() -> Plan:
        # Whether a plan was cached must not show, to a mode or to a checkpoint that counts ops.
        with (
            ms.suspend_all(),
            without_dispatch_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            return make(call, layout, *more)

    # A tensor that was moved to the cpu keeps its mesh, and follows the cpu's autocast.
    device = "cpu" if operands[0].is_cpu else layout.mesh.device_type
    signature = _signature(call, operands, device)
    return _plans.get((make, more, layout, signature), make_plan)


@without_torch_function
def _signature(call: ms.Call, operands: Sequence[Any], device: str) -> Hashable:
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return call.func, autocast, _frozen((call.args, *call.kwargs.items()), operands)


def _frozen(value: Any, operands: Sequence[Any]) -> Any:
    """A tensor that is not an operand, such as a size or a fill value, counts by its values."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, tuple | list):
        return tuple([_frozen(item, operands) for item in value])
    if id(value) in map(id, operands):
        return value.shape, value.stride(), value.dtype, value.device
    value = as_regular(value)
    # The type counts, since torch accepts a stride of 1 and refuses one of 1.0.
    return type(value), _frozen(value.tolist(), ()) if hasattr(value, "tolist") else value


def result_shape(call: ms.Call, shape: Sequence[int], spatial: int) -> tuple[int, ...]:
    """The whole result's shape, from torch itself: an empty batch costs nothing to compute."""
    if len(shape) == spatial + 1:
        return tuple(dry_run(call, (0, *shape)).shape[1:])
    return (*shape[:1], *dry_run(call, (0, *shape[1:]) if shape else ()).shape[1:])


def sample(x: Tensor, layout: Layout, spatial: int) -> Tensor:
    """A tiny tensor like `x`, for an op whose own arguments would make the result large."""
    shape = [min(size, 2) for size in layout.shape[:-spatial]] + [2] * spatial
    return dummy_zeros(x, shape, layout.order)


def order_of(result: Tensor) -> Sequence[int]:
    """The memory order of a small result, whose dims of size 1 may have any stride."""
    return range(result.ndim) if result.is_contiguous() else memory_order(result.stride())


def per_dim(value: Any, count: int) -> list[int]:
    """An argument such as a stride, which torch takes as one number or as one for each dim."""
    values = [int(v) for v in value] if isinstance(value, tuple | list) else [int(value)]
    return values * count if len(values) == 1 else values
