"""Boolean masks, turned into indices. The host waits for their number, as in one process."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.rank_checks import largest
from modestack.distributed._base.transfer import Transfer
from modestack.distributed._fallback.moves.rule import Rewrite, in_place

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _nonzero(x: DTensor) -> Any:
    if x.numel() < 2:
        return NotImplemented
    # Once it is flat, the ranks' parts follow one another in the order of the result.
    flat: Any = x.bool().reshape(-1)
    source = Layout.of(flat)
    found = dtensor.unwrap(flat).nonzero()[:, 0] + source.spans[0].start
    target = source.resized(found.shape)
    if source.dividing:
        axis = source.axis(0)
        mine = [len(found) * (i == axis.me) for i in range(len(axis.ranks))]
        ends = [0, *itertools.accumulate(largest(source.mesh, mine, source.mesh_dims(0)))]
        target = source.resized(ends[-1:])
        held = list(itertools.starmap(range, itertools.pairwise(ends)))
        found = Transfer.along(0, axis, held, [[s] for s in target.axis(0).spans]).apply(found)
    columns = []
    for size in reversed(x.shape):
        columns.append(found % size)
        found = found // size
    return target.resized((*target.shape, x.ndim)).wrap(torch.stack(columns[::-1], 1))


def _as_arrays(x: Tensor, indices: Indices) -> list[Tensor | None] | None:
    """None if there is no mask, or if torch has to raise."""
    is_mask = [index is not None and index.dtype == torch.bool for index in indices]
    arrays: list[Tensor | None] = []
    for index, masks in zip(indices, is_mask, strict=True):
        if index is None or not masks:
            arrays.append(index)
        elif index.ndim and index.shape == x.shape[len(arrays) :][: index.ndim]:
            arrays += index.nonzero().unbind(1)
        else:
            return None
    return arrays if any(is_mask) else None


def _index(x: Tensor, indices: Indices) -> Any:
    arrays = _as_arrays(x, indices)
    return NotImplemented if arrays is None else aten.index.Tensor(x, arrays)


def _index_put(
    put: Callable[..., Tensor], x: Tensor, indices: Indices, values: Tensor, adds: bool = False
) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    # `x[mask] = number` is elementwise, and so need not wait for the device.
    if len(given) == 1 and not values.ndim and not adds and values.dtype == x.dtype:
        ((dim, mask),) = given
        if mask.dtype == torch.bool and mask.shape == x.shape[dim:][: mask.ndim]:
            fill = x.masked_fill_ if put is aten.index_put_ else x.masked_fill
            return fill(mask.to(x.device)[(..., *[None] * (x.ndim - dim - mask.ndim))], values)
    arrays = _as_arrays(x, indices)
    return NotImplemented if arrays is None else put(x, arrays, values, adds)


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = aten.broadcast_tensors([x, mask])
    return aten.index.Tensor(x, [mask])


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if mask.dtype != torch.bool or source.dtype != x.dtype or not source.numel():
        return NotImplemented
    mask = mask | torch.zeros_like(x, dtype=torch.bool)  # This broadcasts it, and shards it too.
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0).view(mask.shape)
    return torch.where(mask, aten.index.Tensor(source.reshape(-1), [places]), x)


def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: list[int]) -> Any:
    used = grad.masked_select(mask)
    return aten.constant_pad_nd(used, [0, torch.Size(shape).numel() - len(used)]).view(shape)


REWRITES: dict[object, Rewrite] = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.index_put.default: partial(_index_put, aten.index_put),
    aten.index_put_.default: partial(_index_put, aten.index_put_),
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_.default: partial(in_place, _masked_scatter),
    aten.masked_scatter_backward.default: _masked_scatter_backward,
}
