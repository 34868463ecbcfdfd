"""Calls whose result on a rank is torch's own function of that rank's parts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack.distributed._base.layout import from_local, to_local
from modestack.distributed._base.origin import operator_name
from modestack.distributed._compile.collectives import summed
from modestack.distributed._compile.operands import Call, DimMap, require


def pointwise(call: Call) -> Tensor:
    out, shapes = call.expected, [tuple(map(int, tensor.shape)) for tensor in call.tensors]
    # `max` is tagged as pointwise for one of its overloads.
    is_pointwise = isinstance(out, Tensor) and out.shape == torch.broadcast_shapes(*shapes)
    require(is_pointwise, "it is not pointwise")
    maps = [_broadcast(tensor, out) for tensor in call.tensors]
    if (target := call.written) is None:
        return _run(call, maps)
    result, own = call.result_layout(maps), call.layouts[0]
    require(own and own.placements == result.placements, "shards must move")
    first, *others = call.parts(maps, result)
    # Autograd has to record the write on the DTensor.
    return target.copy_(from_local(call.run([first.clone(), *others]), result))


def along(call: Call) -> DTensor:
    """The first argument may be a list, as for `cat`. Any other tensor is a parameter."""
    first = call.args[0] if call.args else None
    require(isinstance(first, Tensor | list | tuple), "its input is given by keyword")
    count, ndim = 1 if isinstance(first, Tensor) else len(call.args[0]), call.tensors[0].ndim
    require(ndim and all(t.ndim == ndim for t in call.tensors[:count]), "its inputs' dims differ")
    used = {dim % ndim for dim in call.options}
    kept = [None if dim in used else dim for dim in range(ndim)]
    return _run(call, [kept] * count + [[None] * t.ndim for t in call.tensors[count:]])


def batch_norm(call: Call) -> DTensor:
    """Its backward misreads a gradient whose dim of size 1 has an odd stride, as a view's may."""
    if (layout := call.layouts[0]) and torch.is_grad_enabled():
        sizes = [len(layout.last_spans[dim]) for dim in layout.sharded_dims]
        require(1 not in sizes, "a shard has size 1")
    return along(call)


def reduction(call: Call) -> DTensor:
    (x,), (layout,) = call.tensors, call.layouts
    require(x.ndim and isinstance(call.expected, Tensor), "it reduces a scalar")
    assert layout is not None
    used = {dim % x.ndim for dim in call.options}
    keeps = call.expected.ndim == x.ndim
    to = [
        None if d in used else d if keeps else d - sum(u < d for u in used) for d in range(x.ndim)
    ]
    name = operator_name(call.func)
    is_sum = name in ("sum", "mean") and x.is_floating_point() and "dtype" not in call.kwargs
    if not (layout.mesh_dims(*used) and call.may_send and is_sum):
        return _run(call, [to])
    local = to_local(x, layout)
    wide = torch.promote_types(x.dtype, torch.float32)
    total = summed(layout.groups(*used), local.sum(sorted(used), keeps, dtype=wide))
    if name == "mean":
        total = total / math.prod(layout.shape[dim] for dim in used)
    dtype = call.run([local.detach()]).dtype  # Autocast has its say in this.
    return from_local(total.to(dtype), layout.after_reducing(used, keeps))


def product(call: Call) -> DTensor:
    require(len(call.args) == 2 and not call.kwargs, "an operand is given by keyword")
    (left, right), out = call.tensors, call.expected
    require(min(left.ndim, right.ndim) >= 2, "an operand is a vector")
    *right_batch, _, column = _broadcast(right, out)
    return _run(call, [[*_broadcast(left, out)[:-1], None], [*right_batch, None, column]])


def attention(call: Call) -> DTensor:
    return _run(call, [[*_broadcast(t, call.expected)[:-2], None, None] for t in call.tensors])


def _broadcast(tensor: Tensor, out: Tensor) -> range:
    return range(out.ndim - tensor.ndim, out.ndim)


def _run(call: Call, maps: Sequence[DimMap]) -> DTensor:
    result = call.result_layout(maps)
    parts = call.parts(maps, result)
    local = call.run(parts)
    require(all(local is not part for part in parts), "it returns its input")
    return from_local(local, result)
