"""Making a DTensor of what every rank has, what one rank has, or what none could hold."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

import modestack as ms
from modestack._torch.autograd import next_node_number
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import compiler_disable
from modestack.distributed._base import layout as layouts
from modestack.distributed._base.layout import Layout, memory_order, to_local
from modestack.distributed._base.origin import Origin, attributed_to, label_nodes
from modestack.distributed._base.rank_checks import (
    Facts,
    by_rank,
    check_distributed,
    digest,
    from_every_rank,
    require_alike,
    require_replicas_alike,
    trust,
)
from modestack.distributed._base.transfer import Block, Box, Transfer, move, sizes_of
from modestack.distributed._ops.mesh_mode import MeshMode

Dims = int | tuple[int | None, ...] | None


@compiler_disable
@without_torch_function
def shard(tensor: Tensor | None, dim: Dims, *, src: int | None = None) -> DTensor:
    """Keeps this rank's part of `tensor`, which is whole and the same on every rank.

    The mesh is that of the innermost `on_mesh`. On a mesh of several dims, give a tuple with one
    of the tensor's dims for each, or None to replicate along that one. Parts are divided as by
    `torch.chunk`, so the last may be short or empty. The part is a copy, on the mesh's device.
    No message is sent, except that a `tensor` that requires a gradient gets the whole of it, and
    that under `check=True` the ranks compare their arguments.

    With `src`, a global rank as in `torch.distributed.scatter`, only that rank needs the tensor.
    The others pass None, and are sent their parts. A gradient goes back to `src` alone.
    """
    mode = _innermost_block("shard")
    mesh, first_node = mode.mesh, next_node_number()
    with attributed_to(origin := Origin("shard", strict=mode.strict, may_gather=True)):
        if src is not None:
            local, layout = _scattered(mesh, tensor, dim, src)
        else:
            if mode.check:
                _check_whole(mesh, tensor, dim)
            tensor = _as_tensor(tensor, mesh)
            placements = _placements(mesh, dim, tensor.ndim)
            layout = Layout.get(mesh, placements, tensor.shape, memory_order(tensor.stride()))
            local = to_local(tensor, layout)
    result = layouts.from_local(_on_device(local, mesh, copy=src is None), layout)
    label_nodes([result], first_node, origin)
    return trust(result) if mode.check else result


@compiler_disable
@without_torch_function
def local_slices(shape: Sequence[int], dim: Dims) -> tuple[slice, ...]:
    """The index of this rank's part of a tensor of this shape, if `shard` divided it along `dim`.

    There is a slice for every dim. Read that part of a file, and give it to `from_local`, which
    then has no data to move. The mesh is that of the innermost `on_mesh`. No message is sent.
    """
    mesh = _innermost_block("local_slices").mesh
    sizes = tuple(map(operator.index, shape))
    if any(size < 0 for size in sizes):
        raise ValueError(f"a shape cannot have a negative size: {sizes}")
    spans = Layout.get(mesh, _placements(mesh, dim, len(sizes)), sizes).spans
    return tuple(slice(span.start, span.stop) for span in spans)


@compiler_disable
@without_torch_function
def from_local(slab: Tensor, dim: Dims) -> DTensor:
    """The DTensor that is the ranks' slabs, joined along `dim` in the order of the mesh.

    The mesh is that of the innermost `on_mesh`, and `dim` is as for `shard`. Ranks that are to be
    replicas give the same slab. Slabs may have any size along `dim`, zero included. The ranks tell
    each other their shapes, and then neighbours send what it takes to end up with `shard`'s parts.
    If the slabs differ in another dim, in dtype or in `requires_grad`, every rank raises
    ValueError. The part is a copy, on the mesh's device, and each slab gets its own gradient.
    """
    mode = _innermost_block("from_local")
    mesh, first_node = mode.mesh, next_node_number()

    def describe() -> Facts:
        if isinstance(slab, DTensor):
            raise TypeError("a slab must be a regular tensor, not a DTensor")
        return _facts_of(_as_tensor(slab, mesh), mesh, dim)

    with attributed_to(origin := Origin("from_local")):
        slabs = from_every_rank(mesh, describe)
        require_alike(slabs, "from_local's slabs", "dim", "dtype", "requires_grad", "meta")
        layout, boxes = _joined(mesh, _placements(mesh, dim, slab.ndim), slabs)
        if mode.check:
            require_replicas_alike(mesh, layout.placements, slab, "from_local's slab")
        if all(box == layout.spans_at(at) for at, box in boxes.items()):
            local = _on_device(slab, mesh, copy=True)
        else:
            local = _moved(_on_device(slab, mesh), boxes, layout, sorted(layout.dividing))
    result = layouts.from_local(local, layout)
    label_nodes([result], first_node, origin)
    return trust(result) if mode.check else result


def wrap_dim(dim: int, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(f"dim {dim} is out of range for a tensor of {ndim} dims")
    return operator.index(dim) % ndim


def _innermost_block(name: str) -> MeshMode:
    mode = ms.find(MeshMode)
    if mode is None:
        raise RuntimeError(f"{name} needs a mesh: call it inside `with on_mesh(mesh):`")
    return mode


def _as_tensor(tensor: object, mesh: DeviceMesh) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
        raise ValueError(f"shard cannot move a DTensor from {tensor.device_mesh} to {mesh}")
    return tensor


def _placements(mesh: DeviceMesh, dim: Dims, ndim: int) -> list[Placement]:
    dims = dim if isinstance(dim, tuple | list) else (dim,)
    if len(dims) != mesh.ndim:
        raise ValueError(
            f"expected one dim (or None) for each of the mesh's {mesh.ndim} dims, not {dim!r}"
        )
    return [Replicate() if d is None else Shard(wrap_dim(d, ndim)) for d in dims]


def _on_device(local: Tensor, mesh: DeviceMesh, copy: bool = False) -> Tensor:
    keep = local.is_meta or local.device.type == mesh.device_type
    return local.to(local.device if keep else mesh.device_type, copy=copy)


def _facts_of(tensor: Tensor, mesh: DeviceMesh, dim: Dims) -> Facts:
    return {
        "dim": [getattr(p, "dim", None) for p in _placements(mesh, dim, tensor.ndim)],
        "shape": list(tensor.shape),
        "order": memory_order(tensor.stride()),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": tensor.device.type,
        "meta": tensor.is_meta,
        "requires_grad": tensor.requires_grad and torch.is_grad_enabled(),
    }


def _check_whole(mesh: DeviceMesh, tensor: object, dim: Dims) -> None:
    def describe() -> Facts:
        whole = _as_tensor(tensor, mesh)
        values = None if isinstance(whole, DTensor) else digest(whole)
        return {**_facts_of(whole, mesh, dim), "values": values}

    found = from_every_rank(mesh, describe)
    advice = "To join parts that differ by rank, use from_local. To send one rank's, pass src=."
    names = "shape", "dtype", "dim", "requires_grad", "values"
    require_alike(found, "shard's arguments", *names, error=RuntimeError, advice=advice)
    if isinstance(tensor, DTensor):
        check_distributed(tensor, "The DTensor given to shard")


def _scattered(mesh: DeviceMesh, tensor: Any, dim: Dims, src: int) -> tuple[Tensor, Layout]:
    is_source = dist.get_rank() == src

    def describe() -> Facts:
        if is_source and isinstance(tensor, DTensor):
            raise TypeError("shard takes a regular tensor from src, not a DTensor")
        facts = _facts_of(_as_tensor(tensor, mesh), mesh, dim) if is_source else {}
        return {**facts, "src": operator.index(src), "given": dim}

    found = from_every_rank(mesh, describe)
    require_alike(found, "shard's arguments", "src")
    if src not in found:
        raise ValueError(f"src is a global rank, and {src} is not among the mesh's {list(found)}")
    whole = found[src]
    # Every rank reads every rank's `dim`, so that a bad one raises on all of them.
    for facts in found.values():
        facts["dim"] = _placements(mesh, facts["given"], len(whole["shape"]))
    require_alike(found, "shard's arguments", "dim")
    layout = Layout.get(mesh, whole["dim"], whole["shape"], whole["order"])
    nothing = (range(0),) * len(layout.shape)
    if not is_source:
        # Parts travel from where the tensor is, since it may be too large for the accelerator.
        dtype, learns = getattr(torch, whole["dtype"]), whole["requires_grad"]
        tensor = torch.zeros(
            sizes_of(nothing), dtype=dtype, device=whole["device"], requires_grad=learns
        )
    everything = tuple(map(range, layout.shape))
    boxes = {
        at: everything if rank == src else None
        for rank, at in zip(found, _coordinates(mesh), strict=True)
    }
    local = _moved(tensor, boxes, layout, range(mesh.ndim))
    # Replicas each have the whole of a part's gradient, and the way back adds up what it is given.
    here = mesh.get_coordinate() or ()
    if local.requires_grad and any(i for d, i in enumerate(here) if d not in layout.dividing):
        local.register_hook(lambda grad: grad.clone().zero_())
    return local, layout


def _coordinates(mesh: DeviceMesh) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, mesh.shape)))


def _joined(
    mesh: DeviceMesh, placements: list[Placement], slabs: dict[int, Facts]
) -> tuple[Layout, dict[tuple[int, ...], Box]]:
    """The layout of the whole, and where in it the slab at each of the mesh's coordinates lies."""
    shapes = dict(zip(_coordinates(mesh), (slab["shape"] for slab in slabs.values()), strict=True))
    misfit = f"from_local's slabs do not fit together as {tuple(placements)}: "
    misfit += by_rank(slabs, "shape")
    if len(set(map(len, shapes.values()))) > 1:
        raise ValueError(misfit)
    largest = max(slabs.values(), key=lambda slab: torch.Size(slab["shape"]).numel())
    boxes: dict[tuple[int, ...], Box] = dict.fromkeys(shapes, ())
    whole = []
    for dim in range(len(largest["shape"])):
        # Ranks that agree along the mesh's dims that divide this one hold the same span of it.
        dividing = [i for i, placement in enumerate(placements) if placement == Shard(dim)]
        spans: dict[tuple[int, ...], range] = {}
        end = 0
        for at, shape in shapes.items():
            span = spans.setdefault(tuple(at[i] for i in dividing), range(end, end + shape[dim]))
            if len(span) != shape[dim]:
                raise ValueError(misfit)
            boxes[at] += (span,)
            end = max(end, span.stop)
        whole.append(end)
    return Layout.get(mesh, placements, whole, largest["order"]), boxes


def _moved(
    local: Tensor,
    boxes: Mapping[tuple[int, ...], Box | None],
    layout: Layout,
    mesh_dims: Sequence[int],
) -> Tensor:
    """This rank's part under `layout`, from ranks along `mesh_dims` that hold these boxes."""

    def blocks(box: Box | None) -> list[Block]:
        return [] if box is None else [Block(box, tuple(map(range, sizes_of(box))))]

    peers, coordinates = layout.peers(mesh_dims)
    held = [blocks(boxes[at]) for at in coordinates]
    wanted = [blocks(layout.spans_at(at)) for at in coordinates]
    return move(local, Transfer(peers, held, wanted, (tuple(local.shape), layout.local_shape)))
