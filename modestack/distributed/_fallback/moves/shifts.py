"""Operators that shift, reverse, repeat or pad a dim. The result is divided evenly again."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.regions import between
from modestack.distributed._base.transfer import Transfer, shifted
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
def _wrapping(source: Layout, target: Layout, dim: int, shift: int) -> Transfer:
    """Index `i` of the target is `i - shift` of the source, wrapping for at most one turn."""
    axis, size = source.axis(dim), source.shape[dim]
    needs = []
    for span in target.axis(dim).spans:
        start = (span.start - shift) % size
        stop = start + min(len(span), size)
        needs.append([range(start, min(stop, size)), range(max(stop - size, 0))])
    return Transfer.along(dim, axis, axis.spans, needs)


def _roll(move: Move, x: DTensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    layout, local = Layout.of(x), dtensor.unwrap(x)
    if not dims or not x.numel():
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        dim %= x.ndim
        if layout.mesh_dims(dim):
            local = _wrapping(layout, layout, dim, shift % layout.shape[dim]).apply(local)
        else:
            local = local.roll(shift, dim)
    return layout_like(move.expected, layout, layout.placements).wrap(local)


def _flat_roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if dims or len(shifts) != 1 or not x.numel():
        return NotImplemented
    return x.reshape(-1).roll(shifts[0], 0).view(x.shape)


def _repeat(move: Move, x: DTensor, repeats: Sequence[int]) -> Any:
    if not move.expected.numel():
        return NotImplemented
    added = len(repeats) - x.ndim
    placements = renumbered(Layout.of(x), lambda dim: dim + added)
    source = Layout.get(x.device_mesh, placements, (1,) * added + x.shape)
    target = layout_like(move.expected, source, placements)
    local, counts = dtensor.unwrap(x)[(None,) * added], list(repeats)
    # A rank fetches each element once, starting where its own part does, and repeats those.
    for dim in source.sharded_dims:
        if repeats[dim] > 1:
            local = _wrapping(source, target, dim, 0).apply(local)
            counts[dim] = -(-target.local_shape[dim] // source.shape[dim])
    local = local.repeat(counts)
    if local.shape != target.local_shape:
        local = target.empty(local).copy_(local[tuple(map(slice, target.local_shape))])
    return target.wrap(local)


@lru_cache(maxsize=4096)
def _reversing(layout: Layout, dim: int) -> Transfer:
    """For local tensors that have been flipped."""
    axis, size = layout.axis(dim), layout.shape[dim]
    held = [range(size - span.stop, size - span.start) for span in axis.spans]
    return Transfer.along(dim, axis, held, [[span] for span in axis.spans])


def _flip(move: Move, x: DTensor, dims: list[int]) -> DTensor:
    layout, local = Layout.of(x), dtensor.unwrap(x).flip(dims)
    for dim in layout.sharded_dims:
        if dim in dims or dim - x.ndim in dims:
            local = _reversing(layout, dim).apply(local)
    return layout_like(move.expected, layout, layout.placements).wrap(local)


def _pad(move: Move, x: DTensor, pad: Sequence[int], value: complex = 0) -> DTensor:
    source, local = Layout.of(x), dtensor.unwrap(x)
    target = layout_like(move.expected, source, source.placements)
    befores = [0] * (x.ndim - len(pad) // 2) + list(pad[::2])[::-1]
    read = tuple(
        range(size)[max(-before, 0) : max(padded - before, 0)]
        for size, padded, before in zip(source.shape, target.shape, befores, strict=True)
    )
    written = tuple(map(shifted, read, befores))
    out = target.empty(local).fill_(value)
    return target.wrap(between(source, target, read, written).into(out, local))


def _triangle(keep: Callable[..., Tensor], move: Move, x: DTensor, diagonal: int = 0) -> DTensor:
    layout = Layout.of(x)
    rows, columns = layout.spans[-2:]
    local = keep(dtensor.unwrap(x), diagonal + rows.start - columns.start)
    return layout_like(move.expected, layout, layout.placements).wrap(local)


RULES: dict[object, Rule] = {
    aten.roll.default: _roll,
    aten.repeat.default: _repeat,
    aten.flip.default: _flip,
    aten.constant_pad_nd.default: _pad,
    aten.tril.default: partial(_triangle, torch.tril),
    aten.triu.default: partial(_triangle, torch.triu),
}

REWRITES: dict[object, Rewrite] = {
    aten.roll.default: _flat_roll,
    aten.tril_.default: partial(in_place, torch.tril),
    aten.triu_.default: partial(in_place, torch.triu),
}
