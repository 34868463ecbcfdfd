"""A convolution that keeps only the shard and its halos for backward.

Run as an ordinary stencil, a convolution would save its window, and so double a rank's activations.
This one builds the window again in backward. A large shard whose own outputs are the ones that
its rank wants, which is the usual case, needs no window at all: it is convolved where it lies
while the halos travel, and then a thin strip at each edge is computed again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from typing_extensions import override

from modestack._torch.autograd import Function
from modestack.distributed._base.transfer import overlap
from modestack.distributed._spatial.halo_exchange import Exchange, fetch, give_back, section
from modestack.distributed._spatial.stencil import ReceptiveField, Stencil

# Below this many elements, copying a shard costs less than calling the kernel for its edges.
_IN_PLACE_FROM = 2**18


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


class _Edge(NamedTuple):
    """A run of outputs that read halos."""

    outputs: range
    window: range


class HaloConvolution:
    """The plan for the last sharded dim of a batched convolution."""

    def __init__(
        self, stencil: Stencil, exchange: Exchange, field: ReceptiveField, geometry: Geometry
    ) -> None:
        self.exchange, self.dim = exchange, exchange.dim
        self.outputs = stencil.result.spans[self.dim]
        self.padded = geometry
        self.edges: list[_Edge] | None = None
        if geometry.transposed:  # Its padding crops the result, and the stencil crops the rest.
            self.window, self.unpadded = stencil.cuts[-1].window, geometry
            self.uncropped = stencil.cuts
            return
        self.window, self.uncropped = field.reads(self.outputs), stencil.cuts[:-1]
        padding = [0 if dim == self.dim else p for dim, p in enumerate(geometry.padding, 2)]
        self.unpadded = geometry._replace(padding=padding)
        large = math.prod(stencil.layout.local_shape) >= _IN_PLACE_FROM
        if large and self._is_aligned(field):
            self.edges = self._edges(field)

    @staticmethod
    def plan(
        stencil: Stencil, fields: Sequence[ReceptiveField], geometry: Geometry
    ) -> HaloConvolution | None:
        """None if there is no window to save, or if some rank has no outputs."""
        exchange = stencil.cuts[-1].exchange if stencil.cuts else None
        if exchange is None or not all(stencil.result.axis(exchange.dim).spans):
            return None
        return HaloConvolution(stencil, exchange, fields[exchange.dim - 2], geometry)

    def convolve(self, local: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cast(Tensor, _Convolve.apply(local, weight, bias, self))

    def _is_aligned(self, field: ReceptiveField) -> bool:
        """Whether the padded convolution of the bare shard has exactly this rank's outputs."""
        held, stride, extent = self.exchange.held, field.period, field.least
        count = (len(held) + 2 * self.padded.padding[self.dim - 2] - extent) // stride + 1
        same_outputs = held.start == self.outputs.start * stride and count == len(self.outputs)
        return same_outputs and stride <= extent  # Else a halo might fall between windows.

    def _edges(self, field: ReceptiveField) -> list[_Edge]:
        """The outputs that the bare shard gets wrong, because they read padding for a halo."""
        runs: list[range] = []
        for i in self.outputs:
            reads = field.reads(range(i, i + 1))
            if any(overlap(reads, halo) for _, halo in self.exchange.receives):
                start = runs.pop().start if runs and runs[-1].stop == i else i
                runs.append(range(start, i + 1))
        return [_Edge(run, field.reads(run)) for run in runs]


class _Convolve(Function):
    @staticmethod
    @override
    def forward(
        ctx: Any, local: Tensor, weight: Tensor, bias: Tensor | None, plan: HaloConvolution
    ) -> Tensor:
        def convolve(window: range) -> Tensor:
            x = plan.exchange.assemble(window, local, halos)
            return torch.convolution(x, weight, bias, *plan.unpadded)

        wait = plan.exchange.start(local)
        # With edges, the shard is convolved while the halos travel, and only its edges wait.
        if plan.edges is None:
            halos = wait()
            out = convolve(plan.window)
        else:
            out = torch.convolution(local, weight, bias, *plan.padded)
            halos = wait()
            for outputs, window in plan.edges:
                section(out, plan.dim, outputs, plan.outputs.start).copy_(convolve(window))
        ctx.plan = plan
        ctx.save_for_backward(local, weight, *halos)
        return out

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local, weight, *halos = ctx.saved_tensors
        plan: HaloConvolution = ctx.plan
        exchange, dim = plan.exchange, plan.dim
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad

        def gradients(grad: Tensor, x: Tensor, geometry: Geometry, for_bias: bool) -> list[Any]:
            wanted = [for_input, for_weight, for_bias]
            grads = torch.ops.aten.convolution_backward.default(
                grad, x, weight, grad.shape[1:2], *geometry, wanted
            )
            return [grad if keep else None for grad, keep in zip(grads, wanted, strict=True)]

        if plan.edges is None or torch.is_grad_enabled():
            if torch.is_grad_enabled():  # Double backward needs history, which saved halos lack.
                x = fetch(local, exchange, plan.window)
            else:
                x = exchange.assemble(plan.window, local, halos)
            window_grad, *others = gradients(grad, x, plan.unpadded, for_bias)
            local_grad = give_back(window_grad, exchange, plan.window) if for_input else None
            return local_grad, *others, None

        # The output is the shard's term plus the halos'. Theirs comes first, so that its
        # gradient travels while the shard's is computed.
        # A strip has zeros in place of the shard, whose own term is computed below.
        nothing = local.new_zeros(()).expand_as(local)
        halo_grads, weight_terms = [], []
        for outputs, window in plan.edges:
            part = section(grad, dim, outputs, plan.outputs.start)
            strip = exchange.assemble(window, nothing, halos)
            strip_grad, term, _ = gradients(part, strip, plan.unpadded, for_bias=False)
            weight_terms.append(term)
            if for_input:
                inside = [halo for _, halo in exchange.receives if halo.start in window]
                halo_grads += [section(strip_grad, dim, halo, window.start) for halo in inside]
        add_returned = exchange.start_return(halo_grads, local) if for_input else None
        local_grad, weight_grad, bias_grad = gradients(grad, local, plan.padded, for_bias)
        if add_returned is not None:
            add_returned(local_grad)
        return local_grad, sum(weight_terms, weight_grad) if for_weight else None, bias_grad, None
