"""Moving pieces of local tensors from the ranks that hold them to the ranks that want them.

Every rank can work out what every other one holds and wants, so no sizes are negotiated: each
side posts its half of each message. What one rank wants may lie on any number of others, which is
all that uneven shards, empty shards and wide halos come to.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from typing_extensions import override

from modestack._torch import autograd
from modestack._torch.disable import without_torch_function
from modestack.distributed._base.messages import Peers, send_and_receive

# For each of some dims, a range of indices.
Box = tuple[range, ...]


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by, span.step)


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop, span.step) for span in box)


class Block(NamedTuple):
    """Elements that a rank holds or wants."""

    box: Box  # which they are, in a numbering that all ranks share, with no steps
    at: Box  # where they lie in its local tensor; a dim of this may stand for several of `box`


class Piece(NamedTuple):
    """The elements of a block that make up one message, or one copy within a rank."""

    box: Box
    slices: tuple[slice, ...]
    # If the block has to be unflattened first: its shape, and then the piece's index in that.
    unflattened: tuple[tuple[int, ...], tuple[slice, ...]] | None

    @staticmethod
    def within(block: Block, box: Box, dim: int) -> Piece:
        inner = slices_of(tuple(shifted(a, -b.start) for a, b in zip(box, block.box, strict=True)))
        before = (slice(None),) * dim
        if sizes_of(block.at) == sizes_of(block.box):
            at = tuple(span[part] for span, part in zip(block.at, inner, strict=True))
            return Piece(box, before + slices_of(at), None)
        return Piece(box, before + slices_of(block.at), (sizes_of(block.box), inner))

    def of(self, local: Tensor) -> Tensor:
        block = local[self.slices]
        if self.unflattened is None:
            return block
        shape, inner = self.unflattened
        return block.view(shape)[inner]


class Transfer:
    """The copies and messages by which each of `peers` gets the blocks that it wants.

    `held` and `wanted` list the blocks of each peer. No element may be held twice, but many may
    want it. The boxes describe the dims from `dim` on, and any other dim is taken whole. `sizes`
    are those of this rank's local tensor and of its result, in the dims described.
    """

    def __init__(
        self,
        peers: Peers,
        held: Sequence[Sequence[Block]],
        wanted: Sequence[Sequence[Block]],
        sizes: tuple[tuple[int, ...], tuple[int, ...]],
        dim: int = 0,
    ) -> None:
        self.peers, self.dim = peers, dim
        self.source_sizes, self.result_sizes = sizes

        def common(source: int, target: int) -> Iterator[tuple[Piece, Piece]]:
            for want, have in itertools.product(wanted[target], held[source]):
                if all(box := tuple(map(overlap, want.box, have.box))):
                    yield Piece.within(have, box, dim), Piece.within(want, box, dim)

        # Both sides of a message find its pieces in the same order, which is all that pairs them.
        self.own = list(common(peers.me, peers.me))
        self.sends: list[tuple[int, Piece]] = []
        self.receives: list[tuple[int, Piece]] = []
        for i, rank in enumerate(peers.ranks):
            if i != peers.me:
                self.sends += [(rank, piece) for piece, _ in common(peers.me, i)]
                self.receives += [(rank, piece) for _, piece in common(i, peers.me)]
        # Whether an element of the local tensor is wanted twice, and whether two pieces arrive at
        # one element of the result, as they then do on the way back.
        boxes = [piece.box for piece, _ in self.own] + [piece.box for _, piece in self.sends]
        self._repeats = any(all(map(overlap, a, b)) for a, b in itertools.combinations(boxes, 2))
        self._adds = False

    @staticmethod
    def along(
        dim: int, peers: Peers, held: Sequence[range], needs: Sequence[Sequence[range]]
    ) -> Transfer:
        """Each peer holds one range of `dim`, and gets the ranges that it needs, end to end."""

        def joined(spans: Sequence[range]) -> list[Block]:
            starts = itertools.accumulate(map(len, spans), initial=0)
            pairs = zip(spans, starts, strict=False)
            return [Block((span,), (range(start, start + len(span)),)) for span, start in pairs]

        sizes = (len(held[peers.me]),), (sum(map(len, needs[peers.me])),)
        return Transfer(peers, [joined([s]) for s in held], list(map(joined, needs)), sizes, dim)

    @cached_property
    def transposed(self) -> Transfer:
        """The way back, as gradients take it: an element that was wanted twice gets a sum."""
        back = copy.copy(self)
        back.own = [(target, source) for source, target in self.own]
        back.sends, back.receives = self.receives, self.sends
        back.source_sizes, back.result_sizes = self.result_sizes, self.source_sizes
        back._adds, back._repeats = self._repeats, self._adds
        return back

    def apply(self, local: Tensor, fill: complex = 0) -> Tensor:
        """The result, with `fill` wherever nothing arrives. Autograd must not be recording."""
        shape = self._shape(local, self.result_sizes)
        # The result's dims lie in memory in the order of the source's, unless that is expanded.
        dims, stride = range(local.ndim), local.stride()
        order = list(dims) if 0 in stride else sorted(dims, key=lambda dim: -stride[dim])
        out = torch.empty_permuted(shape, order, dtype=local.dtype, device=local.device)
        arriving = sum(math.prod(sizes_of(piece.box)) for _, piece in (*self.own, *self.receives))
        if self._adds or arriving < math.prod(self.result_sizes):
            out.fill_(fill)
        return self.into(out, local, self._adds)

    def into(self, out: Tensor, local: Tensor, add: bool = False) -> Tensor:
        """Writes or adds what this rank wants to `out`, which must not overlap `local`."""
        targets = [piece.of(out) for _, piece in self.receives]
        # What is contiguous on either side needs no buffer there.
        buffers = [t if _is_plain(t) and not add else t.new_empty(t.shape) for t in targets]
        pieces = (piece.of(local) for _, piece in self.sends)
        wait = self._post([p if _is_plain(p) else packed(p) for p in pieces], buffers, local)
        put = Tensor.add_ if add else Tensor.copy_
        for source, piece in self.own:
            put(piece.of(out), source.of(local))
        wait()
        for target, buffer in zip(targets, buffers, strict=True):
            if buffer is not target:
                put(target, buffer)
        return out

    def start(self, values: Sequence[Tensor], like: Tensor) -> Callable[[], list[Tensor]]:
        """For work that overlaps the messages: sends a copy of one value for each of `sends`.

        The result waits, and gives a tensor for each of `receives`.
        """
        shapes = [self._shape(like, sizes_of(piece.box)) for _, piece in self.receives]
        buffers = [like.new_empty(shape) for shape in shapes]
        finish = self._post(list(map(packed, values)), buffers, like)

        def wait() -> list[Tensor]:
            finish()
            return buffers

        return wait

    def _shape(self, like: Tensor, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (*like.shape[: self.dim], *sizes, *like.shape[self.dim + len(self.source_sizes) :])

    def _post(
        self, values: Sequence[Tensor], buffers: Sequence[Tensor], like: Tensor
    ) -> Callable[[], None]:
        sends = [(rank, value) for (rank, _), value in zip(self.sends, values, strict=True)]
        receives = [(rank, to) for (rank, _), to in zip(self.receives, buffers, strict=True)]
        return send_and_receive(self.peers, like.device, sends, receives)


def _is_plain(tensor: Tensor) -> bool:
    """A message is raw memory, which would miss a lazy conjugation."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def packed(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


@without_torch_function
def move(local: Tensor, transfer: Transfer, fill: complex = 0) -> Tensor:
    """`transfer.apply`, with gradients of any order. Every peer must go on to use its result."""
    return cast(Tensor, _Move.apply(local, transfer, fill))


class _Move(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, local: Tensor, transfer: Transfer, fill: complex) -> Tensor:
        ctx.transfer = transfer
        return transfer.apply(local, fill)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return move(grad, ctx.transfer.transposed), None, None
