"""Max, average and power-average pooling of a tensor that is sharded along any of its dims."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import modestack as ms
from modestack.distributed._base.layout import Layout, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._spatial.geometry import per_dim, planned, result_shape
from modestack.distributed._spatial.recomputed import run_twice
from modestack.distributed._spatial.stencil import Stencil, sliding

_SAVING_INPUT = {getattr(F, f"{kind}_pool{n}d") for kind in ("max", "avg") for n in (1, 2, 3)}


class Pooling(MeshMode):
    @handles_shards(F.max_pool1d, F.max_pool1d_with_indices, F.avg_pool1d, F.lp_pool1d)
    def pool1d(self, call: ms.Call) -> Any:
        return _pool(call, 1)

    @handles_shards(F.max_pool2d, F.max_pool2d_with_indices, F.avg_pool2d, F.lp_pool2d)
    def pool2d(self, call: ms.Call) -> Any:
        return _pool(call, 2)

    @handles_shards(F.max_pool3d, F.max_pool3d_with_indices, F.avg_pool3d, F.lp_pool3d)
    def pool3d(self, call: ms.Call) -> Any:
        return _pool(call, 3)


def _pool(call: ms.Call, count: int) -> Any:
    x = call["input"]
    layout = Layout.of(x).simple
    if (stencil := planned(_plan, call, layout, [x], count)) is None:
        return NotImplemented
    local = to_local(x, layout)
    if call.func in _SAVING_INPUT and not call.get("return_indices"):
        func, args = call.func, call.args[1:]
        kwargs = {name: value for name, value in call.kwargs.items() if value is not x}
        return run_twice(stencil, lambda window: func(window, *args, **kwargs), local)
    window = stencil.window(local, stencil.cuts)
    out = call.proceed(input=window)
    if isinstance(out, Tensor):
        return stencil.crop(out, stencil.cuts)
    values, indices = out
    indices = _in_whole(indices, window, stencil)
    return stencil.crop(values, stencil.cuts), stencil.crop(indices, stencil.cuts)


def _plan(call: ms.Call, layout: Layout, count: int) -> Stencil | None:
    shape = result_shape(call, layout.shape, count)
    kernel = per_dim(call["kernel_size"], count)
    stride = per_dim(call["stride"] or kernel, count)
    padding, dilation = (
        per_dim(call.get(name, default), count)
        for name, default in [("padding", 0), ("dilation", 1)]
    )
    fields = [sliding(*along) for along in zip(kernel, stride, padding, dilation, strict=True)]
    return Stencil.after_dry_run(call, layout, shape, fields)


def _in_whole(indices: Tensor, window: Tensor, stencil: Stencil) -> Tensor:
    """Turns positions in the flattened window into positions in the flattened whole."""
    starts = {cut.dim: cut.window.start for cut in stencil.cuts}
    sizes = stencil.layout.shape
    result, step = torch.zeros_like(indices), 1
    for dim in reversed(range(stencil.leading, len(sizes))):
        length = window.shape[dim - len(sizes)]
        result += (indices % length + starts.get(dim, 0)) * step
        indices, step = indices // length, step * sizes[dim]
    return result
