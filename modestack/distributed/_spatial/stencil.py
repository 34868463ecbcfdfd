"""Running an op that does the same thing at every position on a window of its input.

Take whole periods off either end of such an op's input, and its output loses whole periods at the
same ends and is otherwise unchanged, except near the cuts. So each rank fetches a window that
reaches far enough, runs the user's own call on it, and crops the result. What happens at the true
borders (padding, `ceil_mode`, divisors, ties) stays torch's business.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._base.dry_run import dry_run
from modestack.distributed._base.layout import Layout, from_local
from modestack.distributed._base.transfer import overlap
from modestack.distributed._spatial.geometry import order_of
from modestack.distributed._spatial.halo_exchange import Exchange, fetch, section


class ReceptiveField(NamedTuple):
    """What an op does along one dim."""

    reads: Callable[[range], range]  # the inputs behind some outputs; may pass the ends
    period: int = 1  # moving this many inputs along ...
    out_period: int = 1  # ... moves this many outputs along
    least: int = 1  # the op accepts any window that is this long


def sliding(kernel: int, stride: int, padding: int, dilation: int = 1) -> ReceptiveField:
    """The receptive field of a convolution or a pooling."""
    extent = dilation * (kernel - 1) + 1

    def reads(outputs: range) -> range:
        return range(outputs.start * stride - padding, outputs[-1] * stride - padding + extent)

    return ReceptiveField(reads, period=stride, least=extent)


class Cut(NamedTuple):
    """This rank's share of the work along one sharded dim."""

    dim: int
    window: range  # of the input
    origin: int  # the index in the whole output of the window's first output
    exchange: Exchange | None  # None if every rank's window is just its shard


def cut(dim: int, field: ReceptiveField, layout: Layout, result: Layout) -> Cut:
    """Works out every rank's window, since the exchange must know what each one needs."""
    size, out_size = layout.shape[dim], result.shape[dim]
    axis, wants = layout.axis(dim), result.axis(dim).spans
    needs = [overlap(field.reads(want), range(size)) if want else range(0) for want in wants]
    # A rank with no outputs still runs the op, on the shortest window of zeros that will do. Its
    # graph is then like the others', so backward and checkpoints send and receive in step.
    spare = min(max(size - field.least, 0) // field.period, (out_size - 1) // field.out_period)
    # `front` and `back` count the periods that come off each end. They may take neither an input
    # that is needed nor an output that is wanted, and together no more than `spare`.
    windows = []
    for need, want in zip(needs, wants, strict=True):
        front = back = spare
        if want:
            front = min(front, want.start // field.out_period)
            back = min(back, (out_size - want.stop) // field.out_period)
        if need:
            front = min(front, need.start // field.period)
            back = min(back, (size - need.stop) // field.period)
        back = min(back, spare - front)
        windows.append(range(front * field.period, size - back * field.period))
    window = windows[axis.me]
    exchange = None if tuple(windows) == axis.spans else Exchange(dim, axis, needs)
    return Cut(dim, window, window.start // field.period * field.out_period, exchange)


class Stencil:
    """The plan for one call, whose last dims have these `fields`.

    The result has this `shape`, and the dtype and memory format of `like`.
    """

    def __init__(
        self, layout: Layout, shape: Sequence[int], fields: Sequence[ReceptiveField], like: Tensor
    ) -> None:
        self.leading = len(shape) - len(fields)
        self.dtype = like.dtype
        self.layout, self.result = layout, layout.resized(shape, order_of(like))
        self.cuts = [
            cut(dim, field, layout, self.result)
            for dim, field in enumerate(fields, self.leading)
            if dim in layout.sharded_dims
        ]

    @staticmethod
    def after_dry_run(
        call: ms.Call, layout: Layout, shape: Sequence[int], fields: Sequence[ReceptiveField]
    ) -> Stencil | None:
        """Tries the call on one small image first. None if an image or its result is empty.

        Some errors come only from a kernel that has work to do, as does its memory format.
        """
        *batch, channels = layout.shape[: -len(fields)]
        sizes = zip(layout.shape[-len(fields) :], fields, strict=True)
        small = [min(size, field.least + field.period + 1) for size, field in sizes]
        like = dry_run(call, [*[1] * len(batch), channels, *small], layout.order)
        empty = 0 in (*layout.shape[len(batch) :], *shape[len(batch) :])
        return None if empty else Stencil(layout, shape, fields, like)

    def window(self, local: Tensor, cuts: Sequence[Cut]) -> Tensor:
        """One dim after another, so that corners arrive by way of a neighbour."""
        for _, window, _, exchange in cuts:
            if exchange is not None:
                local = fetch(local, exchange, window)
        # torch's ops take an empty batch, but not an empty shard of the channels.
        if local.shape[self.leading - 1] == 0:
            return local.reshape(0, 1, *local.shape[self.leading :])
        return local

    def crop(self, out: Tensor, cuts: Sequence[Cut]) -> DTensor:
        """The whole result, from what the op gave for the window."""
        leading = self.result.local_shape[: self.leading]
        if leading[-1] == 0:
            out = out.reshape(*leading, *out.shape[2:])
        for dim, _, origin, _ in cuts:
            if out.shape[dim] != len(want := self.result.spans[dim]):
                out = section(out, dim, want, origin)
        return from_local(out, self.result)

    def run(self, op: Callable[[Tensor], Tensor], local: Tensor) -> DTensor:
        return self.crop(op(self.window(local, self.cuts)), self.cuts)
