"""Which process group a message travels on.

A group made for NCCL has no backend for cpu tensors. They travel on a gloo group of the same ranks,
which is made when it is first needed. So do the numbers that the host must read, since reading
them from the accelerator would wait for all the work that is queued there.
"""

from collections.abc import Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from modestack._torch import sharding_prop
from modestack._torch.disable import modes_disabled
from modestack._torch.dtensor import Spec
from modestack._torch.process_groups import has_cpu_backend, new_gloo_group

# Neither NCCL nor gloo has these dtypes.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}

# Keyed by the default group, so that they end with it.
_gloo_groups: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], dist.ProcessGroup]]
_gloo_groups = WeakKeyDictionary()


def default_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def group_for(
    device: torch.device, group: dist.ProcessGroup, ranks: Sequence[int] | None = None
) -> dist.ProcessGroup:
    """The group for tensors on `device`. If only some of `group` take part, name their `ranks`."""
    if device.type != "cpu" or has_cpu_backend(group):
        return group
    members = tuple(dist.get_process_group_ranks(group) if ranks is None else ranks)
    made = _gloo_groups.setdefault(default_group(), {})
    if members not in made:
        made[members] = new_gloo_group(members)
    return made[members]


def _mesh_for(device: torch.device, mesh: DeviceMesh) -> DeviceMesh:
    """The same arrangement of ranks, with groups for tensors on `device`."""
    if device.type != "cpu" or mesh.get_coordinate() is None:
        return mesh
    return _cpu_mesh(id(mesh), mesh)


@lru_cache(maxsize=256)
def _cpu_mesh(mesh_id: int, mesh: DeviceMesh) -> DeviceMesh:
    groups = mesh.get_all_groups()
    if mesh.device_type == "cpu" and all(map(has_cpu_backend, groups)):
        return mesh
    groups = [group_for(torch.device("cpu"), group) for group in groups]
    # DTensor's caches compare meshes, and its names keep this one apart from any of the user's.
    names = tuple(f"gloo {dim}" for dim in range(mesh.ndim))
    with modes_disabled():
        return DeviceMesh.from_group(groups, "cpu", mesh.mesh, mesh_dim_names=names)


def redistribute(local: Tensor, source: Spec, target: Spec) -> Tensor:
    """This rank's local tensor under `target`, given the one under `source`."""
    sent = local.to(_WIDER.get(local.dtype, local.dtype))
    mesh = _mesh_for(local.device, source.mesh)
    return sharding_prop.redistribute(sent, source, target, mesh).to(local.dtype)


def all_reduce(
    tensor: Tensor,
    groups: Sequence[dist.ProcessGroup],
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
) -> Tensor:
    """Reduces `tensor` in place over each of `groups` in turn, and returns it."""
    for group in groups:
        dist.all_reduce(tensor, op, group_for(tensor.device, group))
    return tensor
