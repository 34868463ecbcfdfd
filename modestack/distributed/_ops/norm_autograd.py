"""Normalizing a shard with the statistics of the whole, in one all-reduce each way.

Every norm is a batch norm of some view, so its kernels do the work on the shard. They take a
half-precision input with float32 statistics, and make no float32 copy of it.
"""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from modestack._torch.autograd import Function
from modestack._torch.disable import without_torch_function
from modestack.distributed._base.grad_sync import Groups, replicated, summed
from modestack.distributed._base.groups import all_reduce
from modestack.distributed._base.layout import dense_stride
from modestack.distributed._ops.operands import shared_sum


class Norm(NamedTuple):
    """Which elements of a (samples, channels, ...) tensor share a mean and a variance.

    Statistics are kept for all channels, whichever this rank holds, as (samples or 1, channels).
    """

    groups: Groups  # They divide the channels, and the elements behind each statistic.
    held: range  # this rank's channels
    channels: int
    over_batch: bool
    group_size: int  # Runs of this many channels share their statistics.
    elements: int  # behind each statistic, on all ranks together
    eps: float
    # A `SyncBatchNorm` shares statistics with other meshes, but not the parameters' gradients.
    across: Groups = ()
    copies: int = 1  # This many ranks of `across` are on this mesh, and send the same numbers.

    @without_torch_function
    def moments(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance. Autograd does not record this."""
        x = self.as_batch(local.detach())
        mean, variance = x.new_zeros((2, x.shape[1]), dtype=wide_dtype(x))
        if x.numel() and not x.is_meta:
            # On cpu it is the dtype of the running statistics that decides that of the results.
            mean, variance = torch.batch_norm_update_stats(x, mean, variance, 0.0)
        share = x.numel() // max(x.shape[1], 1) / self.elements
        parts = torch.stack([torch.full_like(mean, share), mean, variance * share])
        parts = self.padded(parts.view(3, self.rows(local), len(self.held)))
        if self.group_size > 1:
            parts = _combined(parts.unflatten(2, (-1, self.group_size)), 3)
        parts = _combined_over(self.groups, parts)
        if self.across:
            parts[::2] /= self.copies
            parts = _combined_over(self.across, parts)
        _, mean, variance = self.for_each_channel(parts)
        return mean, variance

    @without_torch_function
    def normalize(
        self,
        local: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        moments: tuple[Tensor, Tensor],
        from_input: bool = True,
    ) -> Tensor:
        """`weight` and `bias` are whole, and get gradients that are summed over `groups`."""
        return cast(Tensor, _Normalize.apply(local, weight, bias, *moments, self, from_input))

    def rows(self, local: Tensor) -> int:
        return 1 if self.over_batch else len(local)

    def as_batch(self, local: Tensor) -> Tensor:
        """Unless samples share their statistics, each channel of each sample becomes a channel."""
        if self.over_batch:
            return _with_usual_strides(local)
        return local.reshape(1, local.shape[:2].numel(), local.shape[2:].numel())

    def own(self, statistics: Tensor) -> Tensor:
        return statistics[..., self.held.start : self.held.stop]

    def padded(self, own: Tensor) -> Tensor:
        if len(self.held) == self.channels:
            return own
        return F.pad(own, (self.held.start, self.channels - self.held.start - len(self.held)))

    def for_each_channel(self, by_group: Tensor) -> Tensor:
        if self.group_size == 1:
            return by_group
        return by_group.unsqueeze(-1).expand(*by_group.shape, self.group_size).flatten(-2)

    def mean_of(self, sums: Tensor) -> Tensor:
        """From a sum for each channel to the mean over each channel's group."""
        if self.group_size > 1:
            sums = sums.unflatten(-1, (-1, self.group_size)).sum(-1)
        return self.for_each_channel(sums / self.elements)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _with_usual_strides(batch: Tensor) -> Tensor:
    """A dim of size 1, such as a rank's single sample, may have any stride.

    The cpu's backward kernel then mistakes channels-last memory for contiguous, with no error.
    """
    if 1 in batch.shape:
        for order in (range(batch.ndim), (0, *range(2, batch.ndim), 1)):
            if batch.permute(*order).is_contiguous():
                return batch.as_strided(batch.shape, dense_stride(batch.shape, order))
    return batch


def _combined(parts: Tensor, dim: int) -> Tensor:
    """Joins sets of elements. Each has its share of all, its mean, and variance times share."""
    shares, means, spreads = parts
    share = shares.sum(dim - 1, keepdim=True)
    mean = (shares / share.where(share > 0, 1) * means).sum(dim - 1, keepdim=True)
    spread = spreads.addcmul(shares * (means - mean), means - mean).sum(dim - 1, keepdim=True)
    return torch.stack([share, mean, spread]).squeeze(dim)


def _combined_over(groups: Groups, parts: Tensor) -> Tensor:
    """Summing squares would cancel badly, so each rank's moments travel in a slot of their own."""
    for group in groups:
        slots = parts.new_zeros(3, group.size(), *parts.shape[1:])
        slots[:, group.rank()] = parts
        parts = _combined(all_reduce(slots, [group]), 1)
    return parts


def _affine(norm: Norm, local: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`(local - mean) * scale + shift`, in one pass and with one rounding."""
    if not local.numel():
        return torch.empty_like(local)
    mean, scale, shift = norm.own(torch.stack([mean, scale, shift])).contiguous().flatten(1)
    ones = torch.ones_like(mean)
    out, _, _ = torch.native_batch_norm(norm.as_batch(local), scale, shift, mean, ones, False, 0, 0)
    return out.view(local.shape)


def _spread_over(norm: Norm, statistics: Tensor, local: Tensor) -> Tensor:
    return norm.own(statistics)[(..., *[None] * (local.ndim - 2))]


class _Normalize(Function):
    @staticmethod
    @override
    def forward(
        ctx: Any,
        local: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        norm: Norm,
        from_input: bool,
    ) -> Tensor:
        ctx.norm, ctx.from_input = norm, from_input
        invstd = torch.rsqrt(variance + norm.eps)
        ctx.save_for_backward(local, weight, bias, mean, invstd)
        scale = invstd if weight is None else invstd * weight
        shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype).expand_as(mean)
        # Autograd forbids writing to a view that a `Function` returns, as `relu_` would.
        return _affine(norm, local, mean, scale, shift).detach()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        find = _recorded_gradients if torch.is_grad_enabled() else _gradients
        grads = find(ctx.norm, ctx.from_input, ctx.needs_input_grad[:3], grad, *ctx.saved_tensors)
        return *grads, None, None, None, None


def _gradients(
    norm: Norm,
    from_input: bool,
    wanted: tuple[bool, ...],
    grad: Tensor,
    local: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
) -> list[Tensor | None]:
    # For each channel, the sums of `grad` times the normalized input, and of `grad`. They are both
    # the parameters' gradients and all that the input's needs from the other ranks.
    sums = mean.new_zeros(2, len(mean), norm.channels)
    if local.numel() and (from_input or any(wanted[1:])):
        statistics = norm.own(torch.stack([mean, invstd])).contiguous().flatten(1)
        operands = norm.as_batch(grad), norm.as_batch(local), torch.ones_like(statistics[0])
        _, *found = torch.ops.aten.native_batch_norm_backward.default(
            *operands, None, None, *statistics, True, norm.eps, [False, True, True]
        )
        norm.own(sums).copy_(torch.stack(found).view(2, len(mean), -1))
    all_reduce(sums, norm.groups)
    grads = [None, *(s.sum(0) if keep else None for s, keep in zip(sums, wanted[1:], strict=True))]
    if wanted[0]:
        scale = _spread_over(norm, invstd if weight is None else invstd * weight, local)
        if from_input:
            sums = all_reduce(sums / norm.copies, norm.across) if norm.across else sums
            slope, shift = norm.mean_of(sums if weight is None else sums * weight) * -invstd
            grads[0] = _affine(norm, local, mean, slope * invstd, shift).addcmul_(grad, scale)
        else:
            grads[0] = torch.mul(grad, scale, out=torch.empty_like(local))
    return grads


def _recorded_gradients(
    norm: Norm,
    from_input: bool,
    wanted: tuple[bool, ...],
    grad: Tensor,
    local: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
) -> list[Tensor | None]:
    """For double backward, autograd differentiates the norm written out in simple operators."""

    def mean_of(terms: Tensor) -> Tensor:
        sums = terms.unsqueeze(-1).flatten(2).sum(2)
        sums = sums.sum(0, keepdim=True) if norm.over_batch else sums
        sums = summed(norm.groups, norm.padded(sums))
        sums = shared_sum(norm.across, sums / norm.copies) if norm.across else sums
        return norm.mean_of(*replicated(norm.groups, sums))

    # With views, a weight that was computed from the input adds nothing to the input's gradient.
    inputs: list[Any] = [t if t is None else t.view_as(t) for t in (local, weight, bias)]
    x, weight, bias = inputs[0], *replicated(norm.groups, *inputs[1:])
    out = x - _spread_over(norm, mean, local)
    if from_input:
        out = out - _spread_over(norm, mean_of(out), local)
        invstd = torch.rsqrt(mean_of(out.square()) + norm.eps)
    out = out * _spread_over(norm, invstd if weight is None else invstd * weight, local)
    if bias is not None:
        out = out + _spread_over(norm, bias, local)
    learned = [t for t, keep in zip(inputs, wanted, strict=True) if keep]
    found = iter(torch.autograd.grad(out.to(grad.dtype), learned, grad, create_graph=True))
    return [next(found) if keep else None for keep in wanted]
