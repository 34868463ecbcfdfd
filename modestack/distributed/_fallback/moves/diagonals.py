"""`diagonal`: each rank has a run of it, and the runs are divided evenly again."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.transfer import Transfer, overlap, shifted
from modestack.distributed._fallback.moves.rule import (
    Move,
    Rule,
    as_view,
    layout_like,
    moved_copy,
    renumbered,
)

aten = torch.ops.aten


def _placements(whole: Layout, dims: tuple[int, int]) -> list[Placement]:
    last = len(whole.shape) - 2
    return renumbered(whole, lambda d: last if d in dims else d - sum(dim < d for dim in dims))


def _own_run(local: Tensor, whole: Layout, offset: int, dims: tuple[int, int]) -> Tensor:
    rows, columns = (whole.spans[dim] for dim in dims)
    return local.diagonal(offset + rows.start - columns.start, *dims)


@lru_cache(maxsize=4096)
def _evening(
    whole: Layout, diagonal: Layout, offset: int, dims: tuple[int, int]
) -> Transfer | None:
    """From the runs that the ranks have to their parts of `diagonal`, if those differ."""
    peers, coordinates = whole.peers(whole.mesh_dims(*dims))
    held, wanted = [], []
    for at in coordinates:
        rows, columns = (whole.spans_at(at)[dim] for dim in dims)
        run = overlap(shifted(rows, min(offset, 0)), shifted(columns, -max(offset, 0)))
        held.append(overlap(run, range(diagonal.shape[-1])))
        wanted.append([diagonal.spans_at(at)[-1]])
    if held == [span for (span,) in wanted]:
        return None
    return Transfer.along(len(diagonal.shape) - 1, peers, held, wanted)


def _diagonal(move: Move, x: DTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> DTensor:
    whole, dims, expected = Layout.of(x), (dim1 % x.ndim, dim2 % x.ndim), move.expected
    target = layout_like(expected, whole, _placements(whole, dims))
    if (transfer := _evening(whole, target, offset, dims)) is None:
        return as_view(_own_run(dtensor.unwrap(x), whole, offset, dims), expected, target)

    def refresh(copy: Tensor, source: Tensor) -> None:
        transfer.into(copy, _own_run(source, whole, offset, dims))

    def write_back(source: Tensor, copy: Tensor) -> None:
        transfer.transposed.into(_own_run(source, whole, offset, dims), copy)

    local = moved_copy(x, target.local_shape, expected.stride(), refresh, write_back)
    return as_view(local, expected, target)


def _diagonal_backward(
    move: Move, grad: DTensor, shape: list[int], offset: int, dim1: int, dim2: int
) -> Any:
    if (placements := move.placements_for(shape)) is None:
        return NotImplemented
    whole = layout_like(move.expected, Layout.of(grad), placements)
    dims = dim1 % len(shape), dim2 % len(shape)
    diagonal = Layout.of(grad).placed(_placements(whole, dims))
    local = diagonal.unwrap(grad)
    out = whole.empty(local).zero_()
    if (transfer := _evening(whole, diagonal, offset, dims)) is None:
        _own_run(out, whole, offset, dims).copy_(local)
    else:
        transfer.transposed.into(_own_run(out, whole, offset, dims), local)
    return whole.wrap(out)


RULES: dict[object, Rule] = {
    aten.diagonal.default: _diagonal,
    aten.diagonal_backward.default: _diagonal_backward,
}
