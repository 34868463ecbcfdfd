"""Views that merge or split a sharded dim.

Elements keep their order, so a dim is known on both sides by its *start*: the product of the sizes
before it. Cutting the tensor at the starts of both sides' sharded dims gives a shape in which any
rank's part, before or after, is a few boxes.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.transfer import Block, Box, Transfer, shifted, sizes_of
from modestack.distributed._fallback.moves.rule import Move, Rule, as_view, moved_copy

aten = torch.ops.aten

# A sharded dim that is split stays sharded along the outermost of its factors, which moves the
# least, unless that leaves a rank this many times the share that another factor would. The first
# dim is usually the batch, and the rest of the model would keep its imbalance.
_IMBALANCE, _IMBALANCE_OF_FIRST_DIM = 1.4, 1.1


def _view(move: Move, x: DTensor, size: object) -> Any:
    source, expected = Layout.of(x), move.expected
    if expected.numel() < 2:
        return NotImplemented
    shape = tuple(expected.shape)
    target = _target(source, shape, move.placements_for(shape), move.source)
    if not _unaligned(source, target) and not _unaligned(target, source):
        return as_view(dtensor.unwrap(x).view(target.local_shape), expected, target)
    if _common_cuts(source, target) is None:
        # Neither side's dims are made of the other's, as from (6, 4) to (4, 6), so they merge.
        merged = expected.view(_sizes(_shared_starts(source, target)))
        return _view(
            move, _view(move._replace(expected=merged, source=None), x, merged.shape), size
        )

    def write_back(whole: Tensor, copy: Tensor) -> None:
        _reshaping(target, source).into(whole, copy)

    refresh = _reshaping(source, target).into
    local = moved_copy(x, target.local_shape, expected.stride(), refresh, write_back)
    return as_view(local, expected, target)


@lru_cache(maxsize=4096)
def _target(
    source: Layout,
    shape: tuple[int, ...],
    given: tuple[Placement, ...] | None,
    later: Layout | None,
) -> Layout:
    """`later` is the layout that a gradient is on its way to, as when `repeat`'s is summed."""
    if given is not None:
        return Layout.get(source.mesh, given, shape)
    before, after = _starts(source.shape), _starts(shape)
    placements: list[Placement] = []
    largest = list(shape)  # the first rank's part, so far
    for i, p in enumerate(source.placements):
        dims = []
        if isinstance(p, Shard):
            extent = before[p.dim : p.dim + 2]
            dims = [d for d in range(len(shape)) if _meets(extent, after[d : d + 2])]
        if not dims:
            placements.append(Replicate())
            continue
        shares = {d: -(-largest[d] // source.mesh.size(i)) / largest[d] for d in dims}
        if later and isinstance(q := later.placements[i], Shard):
            dims = [d for d in dims if shape[d] == later.shape[q.dim]][-1:] or dims
        best = min(shares[d] for d in dims)
        dim = next(
            d for d in dims if shares[d] <= best * (_IMBALANCE if d else _IMBALANCE_OF_FIRST_DIM)
        )
        largest[dim] = -(-largest[dim] // source.mesh.size(i))
        placements.append(Shard(dim))
    return Layout.get(source.mesh, placements, shape)


def _meets(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two dims share a factor, or have size 1 and the same place. Each is two starts."""
    return a == b or max(a[0], b[0]) < min(a[1], b[1])


def _starts(shape: Sequence[int]) -> list[int]:
    """Each dim's start, and lastly the number of elements."""
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def _sizes(cuts: Sequence[int]) -> list[int]:
    return [end // start for start, end in itertools.pairwise(cuts)]


def _shared_starts(source: Layout, target: Layout) -> list[int]:
    return sorted(set(_starts(source.shape)) & set(_starts(target.shape)))


def _cuts(side: Layout, other: Layout) -> list[int]:
    """Where to cut one side. Its local tensor can be viewed so, as the whole could."""
    starts = _starts(side.shape)
    return sorted({*_shared_starts(side, other), *(starts[dim] for dim in side.sharded_dims)})


@lru_cache(maxsize=4096)
def _common_cuts(source: Layout, target: Layout) -> list[int] | None:
    cuts = sorted({*_cuts(source, target), *_cuts(target, source)})
    return None if any(end % start for start, end in itertools.pairwise(cuts)) else cuts


@lru_cache(maxsize=4096)
def _unaligned(source: Layout, target: Layout) -> tuple[int, ...]:
    """The dims of the mesh along which the source's parts are not the target's."""

    def division(layout: Layout, dim: int) -> object:
        starts, size = _starts(layout.shape), layout.shape[dim]
        # Ends are counted as fractions of the dim, over a denominator that both sides have.
        ends = [span.stop * (starts[-1] // size) for span in layout.axis(dim).spans]
        return starts[dim], layout.mesh_dims(dim), ends

    kept = [division(target, dim) for dim in target.sharded_dims]
    return source.mesh_dims(*(d for d in source.sharded_dims if division(source, d) not in kept))


class _Reshaping(NamedTuple):
    transfer: Transfer

    def into(self, out: Tensor, local: Tensor) -> None:
        transfer = self.transfer
        transfer.into(out.view(transfer.result_sizes), local.view(transfer.source_sizes))


@lru_cache(maxsize=4096)
def _reshaping(source: Layout, target: Layout) -> _Reshaping:
    common = _common_cuts(source, target)
    assert common is not None
    peers, coordinates = source.peers(_unaligned(source, target))
    blocks, sizes = [], []
    for side, other in ((source, target), (target, source)):
        cuts = _cuts(side, other)
        parts = [_part(side, cuts, at) for at in coordinates]
        blocks.append([_blocks(part, cuts, common) if part else [] for part in parts])
        sizes.append(sizes_of(parts[peers.me] or (range(0),)))
    return _Reshaping(Transfer(peers, blocks[0], blocks[1], (sizes[0], sizes[1])))


def _part(layout: Layout, cuts: list[int], coordinate: Sequence[int]) -> Box | None:
    """A rank's part of the tensor once that is cut at `cuts`, or None if it is empty."""
    starts, spans = _starts(layout.shape), layout.spans_at(coordinate)
    if not all(spans):
        return None
    part = dict(zip(cuts, map(range, _sizes(cuts)), strict=False))
    for dim in layout.sharded_dims:
        if (size := layout.shape[dim]) > 1:
            inner = len(part[starts[dim]]) // size
            part[starts[dim]] = range(spans[dim].start * inner, spans[dim].stop * inner)
    return tuple(part.values())


def _blocks(part: Box, cuts: list[int], common: list[int]) -> list[Block]:
    """A rank's part as boxes of the shape that `common` cuts, and where it has each."""
    choices = []
    for span, (start, end) in zip(part, itertools.pairwise(cuts), strict=True):
        boxes = list(_boxes(span, _sizes([cut for cut in common if start <= cut <= end])))
        ends = itertools.accumulate((math.prod(sizes_of(box)) for box in boxes), initial=0)
        choices.append(zip(boxes, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
    return [
        Block(sum((box for box, _ in chosen), ()), tuple(at for _, at in chosen))
        for chosen in itertools.product(*choices)
    ]


def _boxes(span: range, sizes: Sequence[int]) -> Iterator[Box]:
    """A run of a flattened tensor: the end of one row, whole rows, and the start of another."""
    row = math.prod(sizes[1:])
    first, last = -(-span.start // row), span.stop // row

    def in_one_row(run: range) -> Iterator[Box]:
        if run:
            index = run.start // row
            for box in _boxes(shifted(run, -index * row), sizes[1:]):
                yield range(index, index + 1), *box

    yield from in_one_row(range(span.start, min(span.stop, first * row)))
    if first < last:
        yield range(first, last), *map(range, sizes[1:])
    yield from in_one_row(range(max(first, last) * row, span.stop))


RULES: dict[object, Rule] = {aten.view.default: _view, aten._unsafe_view.default: _view}
