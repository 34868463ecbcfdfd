"""Convolutions of a tensor that is sharded along its batch or its spatial dims."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.disable import no_torch_function
from modestack.distributed._base.grad_sync import replicated
from modestack.distributed._base.layout import Layout, memory_order, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._spatial.conv_autograd import Geometry, HaloConvolution
from modestack.distributed._spatial.geometry import per_dim, planned, result_shape
from modestack.distributed._spatial.stencil import ReceptiveField, Stencil, sliding


class Convolution(MeshMode):
    @handles_shards(F.conv1d, F.conv2d, F.conv3d)
    def convolve(self, call: ms.Call) -> Any:
        return _convolve(call, transposed=False)

    @handles_shards(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    def convolve_transposed(self, call: ms.Call) -> Any:
        return _convolve(call, transposed=True)

    @handles_shards(torch.convolution)
    def convolve_either(self, call: ms.Call) -> Any:
        return _convolve(call, call["transposed"])


def _convolve(call: ms.Call, transposed: bool) -> Any:
    operands = x, weight, bias = call["input"], call["weight"], call["bias"]
    layout = _input_layout(*operands)
    if layout is None or (plan := planned(_plan, call, layout, operands, transposed)) is None:
        return NotImplemented
    stencil, halo_conv = plan
    with no_torch_function():
        parts = to_local(x, layout), *replicated(layout.all_groups, weight, bias)
        # Autocast does not reach a backward of ours. Casting first also halves the halos.
        local, weight, bias = _cast(parts, stencil.dtype)
        if halo_conv is not None and not _has_subclass(weight, bias):
            # Only the last sharded dim is convolved without a window. Others get theirs first.
            out = halo_conv.convolve(stencil.window(local, stencil.cuts[:-1]), weight, bias)
            return stencil.crop(out, halo_conv.uncropped)
    return stencil.run(lambda x: call.proceed(input=x, weight=weight, bias=bias), local)


def _cast(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any]:
    return [t if t is None or t.dtype == dtype else t.to(dtype) for t in tensors]


def _has_subclass(*parameters: Tensor | None) -> bool:
    """A subclass must see the function called, and once."""
    return any(p is not None and type(p) not in (Tensor, torch.nn.Parameter) for p in parameters)


def _input_layout(x: Tensor, weight: Tensor, bias: Tensor | None) -> Layout | None:
    """None unless the parameters are whole on every rank of one mesh."""
    parameters = [Layout.of(p) for p in (weight, bias) if isinstance(p, DTensor)]
    if isinstance(x, DTensor):
        layout = Layout.of(x).simple
    else:
        layout = parameters[0].replicated.resized(x.shape, memory_order(x.stride()))
    return None if any(p.sharded_dims or p.mesh != layout.mesh for p in parameters) else layout


def _plan(
    call: ms.Call, layout: Layout, transposed: bool
) -> tuple[Stencil, HaloConvolution | None] | None:
    kernel = call["weight"].shape[2:]
    count = len(kernel)
    shape = result_shape(call, layout.shape, count)
    channels = len(shape) - count - 1
    stride, dilation = per_dim(call["stride"], count), per_dim(call["dilation"], count)
    extents = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    named = call["padding"] if isinstance(call["padding"], str) else None
    if named is None:
        padding = per_dim(call["padding"], count)
    else:
        padding = [(extent - 1) // 2 if named == "same" else 0 for extent in extents]
    field = _spreading if transposed else sliding
    fields = [field(*along) for along in zip(kernel, stride, padding, dilation, strict=True)]
    stencil = Stencil.after_dry_run(call, layout, shape, fields)
    if stencil is None or channels in layout.sharded_dims:
        return None
    # With an even kernel, "same" pads one side more, which `torch.convolution` cannot express.
    lopsided = named == "same" and any(extent % 2 == 0 for extent in extents)
    if lopsided or channels == 0:
        return stencil, None
    extra = per_dim(call["output_padding"] if transposed else 0, count)
    geometry = Geometry(stride, padding, dilation, transposed, extra, call["groups"])
    return stencil, HaloConvolution.plan(stencil, fields, geometry)


def _spreading(kernel: int, stride: int, padding: int, dilation: int) -> ReceptiveField:
    """In a transposed convolution, input i adds to outputs from i * stride - padding."""
    extent = dilation * (kernel - 1) + 1

    def reads(outputs: range) -> range:
        first = -(-(outputs.start + padding - extent + 1) // stride)
        return range(first, (outputs[-1] + padding) // stride + 1)

    # The padding is cropped from both ends of the output, and must leave something.
    least = max(-(-(2 * padding + 1 - extent) // stride), 0) + 1
    return ReceptiveField(reads, out_period=stride, least=least)
