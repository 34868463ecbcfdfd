"""`shard`: from a tensor that every rank has whole to a DTensor."""

import operator

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

import modestack as ms
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import compiler_disable
from modestack.distributed._base.layout import Layout, from_local, memory_order, to_local
from modestack.distributed._ops.mesh_mode import MeshMode


@compiler_disable
@without_torch_function
def shard(tensor: Tensor, dim: int | tuple[int | None, ...] | None) -> DTensor:
    """Keeps this rank's part of `tensor`, which is whole and the same on every rank.

    The mesh is that of the innermost `on_mesh`. On a mesh of several dims, give a tuple with one
    of the tensor's dims for each, or None to replicate along that one. Parts are divided as by
    `torch.chunk`, so the last may be short or empty. The part is a copy, on the mesh's device.
    No message is sent, except that a `tensor` that requires a gradient gets the whole of it.
    """
    mode = ms.find(MeshMode)
    if mode is None:
        raise RuntimeError("shard needs a mesh: call it inside `with on_mesh(mesh):`")
    mesh = mode.mesh
    if not isinstance(tensor, Tensor):
        raise TypeError(f"shard takes a tensor, not {type(tensor).__name__}")
    dims = dim if isinstance(dim, tuple | list) else (dim,)
    if len(dims) != mesh.ndim:
        raise ValueError(
            f"shard needs one dim (or None) for each of the mesh's {mesh.ndim} dims, not {dim!r}"
        )
    if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
        raise ValueError(f"shard cannot move a DTensor from {tensor.device_mesh} to {mesh}")
    placements = [Replicate() if d is None else Shard(wrap_dim(d, tensor.ndim)) for d in dims]
    layout = Layout.get(mesh, placements, tensor.shape, memory_order(tensor.stride()))
    local = to_local(tensor, layout)
    keep = local.is_meta or local.device.type == mesh.device_type
    return from_local(local.to(local.device if keep else mesh.device_type, copy=True), layout)


def wrap_dim(dim: int, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(f"dim {dim} is out of range for a tensor of {ndim} dims")
    return dim % ndim
