"""Batch, instance, group and layer norm, with statistics over all ranks' parts."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.disable import without_torch_function
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack.distributed._base.grad_sync import replicated, summed
from modestack.distributed._base.layout import (
    Layout,
    dense_stride,
    from_local,
    memory_order,
    to_local,
)
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.norm_autograd import Norm, wide_dtype
from modestack.distributed._ops.operands import (
    as_autocast_would,
    is_autocast,
    refuse,
    simple_layout,
)
from modestack.distributed._ops.sync_batch_norm import across_meshes, sync_batch_norm

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")

_ON_A_SAMPLE: dict[Callable[..., Tensor], Callable[[Tensor], Tensor]] = {
    F.batch_norm: lambda x: F.batch_norm(x, None, None, training=True),
    F.instance_norm: lambda x: F.instance_norm(x) if x.ndim > 2 else x,
    F.group_norm: lambda x: F.group_norm(x, 1),
}


class Norms(MeshMode):
    @handles_shards(F.batch_norm)
    def batch_norm(self, call: ms.Call) -> Any:
        return self._by_channel(call, F.batch_norm, call["training"])

    @handles_shards(sync_batch_norm)
    def batch_norm_across_meshes(self, call: ms.Call) -> Any:
        return self._by_channel(call, F.batch_norm, True, call["group"])

    @handles_shards(F.instance_norm)
    def instance_norm(self, call: ms.Call) -> Any:
        return self._by_channel(call, F.instance_norm, call["use_input_stats"])

    @handles_shards(F.group_norm)
    def group_norm(self, call: ms.Call) -> Any:
        x, groups, weight, bias = (call[k] for k in ("input", "num_groups", "weight", "bias"))
        if (layout := simple_layout(x)) is None:
            return NotImplemented
        shape = layout.shape
        if len(shape) < 2 or groups < 1 or shape[1] % groups or math.prod(shape) < 2 * groups:
            return refuse(call)
        if not _fit(x, shape[1:2], weight, bias):
            return refuse(call)
        norm = _norm(layout, False, shape[1] // groups, call["eps"])
        local, result = _prepared(F.group_norm, x, layout)
        weight, bias = replicated(layout.groups(0), weight, bias)
        return from_local(norm.normalize(local, weight, bias, norm.moments(local)), result)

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
        if not layout.mesh_dims(*dims) or 0 in shape:
            # DTensor can do this too, but with one message for each parameter's gradient.
            return from_local(F.layer_norm(local, shape, weight, bias, call["eps"]), contiguous)
        local = as_autocast_would(lambda t: torch.layer_norm(t, [2]), local)
        # Each row is a sample of one channel.
        rows = local.reshape(local.shape[: dims.start].numel(), 1, *local.shape[dims.start :])
        norm = Norm(layout.groups(*dims), range(1), 1, False, 1, math.prod(shape), call["eps"])
        out = norm.normalize(rows, None, None, norm.moments(rows)).view(local.shape)
        mine = tuple(slice(layout.spans[d].start, layout.spans[d].stop) for d in dims)
        out = out if weight is None else out * weight[mine]
        out = out if bias is None else out + bias[mine]
        return from_local(out.to(local.dtype), contiguous)

    def _by_channel(
        self,
        call: ms.Call,
        func: Callable[..., Tensor],
        from_input: bool,
        across: ProcessGroup | None = None,
    ) -> Any:
        x, eps = call["input"], call["eps"]
        weight, bias, *running = tensors = [call[name] for name in _PER_CHANNEL]
        if (layout := simple_layout(x)) is None:
            return NotImplemented
        if len(layout.shape) < 2 or 0 in layout.shape or not _fit(x, layout.shape[1:2], *tensors):
            return refuse(call)
        # With running statistics, all samples share theirs in an instance norm too.
        norm = _norm(layout, func is F.batch_norm or not from_input, 1, eps)
        if across is not None:
            norm = across_meshes(norm, layout.mesh, across)
        tracked = sum(t is not None for t in running)
        if not ((norm.elements > 1 and tracked != 1 and eps > 0) if from_input else tracked == 2):
            return refuse(call)
        local, result = _prepared(func, x, layout)
        if not from_input:
            # A later training step updates the buffers, and backward must see them as they were.
            mean, variance = (
                t.detach().to(wide_dtype(local), copy=True)[None] for t in replicated((), *running)
            )
            weight, bias = replicated(layout.all_groups, weight, bias)
            out = norm._replace(groups=()).normalize(local, weight, bias, (mean, variance), False)
            return from_local(out, result)
        samples = () if norm.over_batch else layout.groups(0)
        moments = mean, variance = norm.moments(local)
        if tracked:
            # The running variance is the unbiased one, as in torch.
            found = torch.stack([mean, variance * (norm.elements / (norm.elements - 1))]).sum(1)
            found = found if norm.over_batch else summed(samples, found) / layout.shape[0]
            momentum = float(call["momentum"])
            for buffer, term in zip(running, found * momentum, strict=True):
                self._update(buffer, term, 1 - momentum)
        weight, bias = replicated(samples, weight, bias)
        return from_local(norm.normalize(local, weight, bias, moments), result)

    @torch.no_grad()
    def _update(self, buffer: Tensor, term: Tensor, kept: float) -> None:
        """Only the sum is rounded: one batch's variance may be too large for a float16 buffer."""
        if isinstance(buffer, DTensor):
            self.dispatch(Tensor.copy_, buffer, self.dispatch(torch.add, term, buffer, alpha=kept))
        else:
            # torch's kernel does not count this write, so an earlier call of the same layer on a
            # regular tensor, which has saved the buffer, can still run its backward.
            torch.add(term, buffer, alpha=kept, out=buffer.data)


@lru_cache(maxsize=1024)
def _norm(layout: Layout, over_batch: bool, group_size: int, eps: float) -> Norm:
    samples, channels, *image = layout.shape
    groups = layout.groups(*range(0 if over_batch else 1, len(layout.shape)))
    count = (samples if over_batch else 1) * group_size * math.prod(image)
    return Norm(groups, layout.spans[1], channels, over_batch, group_size, count, eps)


@without_torch_function
def _fit(x: Tensor, shape: Sequence[int], *tensors: Tensor | None) -> bool:
    """Whether the parameters have this shape, and a dtype that torch's kernels take with `x`."""
    dtypes = {x.dtype, wide_dtype(x)}
    if is_autocast(x):
        dtypes |= {torch.float16, torch.bfloat16}
    return x.is_floating_point() and all(
        t.shape == tuple(shape) and t.dtype in dtypes for t in tensors if t is not None
    )


@without_torch_function
def _prepared(func: Callable[..., Tensor], x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    """This rank's part in the dtype of the result, and the result's layout."""
    local = to_local(x, layout)
    dtype, order = _result_of(func, local.device, local.dtype, layout.order, is_autocast(local))
    return local.to(dtype), layout.resized(layout.shape, order)


@lru_cache(maxsize=1024)
def _result_of(
    func: Callable[..., Tensor],
    device: torch.device,
    dtype: torch.dtype,
    order: tuple[int, ...],
    autocast: bool,  # It is part of the cache's key.
) -> tuple[torch.dtype, tuple[int, ...]]:
    """Which norms run in float32, and which keep a memory format, depends on the device."""
    shape = [2] * len(order)
    with without_dispatch_modes():
        x = torch.empty_strided(shape, dense_stride(shape, order), dtype=dtype, device=device)
        out = _ON_A_SAMPLE[func](x.zero_())
    return out.dtype, memory_order(out.stride())
