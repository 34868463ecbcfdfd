"""Fetching a window of a sharded dim, and sending its gradient back: a transfer along one dim."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from modestack.distributed._base.layout import Axis, dense_stride, memory_order
from modestack.distributed._base.transfer import Block, Transfer, move, overlap, shifted


def section(tensor: Tensor, dim: int, span: range, origin: int = 0) -> Tensor:
    """The indices `span` of a tensor whose first element along `dim` has the index `origin`."""
    return tensor.narrow(dim, span.start - origin if span else 0, len(span))


def mirrored(window: range, size: int, reflects: bool) -> range:
    """The indices behind a window that passes ends at which a dim is reflected or replicated."""
    nearest = [min(max(i, 0), size - 1) for i in window]
    sources = [2 * n - i for n, i in zip(nearest, window, strict=True)] if reflects else nearest
    return range(min(sources), max(sources) + 1) if window else range(0)


class Exchange:
    """The messages by which each rank along `axis` gets the indices that `needs` lists for it.

    Indices beyond the ends are left out, or with `wraps` are taken from the other end.
    """

    def __init__(self, dim: int, axis: Axis, needs: Sequence[range], wraps: bool = False) -> None:
        self.dim, self.axis = dim, axis
        self.held = axis.spans[axis.me]
        size = axis.spans[-1].stop
        self.need = needs[axis.me] if wraps else overlap(needs[axis.me], range(size))
        self._needs, self._turns = needs, (-size, 0, size) if wraps else (0,)
        self._transfers: dict[range, Transfer] = {}
        self._transfer = self.to(needs[axis.me])
        # Each halo's sender, and its indices in the whole.
        self.receives = [(rank, piece.box[0]) for rank, piece in self._transfer.receives]

    def to(self, window: range) -> Transfer:
        """The transfer whose result on this rank is `window`, which includes what it needs."""
        if window not in self._transfers:
            held = [[Block((span,), (range(len(span)),))] for span in self.axis.spans]
            wanted = [
                [Block((shifted(need, -t),), (shifted(need, -window.start),)) for t in self._turns]
                for need in self._needs
            ]
            sizes = (len(self.held),), (len(window),)
            self._transfers[window] = Transfer(self.axis, held, wanted, sizes, self.dim)
        return self._transfers[window]

    def start(self, local: Tensor) -> Callable[[], list[Tensor]]:
        """Sends this shard's edges. The result waits, and gives a halo for each of `receives`."""
        return self._transfer.start([piece.of(local) for _, piece in self._transfer.sends], local)

    def start_return(self, grads: Sequence[Tensor], like: Tensor) -> Callable[[Tensor], None]:
        """Sends the halos' gradients home. The result waits, and adds to this shard's gradient."""
        wait = self._transfer.transposed.start(grads, like)

        def add_to(grad: Tensor) -> None:
            for (_, piece), term in zip(self._transfer.sends, wait(), strict=True):
                piece.of(grad).add_(term)

        return add_to

    def assemble(self, window: range, local: Tensor, halos: Sequence[Tensor]) -> Tensor:
        """Any window, from halos that have come and do not wrap. It has zeros for all the rest."""
        out, need = self.blank(local, len(window)), overlap(self.need, window) or window[:0]
        for gap in (range(window.start, need.start), range(need.stop, window.stop)):
            if gap:
                section(out, self.dim, gap, window.start).zero_()
        spans = [self.held, *(span for _, span in self.receives)]
        for span, values in zip(spans, [local, *halos], strict=True):
            if shared := overlap(need, span):
                target = section(out, self.dim, shared, window.start)
                target.copy_(section(values, self.dim, shared, span.start))
        return out

    def blank(self, like: Tensor, length: int) -> Tensor:
        """An unfilled tensor with the memory order of `like`, and another length along the dim."""
        shape = [length if dim == self.dim else size for dim, size in enumerate(like.shape)]
        return like.new_empty_strided(shape, dense_stride(shape, memory_order(like.stride())))


def fetch(local: Tensor, exchange: Exchange, window: range, fill: complex = 0) -> Tensor:
    """Exchanges halos and assembles the window, differentiably."""
    return move(local, exchange.to(window), fill)


def give_back(grad: Tensor, exchange: Exchange, window: range) -> Tensor:
    """The transpose of `fetch`: for this rank's shard, the sum of every window's values."""
    return move(grad, exchange.to(window).transposed)
