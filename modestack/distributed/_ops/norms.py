"""Batch, instance, group and layer norm, with statistics over all ranks' parts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import modestack as ms
from modestack.distributed._base.grad_sync import Groups, replicated, summed
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import (
    after_reducing,
    as_autocast_would,
    is_autocast,
    refuse,
    shared_sum,
    simple_layout,
)

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


class Norms(MeshMode):
    @handles_shards(F.batch_norm)
    def batch_norm(self, call: ms.Call) -> Any:
        return self._by_channel(call, call["training"], over_batch=True)

    @handles_shards(F.instance_norm)
    def instance_norm(self, call: ms.Call) -> Any:
        return self._by_channel(call, call["use_input_stats"], over_batch=False)

    @handles_shards(F.group_norm)
    def group_norm(self, call: ms.Call) -> Any:
        x, groups, weight, bias = (call[k] for k in ("input", "num_groups", "weight", "bias"))
        layout = simple_layout(x)
        if layout is None:
            return NotImplemented
        if (
            x.ndim < 2
            or groups < 1
            or x.shape[1] % groups
            or not _fit(x, x.shape[1:2], weight, bias)
        ):
            return refuse(call)
        size = x.shape[1] // groups
        count = size * math.prod(x.shape[2:])
        if count * x.shape[0] < 2:
            return refuse(call)
        channels = layout.spans[1]
        local = as_autocast_would(lambda t: torch.group_norm(t, 1), to_local(x, layout))
        # Each channel first, since a group of channels may be divided among ranks.
        mean, variance, mine = _local_moments(local, range(2, x.ndim))
        padding = (0, 0) * (x.ndim - 2) + (
            channels.start,
            x.shape[1] - channels.start - len(channels),
        )

        def over_group(terms: Tensor) -> Tensor:
            terms = F.pad(terms * (mine / count), padding).unflatten(1, (groups, size))
            total = shared_sum(layout.groups(*range(1, x.ndim)), terms.sum(2))
            return total.repeat_interleave(size, 1)[:, channels.start : channels.stop]

        # The group's variance is its members' own, plus that of their means about the centre.
        center = over_group(mean)
        variance = over_group(variance + (mean - center).square())
        affine = _per_channel(layout, weight, bias)
        return from_local(_normalize(local, center, variance, call["eps"], *affine), layout)

    @handles_shards(F.layer_norm)
    def layer_norm(self, call: ms.Call) -> Any:
        x, shape, weight, bias = (call[k] for k in ("input", "normalized_shape", "weight", "bias"))
        layout = simple_layout(x)
        if layout is None or not isinstance(shape, list | tuple):
            return NotImplemented
        dims = range(x.ndim - len(shape), x.ndim)
        if not shape or x.shape[dims.start :] != tuple(shape) or not _fit(x, shape, weight, bias):
            return refuse(call)
        local = to_local(x, layout)
        weight, bias = replicated(layout.all_groups, weight, bias)
        contiguous = Layout.get(layout.mesh, layout.placements, layout.shape)
        if not layout.mesh_dims(*dims):
            # DTensor can do this too, but with one message for each parameter's gradient.
            return from_local(F.layer_norm(local, shape, weight, bias, call["eps"]), contiguous)
        local = as_autocast_would(lambda t: torch.layer_norm(t, [2]), local)
        mine = tuple(slice(layout.spans[d].start, layout.spans[d].stop) for d in dims)
        weight, bias = (t if t is None else t[mine] for t in (weight, bias))
        moments = _moments(local, dims, layout.groups(*dims), math.prod(shape))
        return from_local(_normalize(local, *moments, call["eps"], weight, bias), contiguous)

    def _by_channel(self, call: ms.Call, from_input: bool, over_batch: bool) -> Any:
        x, eps = call["input"], call["eps"]
        weight, bias, *running = tensors = [call[name] for name in _PER_CHANNEL]
        layout = simple_layout(x)
        if layout is None:
            return NotImplemented
        dims = [0] * over_batch + list(range(2, x.ndim))
        count = math.prod(x.shape[dim] for dim in dims)
        tracked = sum(t is not None for t in running)
        usual = (count > 1 and tracked != 1 and eps > 0) if from_input else tracked == 2
        if x.ndim < 2 or not usual or not x.numel() or not _fit(x, x.shape[1:2], *tensors):
            return refuse(call)
        local = to_local(x, layout)
        affine = _per_channel(layout, weight, bias)
        # In eval mode the statistics are copied, since a later training step updates them in place
        # and backward must see them as they were.
        if not from_input:
            mean, variance = (
                t.detach().to(_wide(t), copy=True) for t in _per_channel(layout, *running)
            )
            return from_local(_normalize(local, mean, variance, eps, *affine), layout)
        mean, variance = _moments(local, dims, layout.groups(*dims), count)
        if tracked:
            with torch.no_grad():
                # The running variance is the unbiased one, as in torch.
                found = torch.stack([mean, variance * (count / (count - 1))])
                found = _over_batch(found, after_reducing(layout, dims, keepdim=True))
                for buffer, new in zip(running, found, strict=True):
                    self.dispatch(Tensor.lerp_, buffer, new.to(buffer.dtype), call["momentum"])
        return from_local(_normalize(local, mean, variance, eps, *affine), layout)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _fit(x: Tensor, shape: Sequence[int], *tensors: Tensor | None) -> bool:
    """Whether the parameters have this shape, and a dtype that torch's kernels take with `x`."""
    dtypes = {x.dtype, _wide(x)}
    if is_autocast(x):
        dtypes |= {torch.float16, torch.bfloat16}
    return x.is_floating_point() and all(
        t.shape == tuple(shape) and t.dtype in dtypes for t in tensors if t is not None
    )


def _per_channel(layout: Layout, *tensors: Tensor | None) -> list[Any]:
    """This rank's channels of each tensor, shaped to broadcast."""
    channels = layout.spans[1]
    index = (slice(channels.start, channels.stop), *[None] * (len(layout.shape) - 2))
    return [t if t is None else t[index] for t in replicated(layout.all_groups, *tensors)]


def _local_moments(local: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, int]:
    """Mean and variance over `dims` of this rank's part, and the number of elements in each."""
    local = local.to(_wide(local))
    if not dims:
        return local, torch.zeros_like(local), 1
    count = math.prod(local.shape[dim] for dim in dims)
    if local.numel() == 0:  # The zeros must be part of the graph, as on the other ranks.
        zeros = local.sum(tuple(dims), keepdim=True)
        return zeros, zeros, count
    mean = local.mean(tuple(dims), keepdim=True)
    return mean, local.var(tuple(dims), correction=0, keepdim=True), count


def _moments(
    local: Tensor, dims: Sequence[int], groups: Groups, count: int
) -> tuple[Tensor, Tensor]:
    """The same over all parts. Sums of squares would save a message, but cancel badly."""
    mean, variance, mine = _local_moments(local, dims)
    center = shared_sum(groups, mean * (mine / count))
    return center, shared_sum(groups, (variance + (mean - center).square()) * (mine / count))


def _over_batch(statistics: Tensor, layout: Layout) -> Tensor:
    """Stacked statistics, each laid out as `layout`, averaged over the batch for every channel."""
    total = statistics.flatten(2).sum(1) / layout.shape[0]
    channels = layout.spans[1]
    whole = total.new_zeros(len(total), layout.shape[1])
    whole[:, channels.start : channels.stop] = total
    return summed(layout.all_groups, whole)


def _normalize(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """One multiply-add, so that `x` is the only large tensor kept for backward, as in torch."""
    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (x * scale + shift).to(x.dtype)
