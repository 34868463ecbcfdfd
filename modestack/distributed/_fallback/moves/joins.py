"""`cat` and `stack`, of tensors that may be placed in different ways or be regular."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from modestack._torch.sharding_prop import placed
from modestack.distributed._base.layout import Layout
from modestack.distributed._fallback.moves.rule import Move, Rule, layout_like, renumbered
from modestack.distributed._fallback.moves.slices import region, write_region
from modestack.distributed._fallback.plan import spec_on
from modestack.distributed._fallback.redistribute import local_of
from modestack.distributed._fallback.redistribute import move as moved

aten = torch.ops.aten


def _leading(tensors: Sequence[Tensor]) -> Layout | None:
    """Each dim of the mesh divides the result as it does the largest tensor that it divides."""
    layouts = [Layout.of(tensor) for tensor in tensors if isinstance(tensor, DTensor)]
    if not layouts or len({local_of(tensor).device for tensor in tensors}) > 1:
        return None
    placements: list[Placement] = [Replicate()] * layouts[0].mesh.ndim
    for layout in sorted(layouts, key=lambda layout: -math.prod(layout.shape))[::-1]:
        for i, p in enumerate(layout.placements):
            if isinstance(p, Shard):
                placements[i] = p
    return layouts[0].placed(placements)


def _parts(tensors: Sequence[Tensor], layout: Layout, dtype: torch.dtype) -> list[Tensor]:
    specs = [spec_on(layout.mesh, tensor) for tensor in tensors]
    return [
        moved(local_of(tensor), spec, placed(spec, layout.placements)).to(dtype)
        for tensor, spec in zip(tensors, specs, strict=True)
    ]


def _cat(move: Move, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    expected = move.expected
    # torch skips a tensor of shape (0,) whatever the others' shapes. Caches of keys start as one.
    tensors = [tensor for tensor in tensors if tensor.ndim == expected.ndim]
    if (layout := _leading(tensors)) is None:
        return NotImplemented
    dim %= expected.ndim
    target = layout_like(expected, layout, move.placements_for(expected.shape) or layout.placements)
    if not target.mesh_dims(dim):
        return target.wrap(torch.cat(_parts(tensors, target, expected.dtype), dim))
    out, start = target.empty(local_of(tensors[0]).new_empty(0, dtype=expected.dtype)), 0
    for tensor in tensors:
        indices = range(start, start := start + tensor.shape[dim])
        write_region(out, target, region(target, dim, indices), tensor)
    return target.wrap(out)


def _stack(move: Move, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if (layout := _leading(tensors)) is None:
        return NotImplemented
    dim %= move.expected.ndim
    target = layout_like(move.expected, layout, renumbered(layout, lambda d: d + (d >= dim)))
    return target.wrap(torch.stack(_parts(tensors, layout, move.expected.dtype), dim))


RULES: dict[object, Rule] = {aten.cat.default: _cat, aten.stack.default: _stack}
