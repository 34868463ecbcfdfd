"""Getting a handler's operands ready for work on this rank's part."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch import dtensor
from modestack.distributed._base.dry_run import run_on_zeros
from modestack.distributed._base.grad_sync import Groups, replicated, summed
from modestack.distributed._base.layout import Layout
from modestack.distributed._fallback.plan import is_replicated_spec


def simple_layout(tensor: object) -> Layout | None:
    """The layout of a DTensor that is only sharded and replicated, and has a part on this rank."""
    if not isinstance(tensor, DTensor):
        return None
    layout = Layout.of(tensor)
    return layout if layout.simple is layout and layout.mesh.get_coordinate() is not None else None


def is_replicated(*tensors: Tensor | None) -> bool:
    return all(is_replicated_spec(dtensor.spec_of(t)) for t in tensors if isinstance(t, DTensor))


def shared_sum(groups: Groups, term: Tensor) -> Tensor:
    """The sum of every rank's `term`, for each to use in work on its own part."""
    return replicated(groups, summed(groups, term))[0]  # type: ignore[no-any-return]


def total(
    local: Tensor, layout: Layout, dims: Sequence[int], keepdim: bool, average: bool
) -> Tensor:
    """The sum or mean of all ranks' parts over `dims`."""
    if not dims:
        return local.clone()
    wide = torch.promote_types(local.dtype, torch.float32)
    result = summed(layout.groups(*dims), local.sum(tuple(dims), keepdim, dtype=wide))
    if average:
        result = result / math.prod(layout.shape[dim] for dim in dims)
    return result.to(local.dtype)


def is_autocast(tensor: Tensor) -> bool:
    """torch raises if it is asked about meta, which has no autocast."""
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def as_autocast_would(func: Callable[[Tensor], Tensor], local: Tensor) -> Tensor:
    """`local` in the dtype in which autocast runs `func`, which differs from device to device."""
    if not is_autocast(local):
        return local
    return local.to(func(local.new_ones(1, 2)).dtype)


def refuse(call: ms.Call) -> Any:
    """For arguments that look wrong: torch's own error, on every rank, or else the fallback."""
    run_on_zeros(call.func, call.args, call.kwargs)
    return NotImplemented
