"""What the rules are given, and how they return a view."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout, dense_stride, memory_order
from modestack.distributed._fallback.gathered_views import Fill, is_expanded, link_copy


class Move(NamedTuple):
    """What a rule knows of a call, beside its arguments."""

    mesh: DeviceMesh
    expected: Any  # one process's results, on meta
    source: Layout | None  # in backward, the layout of the tensor whose gradient is being found
    dividing: frozenset[int]  # the mesh's dims that divide any operand

    def placements_for(self, shape: Sequence[int]) -> tuple[Placement, ...] | None:
        """Those of a result of this shape, if it is the gradient of a sharded tensor."""
        source = self.source
        fits = source and source.shape == tuple(shape) and self.dividing <= source.dividing
        return source.placements if source and fits else None


# It takes a `Move` and the operator's arguments, whose DTensors are only sharded and replicated.
# It may return NotImplemented, before it has sent anything.
Rule = Callable[..., Any]

# An operator in terms of others, which the fallback then runs. It takes only the arguments, and may
# return NotImplemented before it has written anything.
Rewrite = Callable[..., Any]


def in_place(rewrite: Rewrite, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The in-place form of a rewrite."""
    result = rewrite(x, *args, **kwargs)
    fits = result is not NotImplemented and (result.shape, result.dtype) == (x.shape, x.dtype)
    return x.copy_(result) if fits else NotImplemented


def layout_like(expected: Tensor, layout: Layout, placements: Sequence[Placement]) -> Layout:
    return Layout.get(layout.mesh, placements, expected.shape, memory_order(expected.stride()))


def renumbered(layout: Layout, change: Callable[[int], int | None]) -> list[Placement]:
    """The placements after each sharded dim has become `change(dim)`, or for None has gone."""
    dims = [change(p.dim) if isinstance(p, Shard) else None for p in layout.placements]
    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def as_view(local: Tensor, expected: Tensor, layout: Layout) -> DTensor:
    """The DTensor around `local`, with the strides that one process's view has.

    By these `contiguous` and `reshape` decide whether to copy, and so what a later write reaches.
    """
    shape, stride = layout.shape, expected.stride()
    return dtensor.wrap(
        local, dtensor.make_spec(layout.mesh, layout.placements, shape, stride, local.dtype)
    )


def moved_copy(
    x: DTensor, shape: Sequence[int], stride: Sequence[int], refresh: Fill, write_back: Fill | None
) -> Tensor:
    """A new local tensor that `refresh` fills from that of `x`, now and after each write to it.

    It allows any further view that a tensor with these strides does.
    """
    source, spec = dtensor.unwrap(x), dtensor.spec_of(x)
    order = sorted(range(len(shape)), key=lambda dim: (stride[dim] != 0, -stride[dim]))
    copy = source.new_empty_strided(shape, dense_stride(shape, order))
    refresh(copy, source)
    link_copy(copy, source, spec.mesh, refresh, None if is_expanded(spec) else write_back)
    return copy
