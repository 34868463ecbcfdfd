"""Ops that make each output from a few inputs, one dim at a time, at any ratio of sizes.

They have no period, so they cannot be run on a window as a stencil is. Instead each dim gets a
table of the inputs behind each output, and each rank fetches and picks those behind its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from typing_extensions import override

from modestack._torch.autograd import Function
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._spatial.geometry import order_of
from modestack.distributed._spatial.halo_exchange import Exchange, fetch


class Taps(NamedTuple):
    """Tables of shape (taps, outputs) for one dim."""

    sources: Tensor
    weight: Tensor | None = None  # None for one tap that is copied, or taps that compete

    def reads(self, outputs: range) -> range:
        index = self.sources[:, outputs.start : outputs.stop]
        return range(int(index.min()), int(index.max()) + 1) if outputs else range(0)


class _Step(NamedTuple):
    dim: int
    taps: Taps  # for this rank's outputs, counted from the start of the window
    window: range
    exchange: Exchange | None


class Resampling:
    """The plan for one call, whose last dims have these `taps`.

    The result has this `shape`, and the dtype and memory format of `like`.
    """

    def __init__(
        self, layout: Layout, shape: Sequence[int], taps: Sequence[Taps], like: Tensor
    ) -> None:
        result = layout.resized(shape, order_of(like))
        self.layout, self.result, self.dtype = layout, result, like.dtype
        self.steps: list[_Step] = []  # last dim first
        for dim, table in enumerate(taps, len(layout.shape) - len(taps)):
            index, weight = table
            mine = slice(result.spans[dim].start, result.spans[dim].stop)
            window, exchange = range(layout.shape[dim]), None
            if dim in layout.sharded_dims:
                axis = layout.axis(dim)
                needs = [table.reads(span) for span in result.axis(dim).spans]
                window = needs[axis.me]
                exchange = None if tuple(needs) == axis.spans else Exchange(dim, axis, needs)
            index = (index[:, mine] - window.start).to(like.device)
            if weight is not None:
                weight = weight[:, mine].to(like.device)
                weight = weight.reshape(*weight.shape, *[1] * (len(layout.shape) - dim - 1))
            self.steps.insert(0, _Step(dim, Taps(index, weight), window, exchange))

    def combine(self, x: DTensor) -> DTensor:
        """Each output is the weighted sum of its taps."""
        local = self._window(x)
        for step in self.steps:
            if step.taps.weight is None:
                local = _pick(local, step.dim, step.taps.sources).squeeze(step.dim)
            else:
                local = _Weigh.apply(local, step, False)
        return from_local(local.to(self.dtype), self.result)

    def greatest(self, x: DTensor) -> tuple[DTensor, DTensor]:
        """Each output is its greatest tap. Also gives that tap's position in the flattened whole.

        Going from the last dim to the first settles ties as torch does.
        """
        local, step = self._window(x), 1
        positions = torch.zeros((), dtype=torch.int64, device=local.device).expand(local.shape)
        for dim, (index, _), window, _ in self.steps:
            local, winner = _pick(local, dim, index).max(dim)
            outputs = torch.arange(index.shape[1], device=local.device)
            source = index[winner, outputs.view(-1, *[1] * (local.ndim - dim - 1))]
            positions = positions.gather(dim, source) + (source + window.start) * step
            step *= self.layout.shape[dim]
        return from_local(local.to(self.dtype), self.result), from_local(positions, self.result)

    def _window(self, x: DTensor) -> Tensor:
        local = to_local(x, self.layout)
        for _, _, window, exchange in self.steps:
            if exchange is not None:
                local = fetch(local, exchange, window)
        return local


class _Weigh(Function):
    """The weighted sums of one step, or with `back` their transpose.

    All the taps at once would be several times the size of the tensor, so they go in turns.
    """

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, step: _Step, back: bool) -> Tensor:
        ctx.step, ctx.back = step, back
        dim, (sources, weights), window, _ = step
        assert weights is not None
        shape = list(tensor.shape)
        shape[dim] = len(window) if back else sources.shape[1]
        out = tensor.new_zeros(shape, dtype=torch.promote_types(tensor.dtype, weights.dtype))
        at_once = max(len(window) // max(4 * sources.shape[1], 1), 1)
        for index, weight in zip(sources.split(at_once), weights.split(at_once), strict=True):
            if back:
                terms = tensor.unsqueeze(dim) * weight
            else:
                terms = _pick(tensor, dim, index).to(out.dtype).mul_(weight)
            # A tap with no weight is padding, and must not turn an infinity into NaN.
            terms.masked_fill_(weight == 0, 0)
            if back:
                out.index_add_(dim, index.flatten(), terms.flatten(dim, dim + 1))
            else:
                out.add_(terms.sum(dim) if len(index) > 1 else terms.squeeze(dim))
            del terms
        return out

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Weigh.apply(grad, ctx.step, not ctx.back), None, None


def _pick(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.unflatten(tensor.index_select(dim, index.flatten()), dim, index.shape)


def bins(size: int, count: int, dtype: torch.dtype) -> Taps:
    """The taps of adaptive pooling. A bin that is short repeats its last input, with no weight."""
    outputs = torch.arange(count, device="cpu")
    start, stop = outputs * size // count, -(-(outputs + 1) * size // count)
    index = start + torch.arange(int((stop - start).max()), device="cpu")[:, None]
    weight = (index < stop).to(working_dtype(dtype)) / (stop - start)
    return Taps(torch.minimum(index, stop - 1), weight)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What torch's kernels compute in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
