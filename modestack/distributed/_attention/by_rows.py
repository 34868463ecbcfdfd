"""Attention for a rank's own queries, when the heads cannot be divided among the ranks.

torch's function does not return the sums that would let us join results for parts of the keys. So
the keys and values of a few heads at a time are fetched whole, used and dropped. Backward fetches
them again and repeats the call, so only the shards are kept in between.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from typing_extensions import override

from modestack._torch.attention import enabled_backends
from modestack._torch.autograd import Function
from modestack.distributed._attention.kernel import Options, attend, drawing_from, generator_state
from modestack.distributed._attention.parts import COLUMNS, ROWS, size_of
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.recompute import recording
from modestack.distributed._base.transfer import Transfer, move

# A mask becomes floats in the kernel, so queries with one go in a few tiles. Below the first number
# a tile costs more to launch than to compute. The second bounds a long sequence's tiles.
_TILES, _FEWEST_ROWS, _MOST_SCORES = 4, 64, 2**28


class _Tile(NamedTuple):
    rows: range  # in this rank's queries
    first: int  # the position of the first of them in the sequence


class ByRows:
    """The plan for queries, keys and values that are all divided along the sequence."""

    def __init__(
        self, query: Layout, key: Layout, value: Layout, result: Layout, causal: bool, masked: bool
    ) -> None:
        self.result, self.length = result, key.shape[ROWS]
        self.fetches = _whole_sequence(key), _whole_sequence(value)
        dim = len(query.shape) + ROWS
        axis = query.axis(dim)
        self.ranks = len(axis.ranks)
        spans: Sequence[range] = [axis.spans[axis.me]]
        self.deal: tuple[Transfer, Transfer] | None = None
        if causal and not masked:
            # A late query sees more keys, so each rank takes an early run and a late one.
            runs = _split(range(query.shape[ROWS]), 2 * self.ranks)
            dealt = [(runs[i], runs[-1 - i]) for i in range(self.ranks)]
            there, back = (
                Transfer.along(len(layout.shape) + ROWS, axis, axis.spans, dealt)
                for layout in (query, result)
            )
            spans, self.deal = dealt[axis.me], (there, back.transposed)
        self.tiles: list[_Tile] = []
        done = 0
        for span in filter(None, spans):
            count = min(_TILES, len(span) // _FEWEST_ROWS) if causal or masked else 1
            count = max(count, math.ceil(len(span) * self.length / _MOST_SCORES))
            for run in _split(span, min(count, len(span))):
                self.tiles.append(_Tile(range(done, done + len(run)), run.start))
                done += len(run)
        self.tiles = self.tiles or [_Tile(range(0), 0)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
    ) -> Tensor:
        if self.deal is not None:
            query = move(query, self.deal[0])
        out = cast(Tensor, _Attend.apply(query, key, value, mask, self, options))
        return out if self.deal is None else move(out, self.deal[1])

    def in_turns(self, key: Tensor, value: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
        """Views of each tensor for a few heads or samples, whose keys are about a shard's size."""
        shared = [d for d in range(-key.ndim, ROWS) if key.shape[d] == size_of(value.shape, d) > 1]
        if not shared:
            yield [key, value, *others]
            return
        dim = max(shared, key=key.size)
        size = key.shape[dim]
        for span in _split(range(size), min(size, self.ranks)):
            yield [_section(t, dim, span, size) for t in (key, value, *others)]

    def operands(
        self, tile: _Tile, options: Options, tensors: Sequence[Tensor | None]
    ) -> list[Any]:
        """A tile's views of the query, key, value and mask, or of their gradients."""
        query, key, value, mask = tensors
        stop = tile.first + max(len(tile.rows), 1) if options.is_causal else self.length
        keys = range(min(stop, self.length))
        mask = _section(self.rows_of(mask, tile), COLUMNS, keys, self.length)
        return [
            self.rows_of(query, tile),
            *(_section(t, ROWS, keys, self.length) for t in (key, value)),
            mask,
        ]

    def rows_of(self, tensor: Tensor | None, tile: _Tile) -> Any:
        return _section(tensor, ROWS, tile.rows, self.tiles[-1].rows.stop)


def _split(span: range, count: int) -> list[range]:
    ends = [len(span) * i // count for i in range(count + 1)]
    return [span[start:stop] for start, stop in itertools.pairwise(ends)]


def _section(tensor: Tensor | None, dim: int, span: range, size: int) -> Any:
    """The indices `span` of `size`. A tensor may be broadcast there, or have a multiple of it."""
    if tensor is None or -dim > tensor.ndim or tensor.shape[dim] == 1 != size:
        return tensor
    each = tensor.shape[dim] // max(size, 1)
    return tensor.narrow(dim, span.start * each, len(span) * each)


def _whole_sequence(layout: Layout) -> Transfer:
    dim = len(layout.shape) + ROWS
    axis = layout.axis(dim)
    return Transfer.along(dim, axis, axis.spans, [[range(layout.shape[dim])]] * len(axis.ranks))


def _attend_tile(tile: _Tile, options: Options, operands: Sequence[Any]) -> Tensor:
    query, key, value, mask = operands
    # torch's causal mask starts from the first query that it is given.
    if options.is_causal and tile.first:
        future = query.new_zeros(len(tile.rows), key.shape[ROWS])
        future[:, tile.first :].fill_(-math.inf).triu_(1)
        if mask is not None:
            future = future.where(mask, -math.inf) if mask.dtype == torch.bool else future + mask
        mask, options = future, options._replace(is_causal=False)
    return attend(query, key, value, mask, options)


def _as_leaves(tensors: Sequence[Tensor | None], learned: Sequence[bool]) -> list[Any]:
    pairs = zip(tensors, learned, strict=True)
    return [t if t is None else t.detach().requires_grad_(needed) for t, needed in pairs]


class _Attend(Function):
    @staticmethod
    @override
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        plan: ByRows,
        options: Options,
    ) -> Tensor:
        # To drop the same weights again, backward needs the same kernel and the same generator.
        ctx.plan, ctx.options, ctx.backends = plan, options, enabled_backends()
        ctx.state = generator_state(query.device) if options.dropout_p else None
        ctx.save_for_backward(query, key, value, mask)
        shape = (*plan.result.local_shape[:ROWS], query.shape[ROWS], value.shape[COLUMNS])
        out = torch.empty_permuted(shape, plan.result.order, dtype=query.dtype, device=query.device)
        for k, v, q, m, o in plan.in_turns(key, value, query, mask, out):
            k, v = plan.fetches[0].apply(k), plan.fetches[1].apply(v)
            for tile in plan.tiles:
                # The choice of kernel depends on which operands need a gradient.
                tensors = plan.operands(tile, options, (q, k, v, m))
                with recording(query.device):
                    leaves = _as_leaves(tensors, ctx.needs_input_grad[:4])
                    result = _attend_tile(tile, options, leaves).detach()
                plan.rows_of(o, tile).copy_(result)
        return out

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: ByRows = ctx.plan
        query, key, value, mask = inputs = ctx.saved_tensors
        learned = ctx.needs_input_grad[:4]
        grads = [torch.zeros_like(t) if x else None for t, x in zip(inputs, learned, strict=True)]
        turns = plan.in_turns(key, value, query, mask, grad, *grads)
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(list(ctx.backends), set_priority=True))
            if ctx.state is not None:
                stack.enter_context(drawing_from(ctx.state, query.device))
            for k, v, q, m, out_grad, *targets in turns:
                _add_gradients(plan, ctx.options, (q, k, v, m), out_grad, targets)
        return *grads, None, None


def _add_gradients(
    plan: ByRows, options: Options, inputs: Sequence[Any], grad: Tensor, targets: Sequence[Any]
) -> None:
    """One turn of backward. For double backward, autograd records all of it."""
    query, key, value, mask = inputs
    recorded, learned = torch.is_grad_enabled(), [target is not None for target in targets]
    whole = query, move(key, plan.fetches[0]), move(value, plan.fetches[1]), mask
    # The gradients of keys and values have a term from every tile of every rank.
    sums, wide = list(targets), torch.promote_types(key.dtype, torch.float32)
    sums[1:3] = (torch.zeros_like(whole[i], dtype=wide) if learned[i] else None for i in (1, 2))
    for tile in plan.tiles:
        tensors = plan.operands(tile, options, whole)
        tensors = tensors if recorded else _as_leaves(tensors, learned)
        with recording(query.device):
            out = _attend_tile(tile, options, tensors)
        wanted = list(itertools.compress(tensors, learned))
        terms = torch.autograd.grad(out, wanted, plan.rows_of(grad, tile), create_graph=recorded)
        places = itertools.compress(plan.operands(tile, options, sums), learned)
        for place, term in zip(places, terms, strict=True):
            place.add_(term)
    for fetch, total, target in zip(plan.fetches, sums[1:3], targets[1:3], strict=True):
        if target is not None:
            target.add_(move(total, fetch.transposed))
