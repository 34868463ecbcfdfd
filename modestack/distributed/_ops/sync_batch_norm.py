"""`nn.SyncBatchNorm` in training, where it does not call `F.batch_norm`.

Its own function takes each rank's input for a batch of its own, and calls collectives on what it
computes from that. A DTensor is one batch for all the ranks of its mesh. So the layer is a plain
batch norm, unless its process group has other ranks too, as with data parallelism across meshes.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import handle_torch_function, has_torch_function

import modestack as ms
from modestack._torch.disable import modes_disabled
from modestack._torch.dynamo import compiler_disable
from modestack.distributed._base.groups import all_reduce
from modestack.distributed._ops.mesh_mode import MeshMode
from modestack.distributed._ops.norm_autograd import Norm


@compiler_disable
def run_sync_batch_norm(
    x: DTensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    momentum: float,
    group: dist.ProcessGroup,
    size: int,
) -> Any:
    """Takes the arguments of torch's function. NotImplemented outside `on_mesh`."""
    if ms.find(MeshMode) is None:
        return NotImplemented
    if _ranks_in_common(x.device_mesh, group) == size:
        return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
    return sync_batch_norm(x, mean, variance, weight, bias, momentum, eps, group)


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: dist.ProcessGroup,
) -> Any:
    """A batch norm over the batches of all the meshes in `group`. Its handler does the work."""
    args = input, running_mean, running_var, weight, bias, momentum, eps, group
    if has_torch_function((input,)) and ms.find(MeshMode) is not None:
        return handle_torch_function(sync_batch_norm, (input,), *args)
    raise NotImplementedError(
        "on_mesh cannot share the statistics of this SyncBatchNorm with the ranks outside the "
        "mesh. The input must not be empty, and must fit the layer's channels and dtype."
    )


def across_meshes(norm: Norm, mesh: DeviceMesh, group: dist.ProcessGroup) -> Norm:
    """`norm`, with statistics that cover the other meshes' batches, whatever their sizes."""
    copies = _ranks_in_common(mesh, group)
    with modes_disabled():
        count = torch.tensor(norm.elements / copies, dtype=torch.float64, device="cpu")
        elements = round(all_reduce(count, [group]).item())
    return norm._replace(elements=elements, across=(group,), copies=copies)


def _ranks_in_common(mesh: DeviceMesh, group: dist.ProcessGroup) -> int:
    with modes_disabled():
        ranks = mesh.mesh.flatten().tolist()
    return len(set(ranks).intersection(dist.get_process_group_ranks(group)))
