"""Fetching a range of a sharded dim from whichever ranks hold it, and sending gradients back.

Every rank can work out what every other one needs, so no sizes are negotiated: each side posts
its half of each message. A range may cover any number of shards, which is all that uneven shards,
empty shards and wide halos come to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from torch import Tensor
from typing_extensions import override

from modestack._torch import autograd
from modestack.distributed._base.layout import Axis, dense_stride, memory_order
from modestack.distributed._spatial.messages import send_and_receive


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def section(tensor: Tensor, dim: int, span: range, origin: int = 0) -> Tensor:
    """The indices `span` of a tensor whose first element along `dim` has the index `origin`."""
    return tensor.narrow(dim, span.start - origin if span else 0, len(span))


class Exchange:
    """The messages by which each rank along `axis` gets the indices that `needs` lists for it.

    Indices beyond the ends are left out, or with `wraps` are taken from the other end.
    """

    def __init__(self, dim: int, axis: Axis, needs: Sequence[range], wraps: bool = False) -> None:
        self.dim, self.axis = dim, axis
        self.held = axis.spans[axis.me]
        size = axis.spans[-1].stop
        self.need = needs[axis.me] if wraps else overlap(needs[axis.me], range(size))

        def common(need: range, held: range) -> Iterator[tuple[range, range]]:
            """Each piece as the rank that needs it numbers it, and as its owner does."""
            for turn in (-size, 0, size) if wraps else (0,):
                if piece := overlap(need, shifted(held, turn)):
                    yield piece, shifted(piece, -turn)

        # Both sides of a message find its pieces in the same order, which is all that pairs them.
        self.own = list(common(self.need, self.held))
        self.sends: list[tuple[int, range]] = []
        self.receives: list[tuple[int, range]] = []
        for i, rank in enumerate(axis.ranks):
            if i != axis.me:
                self.sends += [(rank, piece) for _, piece in common(needs[i], self.held)]
                self.receives += [(rank, piece) for piece, _ in common(self.need, axis.spans[i])]

    def start(self, local: Tensor) -> Callable[[], list[Tensor]]:
        """Sends this shard's edges. The result waits, and gives a halo for each of `receives`."""
        edges = [section(local, self.dim, piece, self.held.start) for _, piece in self.sends]
        return self._post(self.sends, edges, self.receives, local)

    def start_return(self, grads: Sequence[Tensor], like: Tensor) -> Callable[[Tensor], None]:
        """Sends the halos' gradients home. The result waits, and adds to this shard's gradient."""
        wait = self._post(self.receives, grads, self.sends, like)

        def add_to(grad: Tensor) -> None:
            for (_, piece), term in zip(self.sends, wait(), strict=True):
                section(grad, self.dim, piece, self.held.start).add_(term)

        return add_to

    def assemble(
        self, window: range, local: Tensor, halos: Sequence[Tensor], fill: complex = 0
    ) -> Tensor:
        """The indices `window` of the whole, with `fill` wherever this rank has no need of them."""
        out, need = self.blank(local, len(window)), overlap(self.need, window) or window[:0]
        for gap in (range(window.start, need.start), range(need.stop, window.stop)):
            if gap:
                section(out, self.dim, gap, window.start).fill_(fill)
        for piece, source in self.own:
            self._put(out, window, local, piece, self.held.start + piece.start - source.start)
        for (_, piece), halo in zip(self.receives, halos, strict=True):
            self._put(out, window, halo, piece, piece.start)
        return out

    def blank(self, like: Tensor, length: int) -> Tensor:
        """An unfilled tensor with the memory order of `like`, and another length along the dim."""
        shape = self._shape(like, length)
        return like.new_empty_strided(shape, dense_stride(shape, memory_order(like.stride())))

    def _put(self, out: Tensor, window: range, values: Tensor, piece: range, origin: int) -> None:
        if shared := overlap(window, piece):
            target = section(out, self.dim, shared, window.start)
            target.copy_(section(values, self.dim, shared, origin))

    def _shape(self, like: Tensor, length: int) -> list[int]:
        return [length if dim == self.dim else size for dim, size in enumerate(like.shape)]

    def _post(
        self,
        outgoing: Sequence[tuple[int, range]],
        values: Sequence[Tensor],
        incoming: Sequence[tuple[int, range]],
        like: Tensor,
    ) -> Callable[[], list[Tensor]]:
        buffers = [like.new_empty(self._shape(like, len(piece))) for _, piece in incoming]
        # Copies are contiguous, and safe from a write to the shard while they travel.
        sends = [
            (rank, value.new_empty(value.shape).copy_(value))
            for (rank, _), value in zip(outgoing, values, strict=True)
        ]
        receives = [(rank, buffer) for (rank, _), buffer in zip(incoming, buffers, strict=True)]
        finish = send_and_receive(self.axis, like.device, sends, receives)

        def wait() -> list[Tensor]:
            finish()
            return buffers

        return wait


def fetch(local: Tensor, exchange: Exchange, window: range, fill: complex = 0) -> Tensor:
    """Exchanges halos and assembles the window, differentiably."""
    return cast(Tensor, _Fetch.apply(local, exchange, window, fill))


def give_back(grad: Tensor, exchange: Exchange, window: range) -> Tensor:
    """The transpose of `fetch`: for this rank's shard, the sum of every window's values."""
    return cast(Tensor, _GiveBack.apply(grad, exchange, window))


class _Fetch(autograd.Function):
    @staticmethod
    @override
    def forward(
        ctx: Any, local: Tensor, exchange: Exchange, window: range, fill: complex
    ) -> Tensor:
        ctx.geometry = exchange, window
        return exchange.assemble(window, local, exchange.start(local)(), fill)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return give_back(grad, *ctx.geometry), None, None, None


class _GiveBack(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, grad: Tensor, exchange: Exchange, window: range) -> Tensor:
        ctx.geometry = exchange, window
        dim, held = exchange.dim, exchange.held
        halos = [section(grad, dim, piece, window.start) for _, piece in exchange.receives]
        add_returned = exchange.start_return(halos, grad)
        out = exchange.blank(grad, len(held)).zero_()
        for piece, source in exchange.own:
            section(out, dim, source, held.start).add_(section(grad, dim, piece, window.start))
        add_returned(out)
        return out

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return fetch(grad, *ctx.geometry), None, None
