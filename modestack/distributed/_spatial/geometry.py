"""Working out a call's geometry once, and raising its errors before any message is sent."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import starmap
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.disable import without_torch_function
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack.distributed._base.layout import Layout, dense_stride, memory_order
from modestack.distributed._fallback.backward import as_plain

Plan = TypeVar("Plan")

_MAX_PLANS = 4096
_plans: dict[Hashable, Any] = {}
_lock = threading.Lock()


def planned(
    make: Callable[..., Plan], call: ms.Call, layout: Layout, operands: Sequence[Any], *more: Any
) -> Plan:
    """`make(call, layout, *more)`, remembered for calls that differ only in `operands`' values."""
    key = make, more, layout, _signature(call, operands, layout.mesh.device_type)
    try:
        return cast(Plan, _plans[key])
    except KeyError:
        pass
    # Whether a plan was cached must not show: not to a mode, nor to a checkpoint that counts ops.
    with ms.suspend_all(), without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        plan = make(call, layout, *more)
    with _lock:
        if len(_plans) >= _MAX_PLANS:
            del _plans[next(iter(_plans))]
        _plans[key] = plan
    return plan


@without_torch_function
def _signature(call: ms.Call, operands: Sequence[Any], device: str) -> Hashable:
    def frozen(value: Any) -> Any:
        if type(value) is int or value is None:
            return value
        if isinstance(value, tuple | list):
            return tuple(map(frozen, value))
        if id(value) in map(id, operands):
            return value.shape, value.stride(), value.dtype, value.device
        value = as_plain(value)
        # The type counts, since torch accepts a stride of 1 and refuses one of 1.0.
        return type(value), frozen(value.tolist()) if hasattr(value, "tolist") else value

    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return call.func, autocast, frozen(call.args), frozen(tuple(call.kwargs.items()))


def rehearse(call: ms.Call, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    """The call's first result when its input is plain zeros of this shape.

    torch then raises its own errors, alike on every rank, whatever the size of the rank's shard.
    """
    x = call["input"]

    def stand_in(place: int | str, value: Any) -> Any:
        if place in (0, "input", "self"):  # by place, since `x` may be the weight too
            return _zeros(x, shape, order or range(len(shape)))
        if isinstance(value, DTensor):
            return _zeros(value, value.shape, Layout.of(value).order)
        # Autocast would keep its copy of a parameter, made here with no gradient.
        return value.detach() if isinstance(value, Tensor) else value

    kwargs = {name: stand_in(name, value) for name, value in call.kwargs.items()}
    result = call.func(*starmap(stand_in, enumerate(call.args)), **kwargs)
    return cast(Tensor, result[0] if isinstance(result, tuple) else result)


def result_shape(call: ms.Call, shape: Sequence[int], spatial: int) -> tuple[int, ...]:
    """The whole result's shape, from torch itself: an empty batch costs nothing to compute."""
    if len(shape) == spatial + 1:
        return tuple(rehearse(call, (0, *shape)).shape[1:])
    return (*shape[:1], *rehearse(call, (0, *shape[1:]) if shape else ()).shape[1:])


def sample(x: Tensor, layout: Layout, spatial: int) -> Tensor:
    """A tiny tensor like `x`, for an op whose own arguments would make the result large."""
    shape = [min(size, 2) for size in layout.shape[:-spatial]] + [2] * spatial
    return _zeros(x, shape, layout.order)


def order_of(result: Tensor) -> Sequence[int]:
    """The memory order of a small result, whose dims of size 1 may have any stride."""
    return range(result.ndim) if result.is_contiguous() else memory_order(result.stride())


def _zeros(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    stride = dense_stride(shape, order)
    return torch.empty_strided(shape, stride, dtype=like.dtype, device=like.device).zero_()


def per_dim(value: Any, count: int) -> list[int]:
    """An argument such as a stride, which torch takes as one number or as one for each dim."""
    values = [int(v) for v in value] if isinstance(value, tuple | list) else [int(value)]
    return values * count if len(values) == 1 else values
