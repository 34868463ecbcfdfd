"""`F.interpolate` of a tensor that is sharded along any of its dims."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._base.layout import Layout, dense_stride, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import refuse
from modestack.distributed._spatial.geometry import per_dim, planned, result_shape, sample
from modestack.distributed._spatial.resampling import Resampling, Taps, bins, working_dtype
from modestack.distributed._spatial.stencil import ReceptiveField, Stencil

# How many neighbouring inputs make an output.
_WIDTHS = {
    "nearest": 1,
    "nearest-exact": 1,
    "linear": 2,
    "bilinear": 2,
    "trilinear": 2,
    "bicubic": 4,
}

# The operators behind `F.interpolate`: the mode that each stands for, and its spatial dims.
_OPERATORS = {
    **{f"upsample_nearest{n}d": ("nearest", n) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": ("nearest-exact", n) for n in (1, 2, 3)},
    "upsample_linear1d": ("linear", 1),
    "upsample_bilinear2d": ("bilinear", 2),
    "upsample_bicubic2d": ("bicubic", 2),
    "upsample_trilinear3d": ("trilinear", 3),
    "_upsample_bilinear2d_aa": ("bilinear", 2),
    "_upsample_bicubic2d_aa": ("bicubic", 2),
}
_SCALES = {1: ["scales"], 2: ["scales_h", "scales_w"], 3: ["scales_d", "scales_h", "scales_w"]}


class _Periodic(NamedTuple):
    """A call that torch's own kernel can run on a window, with these arguments changed."""

    stencil: Stencil
    changes: dict[str, Any]


class Upsampling(MeshMode):
    @handles_shards(F.interpolate)
    def interpolate(self, call: ms.Call) -> Any:
        x = call["input"]
        if not isinstance(x, DTensor):
            return NotImplemented
        layout = Layout.of(x).simple
        plan = planned(_plan, call, layout, [x])
        if isinstance(plan, _Periodic):
            local = to_local(x, layout)
            return plan.stencil.run(lambda x: call.proceed(input=x, **plan.changes), local)
        return NotImplemented if plan is None else plan.combine(x)

    @handles_shards(*(getattr(torch.ops.aten, name) for name in _OPERATORS))
    def upsample(self, call: ms.Call) -> Any:
        name = call.func.__name__.partition(".")[0]
        mode, count = _OPERATORS[name]
        x, size, factors = call["input"], call["output_size"], call["scale_factors"]
        if x.ndim != count + 2 or (size is None) == (factors is None):
            return refuse(call)
        scales = [call[scale] for scale in _SCALES[count]]
        if any(scales):
            # `F.interpolate` takes a size or factors, so these must say the same.
            pairs = zip(x.shape[2:], scales, strict=True)
            if [int(n * (scale or 0)) for n, scale in pairs] != per_dim(size, count):
                return NotImplemented
            size, factors = None, scales
        corners = None if _WIDTHS[mode] == 1 else call["align_corners"]
        with self._on_again():
            return F.interpolate(x, size, factors, mode, corners, antialias=name.endswith("_aa"))


def _plan(call: ms.Call, layout: Layout) -> _Periodic | Resampling | None:
    shape = result_shape(call, layout.shape, len(layout.shape) - 2)
    sizes, outputs, mode = layout.shape[2:], shape[2:], call["mode"]
    like = F.interpolate(sample(call["input"], layout, len(sizes)), 3, **_options(call))
    if 0 in shape[1:]:
        return None
    if max(layout.sharded_dims, default=0) < 2:
        return _Periodic(
            Stencil(layout, shape, [ReceptiveField(lambda span: span)] * len(sizes), like), {}
        )
    if mode == "area":
        taps = [bins(*pair, like.dtype) for pair in zip(sizes, outputs, strict=True)]
    elif mode in _WIDTHS:
        taps = [_measure(call, layout, outputs, dim) for dim in range(len(sizes))]
    else:
        return None
    # Only with these factors are torch's coordinates exact, and so the same in any window.
    factors = _scales(call) or [out / size for size, out in zip(sizes, outputs, strict=True)]
    if all(f in (1, 2, 4, 8, 16, 32) for f in factors) and not call["align_corners"]:
        pairs = zip(taps, factors, strict=True)
        fields = [ReceptiveField(table.reads, out_period=int(f), least=2) for table, f in pairs]
        changes = {"size": None, "scale_factor": factors}
        return _Periodic(Stencil(layout, shape, fields, like), changes)
    # torch rounds integers after each dim, in ways that differ from kernel to kernel.
    exact = like.is_floating_point() or _WIDTHS.get(mode) == 1
    return Resampling(layout, shape, taps, like) if exact else None


def _options(call: ms.Call) -> dict[str, Any]:
    return {name: call[name] for name in ("mode", "align_corners", "antialias")}


def _scales(call: ms.Call) -> list[float] | None:
    """The factors that reach the kernel, unless it works them out from the sizes."""
    scales = call["scale_factor"]
    if scales is None or call["recompute_scale_factor"]:
        return None
    if isinstance(scales, tuple | list):
        return [float(scale) for scale in scales]
    return [float(scales)] * (call["input"].ndim - 2)


def _measure(call: ms.Call, layout: Layout, outputs: tuple[int, ...], dim: int) -> Taps:
    """Finds the taps of one spatial dim by having torch interpolate combs along it.

    torch's rounding of coordinates depends on the mode, the flags and the dtype, and a formula
    that was nearly the same would pick the wrong pixel. A comb has a tooth at every `count`th
    input, so an output meets at most one tooth of each. With teeth of height 1 it shows that
    input's weight; with numbered teeth, also which input that is.
    """
    x, size, width = call["input"], layout.shape[2 + dim], _WIDTHS[call["mode"]]
    spread = size / max(outputs[dim] - 1, 1)
    count = min(math.ceil(width * max(spread, 1)) + 2 if call["antialias"] else width, size)
    # Nearest has two kernels that round differently. The memory format, a fourth channel and
    # whether height and width come to more than 128 choose between them.
    channels = min(layout.shape[1], 4) if width == 1 else 1
    across = min(outputs[1 - dim], 128) if width == 1 and len(outputs) == 2 else 2

    def along(value: object, others: object) -> list[Any]:
        return [value if i == dim else others for i in range(len(outputs))]

    inputs = torch.arange(size, device=x.device)
    offsets = torch.arange(count, device=x.device)[:, None]
    combs = (inputs % count == offsets).to(working_dtype(x.dtype))
    combs = torch.cat([combs, combs * (inputs // count)]).view(-1, 1, *along(size, 1))
    shape = [2 * count, channels, *along(size, across)]
    probe = combs.new_empty_strided(shape, dense_stride(shape, layout.order)).copy_(combs)
    if scales := _scales(call):
        response = F.interpolate(probe, scale_factor=along(scales[dim], 1.0), **_options(call))
    else:
        response = F.interpolate(probe, along(outputs[dim], across), **_options(call))
    line = response.movedim(2 + dim, 1).flatten(2)[:, :, 0]
    weight, numbered = line.cpu().contiguous().split(count)
    index = (numbered / weight).nan_to_num(0, 0, 0).round().long() * count + offsets.cpu()
    heaviest = index.gather(0, weight.abs().argmax(0, keepdim=True))
    return Taps(index.where(weight != 0, heaviest), weight if width > 1 else None)
