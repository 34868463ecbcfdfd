"""Sums, means and global pooling: each rank reduces its part, and only the results travel.

The fallback gets these values right too, but its backward makes a whole gradient on every rank.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._base.grad_sync import Groups, summed
from modestack.distributed._base.groups import all_reduce
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import (
    as_autocast_would,
    refuse,
    simple_layout,
    total,
)
from modestack.distributed._spatial.adaptive_pooling import adaptive_average, adaptive_max

_AVERAGE = {1: F.adaptive_avg_pool1d, 2: F.adaptive_avg_pool2d, 3: F.adaptive_avg_pool3d}
_MAX: dict[int, Any] = {
    1: F.adaptive_max_pool1d_with_indices,
    2: F.adaptive_max_pool2d_with_indices,
    3: F.adaptive_max_pool3d_with_indices,
}
_MAX_ALONE = (F.adaptive_max_pool1d, F.adaptive_max_pool2d, F.adaptive_max_pool3d)


class Reductions(MeshMode):
    @handles_shards(torch.sum, torch.mean)
    def sum_or_mean(self, call: ms.Call) -> Any:
        try:
            x, dim, keepdim, dtype = _reduction_arguments(*call.args, **call.kwargs)
            layout = simple_layout(x)
            dims = _dims(dim, x.ndim)
        except (TypeError, IndexError):
            return NotImplemented
        if layout is None or not (x.is_floating_point() and (dtype or x.dtype).is_floating_point):
            return NotImplemented
        local, average = to_local(x, layout), call.func.__name__.startswith("mean")
        local = (
            local.to(dtype)
            if dtype
            else as_autocast_would(torch.mean if average else torch.sum, local)
        )
        result = total(local, layout, dims, keepdim, average)
        return from_local(result, layout.after_reducing(dims, keepdim))

    @handles_shards(*_AVERAGE.values(), *_MAX.values(), *_MAX_ALONE)
    def adaptive_pool(self, call: ms.Call) -> Any:
        name = call.func.__name__
        spatial = int(name.partition("pool")[2][0])
        x, size = call["input"], call["output_size"]
        layout = simple_layout(x)
        if layout is None:
            return NotImplemented
        size = list(size) if isinstance(size, list | tuple) else [size] * spatial
        if len(size) != spatial or x.ndim - spatial not in (1, 2) or not x.numel():
            return refuse(call)
        shape = [*x.shape[:-spatial]]
        shape += [n if s is None else s for n, s in zip(x.shape[-spatial:], size, strict=True)]
        across = [dim for dim in layout.sharded_dims if dim >= x.ndim - spatial]
        size = shape[-spatial:]
        if min(size) < 1:
            return NotImplemented
        is_global = all(shape[dim] == 1 for dim in across)
        result = layout.after_reducing(across, keepdim=True).resized(shape, layout.order)
        if "avg" in name:
            if not is_global:
                return adaptive_average(call, size)
            mean = total(to_local(x, layout), layout, across, keepdim=True, average=True)
            return from_local(_pool(_AVERAGE[spatial], mean, size)[0], result)
        if is_global:
            values, indices = _max_pool(to_local(x, layout), layout, size)
            pooled = from_local(values, result), result.wrap(indices)
        else:
            pooled = adaptive_max(call, size)
        return pooled if call.func not in _MAX_ALONE or call["return_indices"] else pooled[0]


def _reduction_arguments(
    input: DTensor, dim: object = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> tuple[DTensor, Any, bool, torch.dtype | None]:
    """Rarer argument names, such as `axis=`, raise TypeError here."""
    return input, dim, keepdim, dtype


def _dims(dim: int | Sequence[int] | None, ndim: int) -> list[int]:
    every = range(ndim)
    given = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
    dims = [every[d] for d in given]
    if len(set(dims)) < len(dims):
        raise IndexError("a dim is repeated")
    return dims or list(every)


def _pool(func: Callable[..., Any], local: Tensor, size: Sequence[int]) -> list[Tensor]:
    """Pooling refuses a part with no channels, but not an empty batch."""
    leading, spatial = local.shape[: -len(size)], local.shape[-len(size) :]
    results = func(local.reshape(math.prod(leading), 1, *spatial), size)
    return [r.view(*leading, *size) for r in (results if isinstance(results, tuple) else [results])]


def _max_pool(local: Tensor, layout: Layout, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Maxima and their indices in the whole, where every sharded spatial dim is pooled to 1."""
    dims = range(local.ndim - len(size), local.ndim)
    padding = [n for dim in reversed(dims) for n in (0, int(local.shape[dim] == 0))]
    # Pooling refuses an empty shard, so it gets one element that can never be the maximum.
    if any(padding):
        local = F.pad(local, padding, value=-math.inf)
    values, positions = _pool(_MAX[len(size)], local, size)
    # Positions count through the flattened shard, and must count through the flattened whole.
    indices, step = torch.zeros_like(positions), 1
    for dim in reversed(dims):
        indices += (positions % local.shape[dim] + layout.spans[dim].start) * step
        positions, step = positions // local.shape[dim], step * layout.shape[dim]
    if any(padding):
        indices += step  # An index past the end wins no tie.

    # As in one process, the last NaN wins, or else the first of equal maxima.
    groups = layout.groups(*dims)
    keys = values.detach().nan_to_num(math.inf, math.inf, -math.inf)
    best = _combined(keys, dist.ReduceOp.MAX, groups)
    ranking = (~indices).where(values.isnan(), indices.where(keys == best, step))
    winner = _combined(ranking, dist.ReduceOp.MIN, groups)
    winner = winner.where(winner >= 0, ~winner)
    return summed(groups, values.where(indices == winner, 0)), winner


def _combined(tensor: Tensor, op: dist.ReduceOp.RedOpType, groups: Groups) -> Tensor:
    return all_reduce(tensor.clone(memory_format=torch.contiguous_format), groups, op)
