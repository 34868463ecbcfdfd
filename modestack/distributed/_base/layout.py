"""Which rank holds which part of a tensor, and moving between a DTensor and its local part.

torch's `from_local` has a backward that autograd cannot differentiate, and both it and `to_local`
work out the geometry on every call. The pair here are each other's backward, and share a cached
`Layout`.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from typing_extensions import override

from modestack._torch import autograd, dtensor
from modestack._torch.disable import modes_disabled, without_torch_function
from modestack._torch.sharding_prop import placed
from modestack._torch.tensor_state import is_zero_tensor
from modestack.distributed._base import regions
from modestack.distributed._base.collectives import redistribute
from modestack.distributed._base.groups import default_group
from modestack.distributed._base.messages import Peers


@dataclass(frozen=True)
class Axis(Peers):
    """The ranks among which one dim of a tensor is divided, in the order of their parts."""

    spans: tuple[range, ...]  # the indices that each one holds; the last ones may be empty


class Layout:
    """A tensor's whole shape, the order of its dims in memory, and how it is laid over a mesh.

    Get one from `Layout.of` or `Layout.get`. Both are cached, so a layout is cheap to obtain and
    can key other caches by identity. Treat it as immutable.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        placements: tuple[Placement, ...],
        shape: tuple[int, ...],
        order: tuple[int, ...],
    ) -> None:
        self.mesh = mesh
        self.placements = placements
        self.shape = shape
        self.order = order  # outermost in memory first
        self._specs: dict[torch.dtype, dtensor.Spec] = {}

    @staticmethod
    def of(tensor: DTensor) -> Layout:
        spec = dtensor.spec_of(tensor)
        try:
            return Layout.get(spec.mesh, spec.placements, spec.shape, memory_order(spec.stride))
        except TypeError:  # A compiler's sizes may be symbols. `int` guards its graph on them.
            shape, stride = tuple(map(int, spec.shape)), tuple(map(int, spec.stride))
            return Layout.get(spec.mesh, spec.placements, shape, memory_order(stride))

    @staticmethod
    def get(
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        shape: Sequence[int],
        order: Sequence[int] | None = None,
    ) -> Layout:
        order = range(len(shape)) if order is None else order
        return _layout(id(mesh), mesh, tuple(placements), tuple(shape), tuple(order))

    def resized(self, shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
        """The same placements for another shape, by default in the same memory order."""
        if order is None and len(shape) == len(self.shape):
            order = self.order
        return Layout.get(self.mesh, self.placements, shape, order)

    def placed(self, placements: Sequence[Placement]) -> Layout:
        return Layout.get(self.mesh, placements, self.shape, self.order)

    def after_reducing(self, dims: Container[int], keepdim: bool) -> Layout:
        """The layout of a reduction's result, once the ranks have combined their shares."""
        kept = [dim for dim in range(len(self.shape)) if keepdim or dim not in dims]
        placements = [
            Shard(kept.index(p.dim)) if isinstance(p, Shard) and p.dim not in dims else Replicate()
            for p in self.placements
        ]
        return Layout.get(self.mesh, placements, [1 if d in dims else self.shape[d] for d in kept])

    @cached_property
    def simple(self) -> Layout:
        """This layout with only `Shard` and `Replicate`: anything else becomes `Replicate`."""
        return self.placed([p if type(p) is Shard else Replicate() for p in self.placements])

    @cached_property
    def replicated(self) -> Layout:
        """This layout, replicated everywhere."""
        return self.placed([Replicate()] * len(self.placements))

    @cached_property
    def sharded_dims(self) -> tuple[int, ...]:
        """The tensor's dims that are sharded, in ascending order."""
        return tuple(dim for dim in range(len(self.shape)) if self.mesh_dims(dim))

    @cached_property
    def dividing(self) -> frozenset[int]:
        """The mesh's dims that divide the tensor."""
        return frozenset(self.mesh_dims(*self.sharded_dims))

    def sharded_apart_from(self, *dims: int) -> Layout | None:
        """This layout with the shards of `dims` on the dims that divide most evenly, if any can."""
        placements, largest = (
            list(self.placements),
            [*map(len, self.spans_at([0] * self.mesh.ndim))],
        )
        for i in self.mesh_dims(*dims):
            parts = {
                dim: -(-size // self.mesh.size(i))
                for dim, size in enumerate(largest)
                if dim not in dims and size > 1
            }
            if not parts:
                return None
            dim = min(parts, key=lambda dim: parts[dim] / largest[dim])
            placements[i], largest[dim] = Shard(dim), parts[dim]
        return self.placed(placements)

    def mesh_dims(self, *dims: int) -> tuple[int, ...]:
        """The mesh's dims that divide any of these dims of the tensor."""
        return tuple(i for i, p in enumerate(self.placements) if type(p) is Shard and p.dim in dims)

    def groups(self, *dims: int) -> tuple[dist.ProcessGroup, ...]:
        """The groups to sum over, one after another, to cover all parts of these dims."""
        mesh = self.mesh
        return tuple(mesh.get_group(i) for i in self.mesh_dims(*dims) if mesh.size(i) > 1)

    @cached_property
    def all_groups(self) -> tuple[dist.ProcessGroup, ...]:
        """The groups to sum over to cover the whole tensor."""
        return self.groups(*self.sharded_dims)

    @cached_property
    def spans(self) -> tuple[range, ...]:
        """For each dim, the indices that this rank holds."""
        return self.spans_at(self._coordinate)

    @cached_property
    def last_spans(self) -> tuple[range, ...]:
        """Those of the mesh's last rank, which are the shortest."""
        return self.spans_at([size - 1 for size in self.mesh.shape])

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    def axis(self, dim: int) -> Axis:
        """The ranks whose parts differ from this rank's only along `dim`."""
        peers, coordinates = self.peers(self.mesh_dims(dim))
        return Axis(**vars(peers), spans=tuple(self._span(dim, at) for at in coordinates))

    def peers(self, mesh_dims: Sequence[int]) -> tuple[Peers, list[tuple[int, ...]]]:
        """The ranks that differ from this one only along `mesh_dims`, and their coordinates."""
        choices = [
            range(self.mesh.size(i)) if i in mesh_dims else [here]
            for i, here in enumerate(self._coordinate)
        ]
        coordinates = list(itertools.product(*choices))
        with modes_disabled():  # A checkpoint must not count more operators in the first step.
            ranks = tuple(int(self.mesh.mesh[at]) for at in coordinates)
        # A mesh has no group that spans several of its dims, but the default group does.
        group = self.mesh.get_group(mesh_dims[0]) if len(mesh_dims) == 1 else default_group()
        on_whole_group = len(mesh_dims) == 1 or self.mesh.size() == group.size()
        return Peers(ranks, coordinates.index(self._coordinate), group, on_whole_group), coordinates

    def spans_at(self, coordinate: Sequence[int]) -> tuple[range, ...]:
        """For each dim, the indices that the rank at this place on the mesh holds."""
        return tuple(self._span(dim, coordinate) for dim in range(len(self.shape)))

    def empty(self, like: Tensor) -> Tensor:
        """An unfilled local tensor, with the dtype and device of the regular tensor `like`."""
        return like.new_empty_strided(self.local_shape, self._local_stride)

    def can_reshard(self, source: Layout) -> bool:
        """Whether `source` is sharded, and every dim of the mesh that divides it divides this."""
        are_simple = source.simple is source and self.simple is self
        return are_simple and frozenset() < source.dividing <= self.dividing

    def resharded(self, local: Tensor, source: Layout) -> Tensor:
        """This rank's part of the tensor whose part under `source` is `local`. Never a view."""
        return regions.between(source, self).into(self.empty(local), local)

    def wrap(self, local: Tensor) -> DTensor:
        """The DTensor whose part on this rank is `local`. Autograd does not record this."""
        if local.shape != self.local_shape:
            raise RuntimeError(
                f"this rank's part of a {self.shape} tensor placed as {self.placements} has shape "
                f"{self.local_shape}, not {tuple(local.shape)}"
            )
        # The dispatcher would not see it inside a DTensor, and a kernel would read a null pointer.
        if is_zero_tensor(local):
            local = self.empty(local).zero_()
        # DTensor decides from the whole's strides whether a view is possible, and then takes it
        # of the part, so the two must be in one order.
        if local.stride() != self._local_stride and not local.permute(self.order).is_contiguous():
            stride = local.stride()
            if self.replicated is self and 0 not in stride and memory_order(stride) == self.order:
                # A slice of a regular tensor, which the call may write to.
                spec = dtensor.make_spec(
                    self.mesh, self.placements, self.shape, stride, local.dtype
                )
                return dtensor.wrap(local, spec)
            local = self.empty(local).copy_(local)
        dtype = local.dtype
        if dtype not in self._specs:
            stride = dense_stride(self.shape, self.order)
            self._specs[dtype] = dtensor.make_spec(
                self.mesh, self.placements, self.shape, stride, dtype
            )
        return dtensor.wrap(local, self._specs[dtype])

    def unwrap(self, tensor: Tensor) -> Tensor:
        """This rank's part of `tensor`, however that is placed now, with no autograd history."""
        if not isinstance(tensor, DTensor):
            return tensor[tuple(slice(span.start, span.stop) for span in self.spans)].detach()
        spec = dtensor.spec_of(tensor)
        if spec.placements == self.placements:
            return dtensor.alias(tensor)
        if self.can_reshard(source := Layout.of(tensor)):  # On cpu, DTensor would gather for this.
            return self.resharded(dtensor.alias(tensor), source)
        return redistribute(dtensor.alias(tensor), spec, placed(spec, self.placements))

    @cached_property
    def _local_stride(self) -> tuple[int, ...]:
        return dense_stride(self.local_shape, self.order)

    @cached_property
    def _coordinate(self) -> tuple[int, ...]:
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"rank {dist.get_rank()} is not part of {self.mesh}")
        return tuple(coordinate)

    def _span(self, dim: int, coordinate: Sequence[int]) -> range:
        """DTensor divides as `torch.chunk` does, by each of the mesh's dims in turn."""
        span = range(self.shape[dim])
        for i in self.mesh_dims(dim):
            size = -(-len(span) // self.mesh.size(i))
            span = span[coordinate[i] * size : (coordinate[i] + 1) * size]
        return span


@lru_cache(maxsize=4096)
def _layout(
    mesh_id: int,  # Meshes that compare equal may have different process groups.
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: tuple[int, ...],
    order: tuple[int, ...],
) -> Layout:
    return Layout(mesh, placements, shape, order)


@lru_cache(maxsize=4096)
def memory_order(stride: tuple[int, ...]) -> tuple[int, ...]:
    """The dims from outermost to innermost. An expanded tensor counts as contiguous."""
    dims = range(len(stride))
    return tuple(dims if 0 in stride else sorted(dims, key=lambda dim: -stride[dim]))


def dense_stride(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    stride, step = [0] * len(shape), 1
    for dim in reversed(order):
        stride[dim] = step
        step *= max(shape[dim], 1)
    return tuple(stride)


@without_torch_function
def to_local(tensor: Tensor, layout: Layout) -> Tensor:
    """This rank's part of `tensor` under `layout`, redistributing if it is placed otherwise.

    A regular tensor counts as replicated, and gets a regular gradient. The result may share
    memory with `tensor`.
    """
    if not autograd.may_be_differentiated(tensor):
        return layout.unwrap(tensor)
    return cast(Tensor, _ToLocal.apply(tensor, layout))


@without_torch_function
def from_local(local: Tensor, layout: Layout) -> DTensor:
    """The DTensor whose part on this rank is `local`, with which it may share memory.

    Its gradient, wherever it arrives, is redistributed to `layout.simple`.
    """
    if not autograd.may_be_differentiated(local):
        return layout.wrap(local.detach())
    return cast(DTensor, _FromLocal.apply(local, layout))


def placed_as(tensor: Tensor, layout: Layout) -> DTensor:
    """The same values under `layout`. A regular tensor counts as replicated."""
    return from_local(to_local(tensor, layout), layout)


def layout_on(mesh: DeviceMesh, tensor: Tensor) -> Layout:
    """A regular tensor counts as replicated."""
    if isinstance(tensor, DTensor):
        return Layout.of(tensor)
    return Layout.get(mesh, [Replicate()] * mesh.ndim, tensor.shape, memory_order(tensor.stride()))


def as_replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """A regular tensor as a DTensor. Its gradient comes back as a regular tensor, summed."""
    return from_local(tensor, layout_on(mesh, tensor))


def as_regular(tensor: Tensor) -> Tensor:
    """The whole of a tensor, on every rank."""
    return to_local(tensor, Layout.of(tensor).replicated) if isinstance(tensor, DTensor) else tensor


class _ToLocal(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout.simple
        ctx.was_regular = not isinstance(tensor, DTensor)
        ctx.given = Layout.of(tensor) if isinstance(tensor, DTensor) else layout
        return layout.unwrap(tensor)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # A missing gradient arrives as zeros: it may be missing on this rank alone.
        grad = from_local(grad, ctx.layout)
        if ctx.was_regular:
            return to_local(grad, ctx.layout.replicated), None
        # Autograd may add this to other gradients of the tensor, which are sharded as that is.
        if ctx.given.placements != ctx.layout.placements and ctx.given.can_reshard(ctx.layout):
            grad = placed_as(grad, ctx.given)
        return grad, None


class _FromLocal(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, local: Tensor, layout: Layout) -> DTensor:
        ctx.set_materialize_grads(False)
        ctx.layout = layout.simple
        return layout.wrap(local.detach())

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else to_local(grad, ctx.layout), None
