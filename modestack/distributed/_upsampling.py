"""`F.interpolate` of a tensor that is sharded along any of its dims."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._handler import MeshMode, handles_shards
from modestack.distributed._layout import Layout, from_local, to_local
from modestack.distributed._rehearsal import planned, result_shape
from modestack.distributed._resampling import Resampling, Taps, bins, sample, working_dtype
from modestack.distributed._stencil import order_of

# How many neighbouring inputs make an output.
_WIDTHS = {
    "nearest": 1,
    "nearest-exact": 1,
    "linear": 2,
    "bilinear": 2,
    "trilinear": 2,
    "bicubic": 4,
}


class Upsampling(MeshMode):
    @handles_shards(F.interpolate)
    def interpolate(self, call: ms.Call) -> Any:
        x = call["input"]
        if not isinstance(x, DTensor):
            return NotImplemented
        layout = Layout.of(x).plain
        plan = planned(_plan, call, layout, [x])
        if isinstance(plan, Layout):
            return from_local(call.proceed(input=to_local(x, layout)), plan)
        return NotImplemented if plan is None else plan.combine(x)


def _plan(call: ms.Call, layout: Layout) -> Resampling | Layout | None:
    """Just the result's layout, if torch can run the call on each shard as it is."""
    shape = result_shape(call, layout.shape, len(layout.shape) - 2)
    sizes, mode = layout.shape[2:], call["mode"]
    options = {name: call[name] for name in ("mode", "align_corners", "antialias")}
    like = sample(call["input"], layout, len(sizes))
    like = F.interpolate(like, [3] * len(sizes), **options)
    result = layout.resized(shape, order_of(like))
    if set(layout.sharded_dims) <= {0}:
        return result
    # torch rounds integers after each dim, in ways that differ from kernel to kernel.
    if not (like.is_floating_point() or _WIDTHS.get(mode) == 1) or 0 in shape[2:]:
        return None
    if mode == "area":
        taps = [bins(size, out, like.dtype) for size, out in zip(sizes, shape[2:], strict=True)]
    elif mode in _WIDTHS:
        taps = [_measure(call, dim, shape[2 + dim], like.dtype) for dim in range(len(sizes))]
    else:
        return None
    return Resampling(layout, result, taps, like)


def _measure(call: ms.Call, dim: int, outputs: int, dtype: torch.dtype) -> Taps:
    """Finds the taps of one spatial dim by having torch interpolate combs along it.

    torch's rounding of coordinates depends on the mode, the flags and the dtype, and a formula
    that was nearly the same would pick the wrong pixel. A comb has a tooth at every `count`th
    input, so an output meets at most one tooth of each. With teeth of height 1 it shows that
    input's weight; with numbered teeth, also which input that is.
    """
    sizes = call["input"].shape[2:]
    size, count = sizes[dim], _WIDTHS[call["mode"]]
    if call["antialias"]:
        count = math.ceil(count * max(size / outputs, 1)) + 2
    count = min(count, size)

    def along(value: Any, others: Any) -> list[Any]:
        return [value if i == dim else others for i in range(len(sizes))]

    options = {name: call[name] for name in ("mode", "align_corners", "antialias")}
    if call["scale_factor"] is None or call["recompute_scale_factor"]:
        options["size"] = along(outputs, 2)
    else:
        scales = call["scale_factor"]
        options["scale_factor"] = along(
            scales[dim] if isinstance(scales, tuple | list) else scales, 1.0
        )
    inputs, offsets = torch.arange(size, device="cpu"), torch.arange(count, device="cpu")[:, None]
    combs = (inputs % count == offsets).to(working_dtype(dtype))
    probe = torch.stack([combs, combs * (inputs // count)]).view(2, count, *along(size, 1))
    probe = probe.expand(2, count, *along(size, 2)).contiguous()
    with torch.autocast("cpu", enabled=False):
        weight, numbered = F.interpolate(probe, **options)[:, :, *along(slice(None), 0)]
    index = (numbered / weight).nan_to_num(0, 0, 0).round().long() * count + offsets
    heaviest = index.gather(0, weight.abs().argmax(0, keepdim=True))
    index = index.where(weight != 0, heaviest)
    return Taps(index, weight.clone() if _WIDTHS[call["mode"]] > 1 else None)
