"""Finding out whether the ranks of a mesh hold the same thing."""

import hashlib
import inspect
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from modestack.distributed._base.groups import all_reduce


def largest(mesh: DeviceMesh, numbers: list[int], dims: Sequence[int] | None = None) -> list[int]:
    """For each of `numbers`, the largest that any rank has along these `dims` of the mesh."""
    dims = range(mesh.ndim) if dims is None else dims
    groups = [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]
    message = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return all_reduce(message, groups, dist.ReduceOp.MAX).tolist()


def digest(tensor: Tensor) -> int:
    """62 bits that depend on a tensor's shape, dtype and values."""
    hashed = hashlib.blake2b(f"{tensor.shape}{tensor.dtype}".encode(), digest_size=8)
    if not tensor.is_meta:
        values = tensor.detach().to_dense()
        # Bytes, so that NaN equals itself. A bytearray takes them without needing NumPy.
        if values.numel():
            data = bytearray(values.nbytes)
            torch.frombuffer(data, dtype=values.dtype).view(values.shape).copy_(values)
            hashed.update(data)
    return int.from_bytes(hashed.digest()) >> 2


def disagreeing(mesh: DeviceMesh, tensors: list[Tensor]) -> Tensor | None:
    """The first of `tensors` that is not the same on every rank. All get the same answer."""
    digests = [digest(tensor) for tensor in tensors]
    extremes = largest(mesh, digests + [-d for d in digests])
    for i, tensor in enumerate(tensors):
        if extremes[i] != -extremes[len(tensors) + i]:
            return tensor
    return None


def name_in_model(tensor: Tensor) -> str | None:
    """A parameter's or buffer's name in the outermost running module that has it."""
    found, frame = None, inspect.currentframe()
    while frame is not None:
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(module, nn.Module):
            for name, member in (*module.named_parameters(), *module.named_buffers()):
                if member is tensor:
                    found = f"{type(module).__name__}.{name}"
        frame = frame.f_back
    return found
