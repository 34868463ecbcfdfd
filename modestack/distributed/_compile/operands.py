"""A call inside a graph, and how its tensors are divided."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from modestack._torch import dtensor
from modestack._torch.autograd import base_of, is_view
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack._torch.graph_nodes import was_written
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.layout import Layout, memory_order, to_local
from modestack.distributed._base.origin import operator_name
from modestack.distributed._compile.collectives import summing_gradients

# For each dim of an operand, the result's dim that it runs along, or None if it is used whole.
DimMap = Sequence[int | None]


def require(condition: object, otherwise: str) -> None:
    """Every rank must decide alike, so `condition` may depend only on what is global."""
    if not condition:
        raise NotImplementedError(f"on_mesh runs this call outside the graph, since {otherwise}")


def layout_of(tensor: DTensor) -> Layout:
    """`Layout.of`, if the tensor may be in a graph."""
    spec, layout = dtensor.spec_of(tensor), Layout.of(tensor)
    require(layout.simple is layout, "a tensor is neither sharded nor replicated")
    require(spec.mesh.get_coordinate() is not None, "this rank is not on the mesh")
    # A compiler drops the work on an empty tensor, and might drop one rank's message with it.
    require(all(layout.last_spans), "a shard is empty")
    fits = tuple(map(int, dtensor.unwrap(tensor).shape)) == layout.local_shape
    require(fits, "a local tensor has not the shape of its shard")
    return layout


class Call:
    def __init__(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Any,
        may_send: bool,
    ) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.options = options  # what `rules` has read off the arguments
        self.may_send = may_send
        self.tensors: list[Tensor] = leaves((args, kwargs))
        self.layouts = [layout_of(t) if isinstance(t, DTensor) else None for t in self.tensors]
        meshes = [layout.mesh for layout in self.layouts if layout]
        self.mesh = meshes[0]
        require(all(mesh == self.mesh for mesh in meshes), "its tensors are on several meshes")

    def run(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        args, kwargs = replaced((self.args, self.kwargs), lambda _: next(remaining))
        return self.func(*args, **kwargs)

    @cached_property
    def _on_meta(self) -> tuple[list[Tensor], Any]:
        with without_dispatch_modes(), torch.no_grad():
            # Meta has no autocast, and so would refuse operands of two precisions.
            dummies = [
                torch.empty_strided(
                    [int(size) for size in t.shape],
                    [int(step) for step in t.stride()],
                    dtype=torch.float32 if t.is_floating_point() else t.dtype,
                    device="meta",
                )
                for t in self.tensors
            ]
            try:
                return dummies, self.run(dummies)
            except Exception as error:  # Eagerly, the user gets torch's own error, if there is one.
                raise NotImplementedError(f"{operator_name(self.func)} fails on meta") from error

    @property
    def expected(self) -> Any:
        """The result for the whole tensors, on meta."""
        return self._on_meta[1]

    @property
    def written(self) -> Tensor | None:
        dummy = self._on_meta[0][0]
        return self.tensors[0] if was_written(dummy) else None

    def result_layout(self, maps: Sequence[DimMap]) -> Layout:
        """Sharded wherever an operand is, if those agree."""
        dummies, out = self._on_meta
        require(isinstance(out, Tensor), "its result is not one tensor")
        # A view of a new tensor, as `F.linear` gives for a batch, shares memory with nothing.
        is_alias = is_view(out) and any(base_of(out) is dummy for dummy in dummies)
        require(not is_alias, "its result is a view of an operand")
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        for layout, dims in zip(self.layouts, maps, strict=True):
            for i, p in enumerate(layout.placements if layout else ()):
                if layout and isinstance(p, Shard):
                    to = dims[p.dim]
                    require(to is not None, "it works along a sharded dim")
                    assert to is not None
                    fits = out.shape[to] == layout.shape[p.dim]
                    require(fits and placements[i] in (Replicate(), Shard(to)), "shards must move")
                    placements[i] = Shard(to)
        return Layout.get(self.mesh, placements, out.shape, memory_order(out.stride()))

    def parts(self, maps: Sequence[DimMap], result: Layout) -> list[Tensor]:
        """What this rank needs of each tensor, for its part of `result`."""
        found = [
            _local_of(tensor, layout) if layout else tensor
            for tensor, layout in zip(self.tensors, self.layouts, strict=True)
        ]
        # A tensor that is whole along a dim of the mesh gets one term of its gradient on each rank.
        missing = [
            result.dividing - (layout.dividing if layout else frozenset())
            for layout in self.layouts
        ]
        for mesh_dims in dict.fromkeys(missing):
            places = [i for i, dims in enumerate(missing) if dims == mesh_dims]
            groups = [self.mesh.get_group(i) for i in sorted(mesh_dims) if self.mesh.size(i) > 1]
            shared = summing_gradients(tuple(groups), [found[i] for i in places])
            for i, tensor in zip(places, shared, strict=True):
                found[i] = tensor
        for i, (tensor, layout, dims) in enumerate(
            zip(self.tensors, self.layouts, maps, strict=True)
        ):
            for dim, to in enumerate(dims):
                if to is None or not result.mesh_dims(to):
                    continue
                if layout and layout.mesh_dims(dim):
                    require(layout.mesh_dims(dim) == result.mesh_dims(to), "shards must move")
                elif tensor.shape[dim] == result.shape[to]:
                    span = result.spans[to]
                    found[i] = found[i].narrow(dim, span.start, len(span))
                else:
                    require(tensor.shape[dim] == 1, "an operand is neither broadcast nor divided")
        return found


def _local_of(tensor: Tensor, layout: Layout) -> Tensor:
    """A shard of size 1 may have any stride, from which fake and real kernels infer other formats.

    A reshape in the order of memory gives it the usual one.
    """
    local = to_local(tensor, layout)
    if all(layout.local_shape[dim] > 1 for dim in layout.sharded_dims):
        return local
    dims = tuple(range(local.ndim))
    in_order = local.movedim(layout.order, dims)
    return in_order.reshape(in_order.shape).movedim(dims, layout.order)
