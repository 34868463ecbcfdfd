"""New tensors that a sharded one is about to be written into, and expanded gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from modestack._torch import dtensor
from modestack._torch.operators import OpOverload
from modestack.distributed._base.layout import Layout
from modestack.distributed._fallback.moves.rule import Move, Rule, as_view, layout_like, renumbered

aten = torch.ops.aten


def _counterpart(like: Sequence[int], shape: Sequence[int], dim: int) -> int | None:
    """The dim of a new tensor that stands for a dim of the tensor that it is made from.

    Any answer gives right values. A batch to pad images into has their dims at its end, and scores
    for some tokens have theirs at its start. Small tensors are more use whole.
    """
    places = [
        d for d in (dim + len(shape) - len(like), dim) if 0 <= d < len(shape) and shape[d] > 1
    ]
    same = [d for d in places if shape[d] == like[dim]]
    is_large = 2 * math.prod(shape) >= math.prod(like)
    return next(iter(same + [d for d in places if is_large and 2 * shape[d] >= like[dim]]), None)


def _new(
    op: OpOverload, move: Move, x: DTensor, shape: list[int], *args: Any, **kwargs: Any
) -> Any:
    if kwargs.get("layout") not in (None, torch.strided):
        return NotImplemented
    like = Layout.of(x)
    if move.source and move.source.shape == tuple(shape):
        placements = list(move.source.placements)
    elif like.shape == tuple(shape):
        placements = list(like.placements)
    else:
        placements = renumbered(like, partial(_counterpart, like.shape, shape))
    target = layout_like(move.expected, like, placements)
    if op is aten.new_empty_strided.default:
        local = target.empty(dtensor.unwrap(x).new_empty(0, **kwargs))
        return as_view(local, move.expected, target) if target.dividing else NotImplemented
    return target.wrap(op(dtensor.unwrap(x), target.local_shape, *args, **kwargs))


def _expand(move: Move, x: DTensor, size: object, *, implicit: bool = False) -> Any:
    """The gradient of a sum costs nothing, but what is computed from it would be whole."""
    given, expected = Layout.of(x), move.expected
    if (placements := move.placements_for(expected.shape)) is None:
        return NotImplemented
    added = expected.ndim - x.ndim
    sizes = (1,) * added + given.shape
    for now, then in zip(renumbered(given, lambda dim: dim + added), placements, strict=True):
        is_expanded = isinstance(then, Shard) and sizes[then.dim] != expected.shape[then.dim]
        if not (now.is_replicate() if is_expanded else now == then):
            return NotImplemented
    target = layout_like(expected, given, placements)
    return as_view(dtensor.unwrap(x).expand(target.local_shape), expected, target)


_NEW = (aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros)

RULES: dict[object, Rule] = {
    **{packet.default: partial(_new, packet.default) for packet in _NEW},
    aten.expand.default: _expand,
}
