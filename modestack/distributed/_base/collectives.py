"""Changing a tensor's placements by DTensor's collectives, on groups that can carry its data."""

import torch
from torch import Tensor

from modestack._torch import sharding_prop
from modestack._torch.dtensor import Spec
from modestack.distributed._base.gathers import announce_gather, is_gather, whole_bytes
from modestack.distributed._base.groups import MISORDERED, mesh_for, misordered_dims
from modestack.distributed._base.origin import current_origin

# Neither NCCL nor gloo has these dtypes.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}


def redistribute(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """This rank's local tensor under `target`, given the one under `source`."""
    # A gradient is only ever gathered here for a tensor that was whole in forward.
    if is_gather(source, target) and (origin := current_origin()) and not origin.backward:
        announce_gather(whole_bytes(source))
    return redistribute_unannounced(local, source, target)


def redistribute_unannounced(local: Tensor, source: Spec, target: Spec) -> Tensor:
    moves = list(zip(source.placements, target.placements, strict=True))
    for dim in misordered_dims(source.mesh):
        now, then = moves[dim]
        if (
            now != then
            and not now.is_replicate()
            and not (now.is_partial() and then.is_replicate())
        ):
            raise ValueError(f"Cannot move data between ranks. {MISORDERED.format(source.mesh)}")
    mesh, dtype = mesh_for(local.device, source.mesh), local.dtype
    if (dtype == torch.uint64 or dtype.itemsize == 1) and not any(a.is_partial() for a, _ in moves):
        # Backends lack some of these dtypes, but data that is only moved can go as its bits.
        bits = local.view(torch.uint8 if dtype.itemsize == 1 else torch.int64)
        return sharding_prop.redistribute(bits, source, target, mesh).view(dtype)
    sent = local.to(_WIDER.get(dtype, dtype))
    return sharding_prop.redistribute(sent, source, target, mesh).to(dtype)
