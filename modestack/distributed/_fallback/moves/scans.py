"""Running sums and products, and reductions that DTensor would gather for.

Each rank reduces its part to one index of the dim, or a few, and only those travel.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.transfer import Transfer
from modestack.distributed._fallback.moves.rule import (
    Move,
    Rewrite,
    Rule,
    in_place,
    layout_like,
    renumbered,
)

aten = torch.ops.aten


@lru_cache(maxsize=4096)
def _sharing(layout: Layout, dim: int, earlier: bool, most: int = 1) -> Transfer:
    """Each rank has at `most` so many indices of `dim`, and gets all, or only `earlier` ranks'."""
    axis = layout.axis(dim)
    ends = [0, *itertools.accumulate(min(len(span), most) for span in axis.spans)]
    held = list(itertools.starmap(range, itertools.pairwise(ends)))
    return Transfer.along(
        dim, axis, held, [[range(s.start if earlier else ends[-1])] for s in held]
    )


def _widened(dtype: torch.dtype) -> torch.dtype:
    """Half precision would be rounded once for each rank."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _scan(
    scan: Callable[..., Tensor],
    combine: Callable[[Tensor, Tensor], Tensor],
    move: Move,
    x: DTensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
) -> DTensor:
    layout, dtype, dim = Layout.of(x), move.expected.dtype, dim % x.ndim
    local = dtensor.unwrap(x).to(dtype)
    if not layout.mesh_dims(dim):
        local = scan(local, dim)
    else:
        local = scan(local.to(_widened(dtype)), dim)
        last = (*[slice(None)] * dim, slice(-1, None))
        totals = _sharing(layout, dim, earlier=True).apply(local[last])
        if totals.shape[dim]:
            local = combine(local, scan(totals, dim)[last])
    return layout_like(move.expected, layout, layout.placements).wrap(local.to(dtype))


def _scan_in_place(
    scan: Callable[..., Tensor], x: Tensor, dim: int, *, dtype: torch.dtype | None = None
) -> Any:
    return in_place(scan, x, dim, dtype=dtype or x.dtype)


def _reduced(layout: Layout, dims: Sequence[int], expected: Tensor, local: Tensor) -> DTensor:
    def place(dim: int) -> int | None:
        dropped = sum(d < dim for d in dims) if expected.ndim < len(layout.shape) else 0
        return None if dim in dims else dim - dropped

    target = layout_like(expected, layout, renumbered(layout, place))
    return target.wrap(local.to(expected.dtype).reshape(target.local_shape))


def _extreme(
    find: Callable[..., Any], move: Move, x: DTensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    """`max` or `min` along a dim, or its indices alone. The first of equal elements wins."""
    if dim is None or not x.numel():
        return NotImplemented
    layout, local, dim = Layout.of(x), dtensor.unwrap(x), dim % x.ndim
    values, indices = find(local, dim, True) if local.shape[dim] else (local, local.long())
    if layout.mesh_dims(dim):
        share = _sharing(layout, dim, earlier=False).apply
        values, winner = find(share(values), dim, True)
        indices = share(indices + layout.spans[dim].start).gather(dim, winner)
    if isinstance(move.expected, Tensor):
        return _reduced(layout, [dim], move.expected, indices)
    return tuple(map(partial(_reduced, layout, [dim]), move.expected, (values, indices)))


def _topk(
    move: Move, x: DTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    layout, local, dim = Layout.of(x), dtensor.unwrap(x), dim % x.ndim
    # With more candidates than this, every rank would have most of the tensor.
    if not layout.mesh_dims(dim) or 2 * k * len(layout.axis(dim).ranks) > layout.shape[dim]:
        return NotImplemented
    share = _sharing(layout, dim, earlier=False, most=k).apply
    values, indices = local.topk(min(k, local.shape[dim]), dim, largest)
    values, winners = share(values).topk(k, dim, largest)
    indices = share(indices + layout.spans[dim].start).gather(dim, winners)
    return tuple(map(partial(_reduced, layout, [dim]), move.expected, (values, indices)))


def _flat_extreme(
    find: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    if dim is not None or not x.numel():
        return NotImplemented
    return find(x.reshape(-1), 0).view([1] * x.ndim * keepdim)


def _logsumexp(move: Move, x: DTensor, dims: Sequence[int], keepdim: bool = False) -> Any:
    if not dims or not x.numel():
        return NotImplemented
    layout, dims = Layout.of(x), [dim % x.ndim for dim in dims]
    local = dtensor.unwrap(x).to(_widened(move.expected.dtype))
    for dim in dims:
        local = local.logsumexp(dim, True)
        if layout.mesh_dims(dim):
            local = _sharing(layout, dim, earlier=False).apply(local).logsumexp(dim, True)
    return _reduced(layout, dims, move.expected, local)


RULES: dict[object, Rule] = {
    aten.cumsum.default: partial(_scan, torch.cumsum, torch.add),
    aten.cumprod.default: partial(_scan, torch.cumprod, torch.mul),
    aten.logcumsumexp.default: partial(_scan, torch.logcumsumexp, torch.logaddexp),
    aten.max.dim: partial(_extreme, torch.max),
    aten.min.dim: partial(_extreme, torch.min),
    aten.argmax.default: partial(_extreme, torch.max),
    aten.argmin.default: partial(_extreme, torch.min),
    aten.topk.default: _topk,
    aten.logsumexp.default: _logsumexp,
}

REWRITES: dict[object, Rewrite] = {
    aten.cumsum_.default: partial(_scan_in_place, torch.cumsum),
    aten.cumprod_.default: partial(_scan_in_place, torch.cumprod),
    aten.argmax.default: partial(_flat_extreme, torch.argmax),
    aten.argmin.default: partial(_flat_extreme, torch.argmin),
}
