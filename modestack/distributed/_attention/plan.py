"""How the ranks divide one call of `scaled_dot_product_attention`.

Heads and samples are independent, so a rank that has the whole sequence for some of them makes one
call, which is balanced even if it is causal. A sharded sequence is exchanged for those whenever
they divide evenly. Otherwise each rank computes some of the queries: see `by_rows`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from modestack.distributed._attention.by_rows import ByRows
from modestack.distributed._attention.parts import (
    COLUMNS,
    ROWS,
    divided,
    division_of,
    following,
    size_of,
)
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.transfer import Transfer, move

HEADS = -3


class SharedHeads(NamedTuple):
    """For grouped heads, when the ranks divide those of the queries and of the keys differently."""

    transfer: Transfer
    group: int  # the queries' heads for each of the keys'
    wanted: range  # this rank's heads of the queries

    def fetch(self, local: Tensor) -> Tensor:
        local = move(local, self.transfer)
        offset = self.wanted.start % self.group
        if local.shape[HEADS] < 2 or not (offset or len(self.wanted) % self.group):
            return local
        # torch takes only whole groups.
        repeated = local.unsqueeze(HEADS).expand(*local.shape[:ROWS], self.group, -1, -1)
        return repeated.flatten(HEADS - 1, HEADS).narrow(HEADS, offset, len(self.wanted))


class Plan(NamedTuple):
    operands: list[Layout]  # for the query, key, value and mask, if there is one
    shared_heads: list[SharedHeads | None]  # for the key and value
    work: Layout  # of the result, as it is computed
    result: Layout
    by_rows: ByRows | None


def result_shape(shapes: Sequence[Sequence[int]], grouped: bool) -> tuple[int, ...] | None:
    """None if these shapes of the query, key, value and mask do not fit, or one is empty."""
    query, key, value, *mask = shapes
    if min(map(len, shapes)) < 2 or any(0 in shape for shape in shapes) or key[ROWS] != value[ROWS]:
        return None
    leading = [shape[:ROWS] for shape in (query, key, value)]
    if grouped:
        if not all(leading) or query[HEADS] % key[HEADS] or query[HEADS] % value[HEADS]:
            return None
        leading = [(*sizes[:-1], query[HEADS]) for sizes in leading]
    try:
        scores = (*torch.broadcast_shapes(*leading), query[ROWS], key[ROWS])
        fits = torch.broadcast_shapes(scores, *mask) == scores
    except RuntimeError:
        return None
    return (*scores[:COLUMNS], value[COLUMNS]) if fits else None


@lru_cache(maxsize=1024)
def plan_for(operands: tuple[Layout, ...], whole: Layout, causal: bool) -> Plan:
    """`whole` has the result's shape and memory order."""
    query, key, value, *mask = operands
    mesh, given = whole.mesh, [division_of(layout) for layout in operands]
    kept = [_first_divided(operands, whole, along) for along in zip(*given, strict=True)]
    work = list(kept)
    # Keys that every rank has already, as in cross-attention to a prompt, need no message.
    sequence = [i for i, dim in enumerate(kept) if dim == ROWS]
    fetches = causal or any(given[n][i] is not None for n in (1, 2) for i in sequence)
    for i in sequence if fetches else ():
        # A mask with a row for each query is as large as the scores, and is not worth moving.
        if not any(size_of(m.shape, ROWS) > 1 and division_of(m)[i] == ROWS for m in mask):
            ranks = {d: mesh.size(i) * _ranks_along(d, work, whole) for d in _leading(whole)}
            work[i] = next((d for d in ranks if _divides(ranks[d], d, operands)), ROWS)
    for_keys = [None if dim == ROWS and not fetches else dim for dim in work]
    targets = [following(layout, whole, work) for layout in (query, *mask)]
    targets[1:1] = (_for_keys(layout, whole, for_keys) for layout in (key, value))
    computed = divided(whole, work)
    by_rows = None
    if fetches and ROWS in work:
        by_rows = ByRows(targets[0], targets[1], targets[2], computed, causal, bool(mask))
    shared = [_shared_heads(target, computed) for target in targets[1:3]]
    return Plan(targets, shared, computed, divided(whole, kept), by_rows)


def _leading(whole: Layout) -> range:
    """The heads, and then the batch dims."""
    return range(HEADS, -len(whole.shape) - 1, -1)


def _first_divided(
    operands: Sequence[Layout], whole: Layout, along: Sequence[int | None]
) -> int | None:
    """The result's dim that a dim of the mesh divides: the query's, or else another operand's."""
    for layout, dim in zip(operands, along, strict=True):
        if dim is not None and dim >= ROWS:
            return ROWS
        if dim is not None and not layout.shape[dim] == 1 != whole.shape[dim]:
            return dim
    return None


def _ranks_along(dim: int, division: Sequence[int | None], whole: Layout) -> int:
    return math.prod(whole.mesh.size(i) for i, d in enumerate(division) if d == dim)


def _divides(ranks: int, dim: int, operands: Sequence[Layout]) -> bool:
    """Whether each rank gets an equal share of everything but a mask of the keys alone."""
    large = [*operands[:3], *(m for m in operands[3:] if size_of(m.shape, ROWS) > 1)]
    return all(size_of(layout.shape, dim) % ranks == 0 for layout in large)


def _for_keys(layout: Layout, whole: Layout, division: Sequence[int | None]) -> Layout:
    """The keys' rows are not the result's, so a single one is divided too."""
    leading = division_of(following(layout, whole, division))
    return divided(
        layout, [d if d == ROWS else own for d, own in zip(division, leading, strict=True)]
    )


def _shared_heads(layout: Layout, work: Layout) -> SharedHeads | None:
    dim = len(layout.shape) + HEADS
    if not layout.mesh_dims(dim):
        return None
    group = work.shape[HEADS] // layout.shape[HEADS]
    axis, wanted = layout.axis(dim), work.axis(len(work.shape) + HEADS).spans
    if wanted == tuple(range(span.start * group, span.stop * group) for span in axis.spans):
        return None
    needs = [[range(s.start // group, s[-1] // group + 1)] if s else [] for s in wanted]
    return SharedHeads(Transfer.along(dim, axis, axis.spans, needs), group, wanted[axis.me])
