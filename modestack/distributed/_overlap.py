"""Convolving a shard where it lies, while its halo is on the way.

Copying a shard into a wider buffer costs time, and as much memory again until backward. When the
shard's own outputs are the ones that its rank wants, which is the usual case, only a thin strip at
each edge comes out wrong, and only that is computed again once the halo has arrived.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from modestack.distributed._exchange import Exchange, fetch, give_back, overlap, section
from modestack.distributed._stencil import Reach, Stencil


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow the bias."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


class Overlapped:
    """The plan for the last sharded dim of a batched convolution."""

    def __init__(self, stencil: Stencil, exchange: Exchange, reach: Reach, geometry: Geometry):
        self.exchange, self.dim = exchange, exchange.dim
        self.reads, self.outputs = reach.reads, stencil.result.spans[self.dim]
        self.padded = geometry
        padding = [0 if dim == self.dim else p for dim, p in enumerate(geometry.padding, 2)]
        self.unpadded = geometry._replace(padding=padding)
        self.edges: list[range] = []  # the runs of outputs that read a halo
        for i in self.outputs:
            if any(overlap(reach.reads(range(i, i + 1)), p) for _, p in exchange.receives):
                start = self.edges.pop().start if self.edges and self.edges[-1].stop == i else i
                self.edges.append(range(start, i + 1))

    @staticmethod
    def plan(stencil: Stencil, reaches: Sequence[Reach], geometry: Geometry) -> Overlapped | None:
        """None unless there is an exchange, and every rank's shard gives just its own outputs."""
        if not stencil.cuts or (exchange := stencil.cuts[-1].exchange) is None:
            return None
        dim = exchange.dim
        reach, padding = reaches[dim - 2], geometry.padding[dim - 2]
        spans = zip(stencil.layout.axis(dim).spans, stencil.result.axis(dim).spans, strict=True)
        for held, outputs in spans:
            count = (len(held) + 2 * padding - reach.least) // reach.period + 1
            if not (
                held and held.start == outputs.start * reach.period and count == len(outputs) > 0
            ):
                return None
        return Overlapped(stencil, exchange, reach, geometry)

    def convolve(self, local: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return cast(Tensor, _Convolve.apply(local, weight, bias, self))

    def strip(self, edge: range, like: Tensor, halos: Sequence[Tensor]) -> Tensor:
        """The inputs behind the outputs `edge`, with zeros in place of this rank's own."""
        window = self.reads(edge)
        strip = self.exchange.blank(like, len(window)).zero_()
        self.exchange.put_halos(strip, window, halos)
        return strip


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: Tensor, weight: Tensor, bias: Tensor | None, plan: Overlapped
    ) -> Tensor:
        wait = plan.exchange.start(local)
        out = torch.convolution(local, weight, bias, *plan.padded)
        halos = wait()
        for edge in plan.edges:
            strip = plan.strip(edge, local, halos)
            plan.exchange.put_own(strip, plan.reads(edge), local)
            mended = torch.convolution(strip, weight, bias, *plan.unpadded)
            section(out, plan.dim, edge, plan.outputs.start).copy_(mended)
        ctx.plan = plan
        ctx.save_for_backward(local, weight, *halos)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local, weight, *halos = ctx.saved_tensors
        plan: Overlapped = ctx.plan
        exchange, dim = plan.exchange, plan.dim
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad

        def gradients(grad: Tensor, x: Tensor, geometry: Geometry, for_bias: bool) -> list[Any]:
            wanted = [for_input, for_weight, for_bias]
            grads = torch.ops.aten.convolution_backward.default(
                grad, x, weight, weight.shape[:1], *geometry, wanted
            )
            return [grad if keep else None for grad, keep in zip(grads, wanted, strict=True)]

        if torch.is_grad_enabled():
            # This will be differentiated in its turn, and the saved halos have no history.
            window = plan.reads(plan.outputs)
            grads = gradients(grad, fetch(local, exchange, window), plan.unpadded, for_bias)
            return give_back(grads[0], exchange, window) if for_input else None, *grads[1:], None

        # The output is the shard's term plus the halos'. Theirs comes first, so that its
        # gradient travels while the shard's is computed.
        halo_grads = [torch.zeros_like(halo) for halo in halos if for_input]
        weight_terms = []
        for edge in plan.edges:
            part = section(grad, dim, edge, plan.outputs.start)
            strip_grad, term, _ = gradients(
                part, plan.strip(edge, local, halos), plan.unpadded, False
            )
            weight_terms.append(term)
            window = plan.reads(edge)
            for halo_grad, (_, piece) in zip(halo_grads, exchange.receives, strict=for_input):
                if shared := overlap(window, piece):
                    target = section(halo_grad, dim, shared, piece.start)
                    target.add_(section(strip_grad, dim, shared, window.start))
        add_returned = exchange.start_return(halo_grads, local) if for_input else None
        local_grad, weight_grad, bias_grad = gradients(grad, local, plan.padded, for_bias)
        if add_returned is not None:
            add_returned(local_grad)
        return local_grad, sum(weight_terms, weight_grad) if for_weight else None, bias_grad, None
