"""State that a fingerprint needs and torch does not publish. Nothing here imports DTensor."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.data_access import inner_tensors
from modestack._torch.disable import modes_disabled
from modestack._torch.subclasses import is_dtensor

with private_names():
    from torch._C import _autocast_supported_devices, _is_any_autocast_enabled
    from torch._C import _get_dtensor_allow_implicit_replication as implicit_replication
    from torch._ops import OperatorBase, OpOverloadPacket
    from torch.utils._pytree import SUPPORTED_NODES

__all__ = ["OPERATORS", "implicit_replication"]

OPERATORS = (OperatorBase, OpOverloadPacket)


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """Each device type that is autocasting, with its dtype."""
    # Not every release counts mps as "any".
    if not (_is_any_autocast_enabled() or torch.is_autocast_enabled("mps")):
        return ()
    kinds = filter(torch.is_autocast_enabled, _autocast_supported_devices())
    return tuple([(kind, torch.get_autocast_dtype(kind)) for kind in kinds])


def registered_parts(value: object) -> tuple[Any, Any] | None:
    """The children and the context of a container that was registered with torch's pytrees."""
    node = SUPPORTED_NODES.get(type(value))
    return None if node is None else node.flatten_fn(value)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class whose module may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


_described: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def describe_mesh(mesh: Any) -> str:
    """The device type, the ranks and the names, on which equal meshes agree."""
    if mesh not in _described:
        with modes_disabled():
            names = f" {mesh.mesh_dim_names}" if mesh.mesh_dim_names else ""
            _described[mesh] = f"{mesh.device_type} {mesh.mesh.tolist()}{names}"
    return _described[mesh]


def mesh_groups(mesh: Any) -> list[Any]:
    """This rank's groups. A rank outside the mesh has none."""
    return mesh.get_all_groups() if getattr(mesh, "_dim_group_names", None) else []


def tensor_parts(tensor: Any) -> dict[str, Any]:
    """What there is to a tensor's layout beyond a dense tensor's fields."""
    if is_dtensor(tensor):
        order = getattr(tensor._spec, "shard_order", None)
        return {"shard order": repr(order), "local tensor": tensor._local_tensor}
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return {name: getattr(tensor, name) for name in names} | {"context": context}
    if type(tensor).__module__.startswith("torch._subclasses"):  # fake: the rest is bookkeeping
        return {}
    parts = {} if type(tensor) in (Tensor, torch.nn.Parameter) else dict(vars(tensor))
    with modes_disabled():
        if tensor.is_nested:
            parts["sizes"] = tensor._nested_tensor_size().tolist()
            parts["strides"] = tensor._nested_tensor_strides().tolist()
            parts["offsets"] = tensor._nested_tensor_storage_offsets().tolist()
        elif tensor.layout is not torch.strided:
            parts["parts"] = inner_tensors(tensor)
            parts["coalesced"] = tensor.is_sparse and tensor.is_coalesced()
    return parts
