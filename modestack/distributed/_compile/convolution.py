"""A convolution inside a graph, whose halos travel by one all-to-all for each sharded dim."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack.distributed._base.groups import misordered_dims
from modestack.distributed._base.layout import Axis, from_local, memory_order, to_local
from modestack.distributed._base.transfer import overlap
from modestack.distributed._compile.collectives import all_to_all, summing_gradients
from modestack.distributed._compile.operands import Call, require
from modestack.distributed._spatial.geometry import per_dim
from modestack.distributed._spatial.halo_exchange import section


def convolve(call: Call) -> DTensor:
    layout, out = call.layouts[0], call.expected
    require(len(call.args) >= 2 and not any(call.layouts[1:]), "a parameter is a DTensor")
    assert layout is not None
    x, weight = call.tensors[:2]
    require(x.ndim == weight.ndim and not layout.mesh_dims(1), "its channels are sharded")
    result = layout.resized(out.shape, memory_order(out.stride()))
    require(all(result.last_spans), "a shard is empty")
    local, parameters = to_local(x, layout), summing_gradients(layout.all_groups, call.tensors[1:])
    if not (cut := [dim for dim in layout.sharded_dims if dim >= 2]):
        return from_local(call.run([local, *parameters]), result)
    require(call.may_send and not misordered_dims(call.mesh), "it sends halos")
    stride, padding, dilation, groups = call.options
    stride, dilation = per_dim(stride, x.ndim - 2), per_dim(dilation, x.ndim - 2)
    extents = [d * (int(k) - 1) + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    if padding == "same":
        require(all(extent % 2 for extent in extents), "its padding is lopsided")
        padding = [extent // 2 for extent in extents]
    padding = per_dim(0 if padding == "valid" else padding, x.ndim - 2)
    for dim in cut:
        require(len(layout.mesh_dims(dim)) == 1, "several dims of the mesh divide one of its own")
        step, extent, before = stride[dim - 2], extents[dim - 2], padding[dim - 2]
        needs = [
            range(span.start * step - before, span[-1] * step - before + extent)
            for span in result.axis(dim).spans
        ]
        local, padding[dim - 2] = _window(local, dim, layout.axis(dim), needs), 0
    bias = parameters[1] if len(parameters) > 1 else None
    local = call.func(local, parameters[0], bias, stride, padding, dilation, groups)
    return from_local(local, result)


def _window(local: Tensor, dim: int, axis: Axis, needs: Sequence[range]) -> Tensor:
    """The range of `dim` that this rank needs, with zeros beyond the ends of the whole."""
    require(all(map(overlap, needs, axis.spans)), "some rank needs nothing of its own shard")
    held, need = axis.spans[axis.me], needs[axis.me]

    def piece(span: range) -> Tensor:
        return section(local, dim, span, held.start)

    sends = [overlap(theirs, held) for theirs in needs]
    receives = [overlap(need, theirs) for theirs in axis.spans]
    own, whole = sends[axis.me], range(axis.spans[-1].stop)
    if all(overlap(n, whole) == overlap(n, s) for n, s in zip(needs, axis.spans, strict=True)):
        window = piece(own)
    else:
        # Each rank sends itself one row of its own. A rank that made no use of what it received,
        # forward or backward, might have the collective compiled away while the others wait in it.
        sends[axis.me] = receives[axis.me] = own[:1]
        sent = torch.cat([piece(span) for span in sends if span], dim).movedim(dim, 0)
        counts = [[len(span) for span in spans] for spans in (receives, sends)]
        received = all_to_all(sent, counts[0], counts[1], axis.group).movedim(0, dim)
        split = sum(counts[0][: axis.me + 1])
        head, tail = received.split([split, received.shape[dim] - split], dim)
        window = torch.cat([head, piece(own[1:]), tail], dim)
    ends = max(-need.start, 0), max(need.stop - whole.stop, 0)
    return F.pad(window, (0, 0) * (local.ndim - dim - 1) + ends)
