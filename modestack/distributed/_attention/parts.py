"""Bringing operands that broadcast against each other to one division of the work.

Dims count from the end here, as broadcasting does.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import Parameter

from modestack.distributed._base.gathers import allowing_gathers
from modestack.distributed._base.grad_sync import replicated
from modestack.distributed._base.layout import Layout, layout_on, to_local
from modestack.distributed._base.regions import between
from modestack.distributed._base.transfer import move

# For each dim of the mesh, the tensor's dim that it divides, or None.
Division = tuple[int | None, ...]

ROWS, COLUMNS = -2, -1


def layouts_of(tensors: Sequence[Tensor]) -> tuple[Layout, ...] | None:
    """None unless they are dense, simply placed and on one device and mesh, which has this rank."""
    own = [Layout.of(t) for t in tensors if isinstance(t, DTensor)]
    mesh = own[0].mesh
    if mesh.get_coordinate() is None or any(x.mesh != mesh or x.simple is not x for x in own):
        return None
    if not all(
        type(t) in (DTensor, Tensor, Parameter) and t.layout == torch.strided for t in tensors
    ):
        return None
    if len({t.device.type for t in tensors}) > 1:
        return None
    return tuple(layout_on(mesh, t) for t in tensors)


def size_of(shape: Sequence[int], dim: int) -> int:
    return shape[dim] if -dim <= len(shape) else 1


def division_of(layout: Layout) -> Division:
    ndim = len(layout.shape)
    return tuple(p.dim - ndim if isinstance(p, Shard) else None for p in layout.placements)


def divided(layout: Layout, division: Sequence[int | None]) -> Layout:
    ndim = len(layout.shape)
    return layout.placed([Replicate() if d is None else Shard(ndim + d) for d in division])


def following(layout: Layout, result: Layout, division: Sequence[int | None]) -> Layout:
    """`divided`, but whole along the dims in which this operand is broadcast to `result`."""

    def is_broadcast(dim: int) -> bool:
        return -dim > len(layout.shape) or layout.shape[dim] == 1 != result.shape[dim]

    return divided(layout, [None if d is None or is_broadcast(d) else d for d in division])


def part(tensor: Tensor, target: Layout, work: Layout, dtype: torch.dtype) -> Tensor:
    """This rank's part under `target`, for computing its part of `work`.

    The gradient goes back to the ranks that the values came from. It is summed over those that
    divide the work and share this part.
    """
    pairs = zip(division_of(layout_on(target.mesh, tensor)), division_of(target), strict=True)
    source = divided(target, [then if None in (now, then) else now for now, then in pairs])
    local = moved(to_local(tensor, source).to(dtype), source, target)
    mesh, pairs = work.mesh, zip(division_of(work), division_of(target), strict=True)
    sharing = [i for i, (dim, own) in enumerate(pairs) if dim is not None and own is None]
    groups = tuple(mesh.get_group(i) for i in sharing if mesh.size(i) > 1)
    return replicated(groups, local)[0]  # type: ignore[no-any-return]


def mask_part(mask: Tensor, target: Layout, work: Layout, dtype: torch.dtype) -> Tensor:
    """`part`. A mask of the keys alone is one number for each, and no activation."""
    with allowing_gathers() if size_of(target.shape, ROWS) == 1 else nullcontext():
        return part(mask, target, work, dtype)


def moved(local: Tensor, source: Layout, target: Layout) -> Tensor:
    return local if source.placements == target.placements else move(local, between(source, target))
