"""Views that leave the shards where they are.

They are left to DTensor, since only then does a compiler know that a write to one changes another.
"""

import itertools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from modestack._torch.graph_nodes import in_fake_run
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.origin import operator_name
from modestack.distributed._compile.operands import Call, layout_of, require


def view(call: Call) -> Any:
    source, name = _source(call), operator_name(call.func)
    if name == "__getitem__":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        is_basic = all(i is None or i is ... or type(i) in (int, slice) for i in index)
        require(is_basic, "its index is a list")
    if not in_fake_run():
        return call.run(call.tensors)
    try:
        result = call.run(call.tensors)
    except Exception as error:
        raise NotImplementedError("DTensor has no rule for this view") from error
    require(isinstance(result, DTensor), "its result is no DTensor")
    require(result.device == call.tensors[0].device, "it changes the device")
    target = layout_of(result)
    for i, (was, now) in enumerate(zip(source.placements, target.placements, strict=True)):
        if not isinstance(was, Shard) or not isinstance(now, Shard):
            require(was == now, "shards must move")
            continue
        # Merging a dim with those after it, or splitting it, keeps only even shards in place.
        sizes = source.shape[was.dim], target.shape[now.dim]
        is_even = not any(size % call.mesh.size(i) for size in sizes)
        reshapes = name in ("view", "reshape", "flatten", "unflatten")
        alone = len(source.mesh_dims(was.dim)) == 1
        require(sizes[0] == sizes[1] or (reshapes and is_even and alone), "shards must move")
    return result


def pieces(call: Call) -> tuple[Tensor, ...]:
    """As slices, since for a piece that is not used torch's backward would join regular zeros."""
    source, x = _source(call), call.tensors[0]
    sizes, dim = call.expected, call.options[0] % x.ndim
    require(not source.mesh_dims(dim), "it works along a sharded dim")
    if operator_name(call.func) == "unbind":
        return tuple(x.select(dim, i) for i in range(len(sizes)))
    lengths = [piece.shape[dim] for piece in sizes]
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(x.narrow(dim, start, n) for start, n in zip(starts, lengths, strict=False))


def _source(call: Call) -> Layout:
    require(len(call.tensors) == 1 and call.args, "it has several tensors")
    assert call.layouts[0] is not None
    return call.layouts[0]
