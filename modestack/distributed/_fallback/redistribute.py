"""A tensor's part on this rank, moved to other placements below autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from modestack._torch import dtensor
from modestack._torch.dtensor import Spec
from modestack._torch.sharding_prop import placed
from modestack.distributed._base.collectives import redistribute_unannounced
from modestack.distributed._base.layout import Layout, dense_stride, memory_order


def layout_of(spec: Spec) -> Layout:
    return Layout.get(spec.mesh, spec.placements, spec.shape, memory_order(spec.stride))


def local_of(tensor: Tensor) -> Tensor:
    return dtensor.unwrap(tensor) if isinstance(tensor, DTensor) else tensor


def move(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """The part under `target` of the tensor whose part under `source` this is. May be a view."""
    if source.placements == target.placements:
        return local
    layout = layout_of(target)
    if layout.simple is layout and all(p.is_replicate() for p in source.placements):
        return layout.unwrap(local)
    if layout.can_reshard(layout_of(source)):
        return layout.resharded(local, layout_of(source))
    local = redistribute_unannounced(local, source, target)
    # Some results depend on the order of their operand in memory, and views need it.
    if local.permute(layout.order).is_contiguous():
        return local
    return local.new_empty_strided(local.shape, dense_stride(local.shape, layout.order)).copy_(
        local
    )


def without_partials(placements: Sequence[Placement]) -> list[Placement]:
    return [Replicate() if p.is_partial() else p for p in placements]


def has_partials(spec: Spec) -> bool:
    return any(isinstance(p, Partial) for p in spec.placements)


def reduced(tensor: Tensor) -> Tensor:
    """`tensor`, with the reductions that it is still waiting for carried out."""
    if not isinstance(tensor, DTensor) or not has_partials(source := dtensor.spec_of(tensor)):
        return tensor
    target = placed(source, without_partials(source.placements))
    local = dtensor.unwrap(tensor)
    result = move(local, source, target)
    extreme = [type(p) is Partial and p.reduce_op in ("max", "min") for p in source.placements]
    if any(extreme) and local.is_floating_point():
        # Whether a collective's maximum keeps a NaN depends on which rank had it.
        summing = [Partial() if e else p for e, p in zip(extreme, source.placements, strict=True)]
        result = result + move(
            torch.where(local.isnan(), local, 0), placed(source, summing), target
        )
    return dtensor.wrap(result, target)
