"""Finding out whether the ranks of a mesh hold the same thing."""

import hashlib
import inspect
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from modestack._torch import dtensor
from modestack._torch.disable import modes_disabled, without_torch_function
from modestack.distributed._base.groups import all_reduce
from modestack.distributed._base.layout import Layout

# What a rank tells the others. It travels as JSON.
Facts = dict[str, Any]

_BAD_ARGUMENTS = {error.__name__: error for error in (TypeError, IndexError, ValueError)}

# The DTensors that `check=True` has passed or made, by id.
_trusted: WeakValueDictionary[int, DTensor] = WeakValueDictionary()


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


@without_torch_function
def from_every_rank(mesh: DeviceMesh, describe: Callable[[], Facts]) -> dict[int, Facts]:
    """What `describe` returns on each global rank, in the order of the mesh.

    If it finds a bad argument on any rank, all of them raise, and none is left waiting.
    """
    with modes_disabled():
        ranks = mesh.mesh.flatten().tolist()
    if dist.get_rank() not in ranks:
        raise ValueError(f"rank {dist.get_rank()} is not part of {mesh}")
    try:
        text = json.dumps(describe(), default=operator.index)
    except tuple(_BAD_ARGUMENTS.values()) as error:
        kind = next(name for name, cls in _BAD_ARGUMENTS.items() if isinstance(error, cls))
        text = json.dumps({"error": (kind, str(error))})
    # Each rank fills its own row. Unlike a gather, a sum does not depend on the groups' order.
    (width,) = largest(mesh, [len(text)])
    table = torch.zeros(len(ranks), width, dtype=torch.uint8, device="cpu")
    row = bytearray(text.ljust(width).encode())
    table[ranks.index(dist.get_rank())] = torch.frombuffer(row, dtype=torch.uint8)
    all_reduce(table, [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1])
    found = {rank: json.loads(bytes(row)) for rank, row in zip(ranks, table.tolist(), strict=True)}
    for rank, facts in found.items():
        if "error" in facts:
            kind, message = facts["error"]
            raise _BAD_ARGUMENTS[kind](f"{message} (on rank {rank})")
    return found


def by_rank(found: dict[int, Facts], name: str) -> str:
    """Each value of one fact, with the first rank that has it."""
    first: dict[str, int] = {}
    for rank, facts in found.items():
        first.setdefault(str(facts[name]), rank)
    return ", ".join(f"rank {rank} has {name} {value}" for value, rank in first.items())


def require_alike(
    found: dict[int, Facts],
    what: str,
    *names: str,
    error: type[Exception] = ValueError,
    advice: str = "",
) -> None:
    first, *others = found.values()
    for name in names:
        if any(facts[name] != first[name] for facts in others):
            raise error(f"{what} differ between ranks: {by_rank(found, name)}. {advice}".rstrip())


def require_replicas_alike(
    mesh: DeviceMesh, placements: Sequence[Placement], local: Tensor, what: str
) -> None:
    if replicas := [dim for dim, placement in enumerate(placements) if placement.is_replicate()]:
        high, negated_low = largest(mesh, [mine := digest(local), -mine], replicas)
        if largest(mesh, [high != -negated_low])[0]:
            raise RuntimeError(f"{what} differs between ranks that are to be replicas")


def trust(tensor: DTensor) -> DTensor:
    _trusted[id(tensor)] = tensor
    return tensor


def is_trusted(tensor: DTensor) -> bool:
    """A single number counts as trusted, since one rank alone may read it."""
    return id(tensor) in _trusted or not dtensor.spec_of(tensor).shape


@without_torch_function
def check_distributed(tensor: DTensor, what: str) -> None:
    """Raises on every rank unless the ranks' parts are those of one and the same tensor."""
    layout, local = Layout.of(tensor), dtensor.unwrap(tensor)
    if is_trusted(tensor) or layout.mesh.get_coordinate() is None:
        return
    mine = {
        "shape": layout.shape,
        "dtype": str(local.dtype),
        "placements": str(layout.placements),
        "a part of shape": tuple(local.shape),
        "fits": layout.simple is not layout or local.shape == layout.local_shape,
    }
    found = from_every_rank(layout.mesh, lambda: mine)
    advice = (
        "DTensor.from_local assumes even shards, or with shape= those of torch.chunk. "
        "modestack.distributed.from_local takes slabs of any sizes."
    )
    parts = f"{what} is not one tensor. Its parts"
    require_alike(found, parts, "dtype", "placements", "shape", error=RuntimeError, advice=advice)
    if not all(facts["fits"] for facts in found.values()):
        sizes = by_rank(found, "a part of shape")
        raise RuntimeError(f"{parts} do not make a shape of {layout.shape}: {sizes}. {advice}")
    require_replicas_alike(layout.mesh, layout.placements, local, what)
    trust(tensor)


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
