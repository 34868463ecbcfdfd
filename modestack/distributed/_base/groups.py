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

from modestack._torch.disable import modes_disabled
from modestack._torch.process_groups import has_cpu_backend, new_gloo_group

MISORDERED = (
    "The ranks of {} do not ascend along each dim. torch's collectives take them in ascending "
    "order, so a gather, such as full_tensor(), would join the shards wrongly. Sort the ranks."
)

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
        made[members] = new_gloo_group(members, group)
    return made[members]


def mesh_for(device: torch.device, mesh: DeviceMesh) -> DeviceMesh:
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


def misordered_dims(mesh: DeviceMesh) -> tuple[int, ...]:
    """The dims along which this rank's group does not have the mesh's order."""
    return _misordered_dims(id(mesh), mesh)


@lru_cache(maxsize=256)
def _misordered_dims(mesh_id: int, mesh: DeviceMesh) -> tuple[int, ...]:
    here = mesh.get_coordinate() or ()

    def is_misordered(dim: int) -> bool:
        line = tuple(slice(None) if d == dim else i for d, i in enumerate(here))
        return mesh.mesh[line].tolist() != dist.get_process_group_ranks(mesh.get_group(dim))

    with modes_disabled():
        return tuple(filter(is_misordered, range(len(here))))


def all_reduce(
    tensor: Tensor,
    groups: Sequence[dist.ProcessGroup],
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
) -> Tensor:
    """Reduces `tensor` in place over each of `groups` in turn, and returns it."""
    for group in groups:
        dist.all_reduce(tensor, op, group_for(tensor.device, group))
    return tensor
