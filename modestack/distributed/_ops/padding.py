"""Padding a sharded tensor. The result is divided evenly again, which moves a few elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._base.dry_run import dry_run
from modestack.distributed._base.layout import Layout, as_regular, from_local, to_local
from modestack.distributed._base.transfer import shifted
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._spatial.geometry import order_of, planned, result_shape
from modestack.distributed._spatial.halo_exchange import Exchange, fetch, mirrored
from modestack.distributed._spatial.stencil import ReceptiveField, Stencil

aten = torch.ops.aten


class Padding(MeshMode):
    @handles_shards(F.pad)
    def pad(self, call: ms.Call) -> Any:
        if call["mode"] in ("constant", "circular"):
            return _extend(call, call["mode"], call["value"])
        return _mirror(call, "pad", reflects=call["mode"] == "reflect")

    @handles_shards(torch.constant_pad_nd)
    def pad_constant(self, call: ms.Call) -> Any:
        return _extend(call, "constant", call["value"])

    @handles_shards(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
    def pad_reflecting(self, call: ms.Call) -> Any:
        return _mirror(call, "padding", reflects=True)

    @handles_shards(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
    def pad_replicating(self, call: ms.Call) -> Any:
        return _mirror(call, "padding", reflects=False)


def _pairs(pad: Sequence[int]) -> list[tuple[int, int]]:
    """The widths before and after each padded dim, in the order of the dims."""
    return [(int(pad[i]), int(pad[i + 1])) for i in reversed(range(0, len(pad) - 1, 2))]


class _Extension(NamedTuple):
    """Constant or circular padding of a sharded dim is just a window that passes its ends."""

    result: Layout
    windows: list[tuple[Exchange, range]]
    rest: list[int]  # the padding of the other dims, as `F.pad` takes it


def _extend(call: ms.Call, mode: str, value: Any) -> Any:
    x = call["input"]
    if not isinstance(x, DTensor):
        return NotImplemented
    layout = Layout.of(x).simple
    if (plan := planned(_plan_extension, call, layout, [x], mode)) is None:
        return NotImplemented
    local, value = to_local(x, layout), as_regular(value)
    for exchange, window in plan.windows:
        local = fetch(local, exchange, window, 0 if value is None else value)
    if any(plan.rest) or not plan.windows:
        local = F.pad(local, plan.rest, mode, value)
    return from_local(local, plan.result)


def _plan_extension(call: ms.Call, layout: Layout, mode: str) -> _Extension | None:
    pairs, ndim = _pairs(call["pad"]), len(layout.shape)
    if len(pairs) > ndim:
        dry_run(call, [1] * ndim)
    if mode == "circular":
        shape = result_shape(call, layout.shape, len(pairs))
    else:
        shape = dry_run(call, (0, *layout.shape)).shape[1:]
    pairs = [(0, 0)] * (ndim - len(pairs)) + pairs
    # A small input that the padding still fits shows the result's memory format.
    small = [
        min(size, abs(before) + abs(after) + 2)
        for size, (before, after) in zip(layout.shape, pairs, strict=True)
    ]
    result = layout.resized(shape, order_of(dry_run(call, small, layout.order)))
    windows = []
    for dim in layout.sharded_dims:
        if any(pairs[dim]):
            if mode == "circular" and min(pairs[dim]) < 0:
                return None  # torch crops first, and wraps around what is left.
            axis = layout.axis(dim)
            # Output i is input i - before, so a rank needs its own outputs' span, shifted.
            needs = [shifted(span, -pairs[dim][0]) for span in result.axis(dim).spans]
            windows.append((Exchange(dim, axis, needs, mode == "circular"), needs[axis.me]))
            pairs[dim] = (0, 0)
    rest = [width for pair in reversed(pairs) for width in pair]
    return _Extension(result, windows, rest[: len(call["pad"])])


def _mirror(call: ms.Call, name: str, reflects: bool) -> Any:
    x = call["input"]
    if not isinstance(x, DTensor):
        return NotImplemented
    layout = Layout.of(x).simple
    if (stencil := planned(_plan_mirror, call, layout, [x], name, reflects)) is None:
        return NotImplemented
    return stencil.run(lambda window: call.proceed(input=window), to_local(x, layout))


def _plan_mirror(call: ms.Call, layout: Layout, name: str, reflects: bool) -> Stencil | None:
    pairs = _pairs(call[name])
    shape = result_shape(call, layout.shape, len(pairs))
    sizes = layout.shape[-len(pairs) :]
    fields = [_mirroring(size, *pair, reflects) for size, pair in zip(sizes, pairs, strict=True)]
    return Stencil.after_dry_run(call, layout, shape, fields)


def _mirroring(size: int, before: int, after: int, reflects: bool) -> ReceptiveField:
    def reads(outputs: range) -> range:
        return mirrored(shifted(outputs, -before), size, reflects)

    cropped = -min(before, 0) - min(after, 0)
    return ReceptiveField(reads, least=max(before, after, 0) * reflects + cropped + 1)
