"""Every rank must compile, or reuse a graph, at the same call. So all must guard on the same."""

import functools
from weakref import WeakSet

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from modestack._torch import dtensor
from modestack._torch.autograd import base_of
from modestack._torch.disable import without_torch_function
from modestack._torch.graph_inputs import guard_shapes
from modestack.distributed._fallback.gathered_views import is_copied_view

_meshes: WeakSet[DeviceMesh] = WeakSet()


def guard_tensors_of(mesh: DeviceMesh) -> None:
    """It goes by the mesh, since Dynamo meets a function's inputs before any block inside it."""
    _wrap_dynamo()
    _meshes.add(mesh)


@functools.cache
def _wrap_dynamo() -> None:
    guard_shapes(lambda tensor: dtensor.spec_of(tensor).mesh in _meshes, _is_divided_anew)


@without_torch_function
def _is_divided_anew(tensor: DTensor) -> bool:
    """Whether this is a view that our rules have made, and DTensor's own would make otherwise."""
    base = base_of(tensor)
    if base is tensor or not isinstance(base, DTensor):
        return False
    return is_copied_view(tensor) or _sharded_sizes(tensor) != _sharded_sizes(base)


def _sharded_sizes(tensor: DTensor) -> list[int | None]:
    spec = dtensor.spec_of(tensor)
    return [spec.shape[p.dim] if isinstance(p, Shard) else None for p in spec.placements]
