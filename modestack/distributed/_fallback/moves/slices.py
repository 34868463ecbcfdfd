"""Slices, selections and splits, and the operators that write them into a larger tensor."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack._torch.sharding_prop import placed
from modestack._torch.trees import replaced
from modestack.distributed._base.gathers import announce_gather, whole_bytes
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.regions import between, everything
from modestack.distributed._base.transfer import Box, shifted
from modestack.distributed._fallback.gathered_views import gathered_copy
from modestack.distributed._fallback.moves.rule import (
    Move,
    Rewrite,
    Rule,
    as_view,
    layout_like,
    moved_copy,
    renumbered,
)
from modestack.distributed._fallback.plan import spec_on
from modestack.distributed._fallback.redistribute import layout_of, local_of

aten = torch.ops.aten

# For a storage, and the size and stride of a dim, the indices that every rank has been given.
_replicated: WeakKeyDictionary[UntypedStorage, dict[tuple[int, int], set[int]]] = (
    WeakKeyDictionary()
)


def region(layout: Layout, dim: int, indices: range) -> Box:
    return tuple(indices if d == dim else span for d, span in enumerate(everything(layout)))


@lru_cache(maxsize=4096)
def _plan(source: Layout, dim: int, indices: range, keeps: bool) -> tuple[Layout, range | None]:
    """The slice's layout, and where it lies in the local tensor if no rank needs a message.

    `keeps` says whether the slice stays sharded along `dim`.
    """
    shape = [len(span) for span in region(source, dim, indices)]
    placements = renumbered(source, lambda d: d if keeps or d != dim else None)
    target = Layout.get(source.mesh, placements, shape)
    for at in source.peers(source.mesh_dims(dim))[1]:
        held, wanted = source.spans_at(at)[dim], target.spans_at(at)[dim]
        if wanted and not (indices[wanted[0]] in held and indices[wanted[-1]] in held):
            return target, None
    wanted = target.spans[dim]
    mine = shifted(indices[wanted.start : wanted.stop], -source.spans[dim].start)
    return target, mine or range(0)


def _count_replicated(x: DTensor, dim: int, index: int) -> None:
    """A loop over the sharded dim gathers the tensor too, one index at a time."""
    spec, size = dtensor.spec_of(x), Layout.of(x).shape[dim]
    taken = _replicated.setdefault(dtensor.unwrap(x).untyped_storage(), {})
    indices = taken.setdefault((size, spec.stride[dim]), set())
    if index not in indices and len(indices) == size * 3 // 4:
        announce_gather(whole_bytes(spec), "taking one index after another of the sharded dim")
    indices.add(index)


def _sliced(
    x: DTensor, dim: int, indices: range, stride: Sequence[int], keeps: bool
) -> tuple[Tensor, Layout]:
    source = Layout.of(x)
    target, mine = _plan(source, dim, indices, keeps)
    if not keeps and source.shape[dim] > 1 and source.groups(dim):
        _count_replicated(x, dim, indices[0])
    if mine is not None:
        return aten.slice.Tensor(dtensor.unwrap(x), dim, mine.start, mine.stop, mine.step), target
    box = region(source, dim, indices)

    def write_back(whole: Tensor, part: Tensor) -> None:
        between(target, source, None, box).into(whole, part)

    refresh = between(source, target, box).into
    return moved_copy(x, target.local_shape, stride, refresh, write_back), target


def _slice_view(x: DTensor, dim: int, indices: range, expected: Tensor) -> DTensor:
    # One index, such as a class token's, would all be on the first rank. It is more use on each.
    keeps = len(indices) != 1 or Layout.of(x).shape[dim] == 1
    local, target = _sliced(x, dim, indices, expected.stride(), keeps)
    return as_view(local, expected, target)


def _select_view(x: DTensor, dim: int, index: int, expected: Tensor) -> DTensor:
    stride = [*expected.stride()[:dim], 0, *expected.stride()[dim:]]
    local, target = _sliced(x, dim, range(index, index + 1), stride, keeps=False)
    placements = renumbered(target, lambda d: d - (d > dim))
    return as_view(local.select(dim, 0), expected, layout_like(expected, target, placements))


def _slice(
    move: Move,
    x: DTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> DTensor:
    shape = Layout.of(x).shape
    return _slice_view(x, dim % len(shape), range(shape[dim])[start:end:step], move.expected)


def _select(move: Move, x: DTensor, dim: int, index: int) -> DTensor:
    shape = Layout.of(x).shape
    return _select_view(x, dim % len(shape), index % shape[dim], move.expected)


def _split(move: Move, x: DTensor, sizes: object, dim: int = 0) -> Any:
    dim %= len(Layout.of(x).shape)
    lengths = [piece.shape[dim] for piece in move.expected]
    if max(lengths, default=0) == 1 and (x := _sharded_elsewhere(x, dim)) is NotImplemented:
        return NotImplemented
    spans = itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)]))
    return [_slice_view(x, dim, *piece) for piece in zip(spans, move.expected, strict=True)]


def _unbind(move: Move, x: DTensor, dim: int = 0) -> Any:
    dim %= len(Layout.of(x).shape)
    if (x := _sharded_elsewhere(x, dim)) is NotImplemented:
        return NotImplemented
    return [_select_view(x, dim, *piece) for piece in enumerate(move.expected)]


def _sharded_elsewhere(x: DTensor, dim: int) -> Any:
    """Every index of the sharded dim, each on its own and replicated, would be a gather."""
    layout = Layout.of(x)
    if layout.shape[dim] < 2 or not layout.mesh_dims(dim):
        return x
    if (other := layout.sharded_apart_from(dim)) is None:
        return NotImplemented
    return gathered_copy(x, placed(dtensor.spec_of(x), other.placements))


def write_region(
    out: Tensor, target: Layout, box: Box, part: Tensor, dim: int | None = None
) -> None:
    """Copies `part`, with a new `dim` if one is given, to a region of the whole behind `out`."""
    local, source = local_of(part).to(out.dtype), layout_of(spec_on(target.mesh, part))
    if dim is not None:
        placements = renumbered(source, lambda d: d + (d >= dim))
        local = local.unsqueeze(dim)
        source = Layout.get(target.mesh, placements, [len(span) for span in box])
    between(source, target, None, box).into(out, local)


def _slice_backward(
    move: Move, grad: DTensor, shape: list[int], dim: int, start: int, end: int, step: int
) -> DTensor:
    layout = Layout.of(grad)
    target = layout_like(move.expected, layout, move.placements_for(shape) or layout.placements)
    out, dim = target.empty(dtensor.unwrap(grad)).zero_(), dim % len(shape)
    write_region(out, target, region(target, dim, range(shape[dim])[start:end:step]), grad)
    return target.wrap(out)


def _select_backward(move: Move, grad: DTensor, shape: list[int], dim: int, index: int) -> DTensor:
    layout, dim, index = Layout.of(grad), dim % len(shape), index % shape[dim]
    placements = move.placements_for(shape) or renumbered(layout, lambda d: d + (d >= dim))
    target = layout_like(move.expected, layout, placements)
    out = target.empty(dtensor.unwrap(grad)).zero_()
    write_region(out, target, region(target, dim, range(index, index + 1)), grad, dim)
    return target.wrap(out)


def _slice_scatter(
    move: Move,
    x: Tensor,
    part: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Any:
    return _scattered(move, x, part, dim, range(x.shape[dim])[start:end:step], selects=False)


def _select_scatter(move: Move, x: Tensor, part: Tensor, dim: int, index: int) -> Any:
    index = range(x.shape[dim])[index]
    return _scattered(move, x, part, dim, range(index, index + 1), selects=True)


def _scattered(move: Move, x: Tensor, part: Tensor, dim: int, indices: range, selects: bool) -> Any:
    if not isinstance(x, DTensor):
        return NotImplemented
    layout, dim = Layout.of(x), dim % x.ndim
    box = region(layout, dim, indices)
    shape = tuple(len(span) for d, span in enumerate(box) if d != dim or not selects)
    # A sharded part would be gathered along any dim of the mesh that does not divide `x`.
    pairs = zip(spec_on(layout.mesh, part).placements, layout.placements, strict=True)
    if part.shape != shape or any(p.is_shard() and q.is_replicate() for p, q in pairs):
        return NotImplemented
    target, local = layout_like(move.expected, layout, layout.placements), dtensor.unwrap(x)
    out = target.empty(local).copy_(local)
    write_region(out, target, box, part, dim if selects else None)
    return target.wrap(out)


def _copied(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    return replaced(view(*args, **kwargs), clone)


RULES: dict[object, Rule] = {
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unsafe_split.Tensor: _split,
    aten.unsafe_split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
    aten.slice_scatter.default: _slice_scatter,
    aten.select_scatter.default: _select_scatter,
}

REWRITES: dict[object, Rewrite] = {
    aten.slice_copy.Tensor: partial(_copied, aten.slice.Tensor),
    aten.select_copy.int: partial(_copied, aten.select.int),
    aten.split_copy.Tensor: partial(_copied, aten.split.Tensor),
    aten.split_with_sizes_copy.default: partial(_copied, aten.split_with_sizes.default),
    aten.unbind_copy.int: partial(_copied, aten.unbind.int),
}
