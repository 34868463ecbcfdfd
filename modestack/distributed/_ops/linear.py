"""Matrix products that keep the rows, or the batch, of the first operand sharded."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.disable import without_torch_function
from modestack.distributed._attention.parts import (
    COLUMNS,
    ROWS,
    divided,
    division_of,
    following,
    layouts_of,
    mask_part,
    part,
)
from modestack.distributed._attention.ring_product import ring_product
from modestack.distributed._base.grad_sync import replicated
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._ops.einsum import arranged, as_product
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import is_autocast, is_replicated, simple_layout


class Linear(MeshMode):
    """torch folds the leading dims into one, which a sharded tensor cannot do in place."""

    @handles_shards(F.linear)
    def linear(self, call: ms.Call) -> Any:
        x, weight, bias = call["input"], call["weight"], call["bias"]
        if bias is not None and bias.ndim > 1:
            return NotImplemented
        return _apply(F.linear, x, weight, bias)

    @handles_shards(torch.matmul)
    def matmul(self, call: ms.Call) -> Any:
        left, right = call["input"], call["other"]
        result = _apply(torch.matmul, left, right)
        return _batched(left, right) if result is NotImplemented else result

    @handles_shards(torch.bmm)
    def bmm(self, call: ms.Call) -> Any:
        # An `out_dtype` is left to the fallback.
        if len(call.args) + len(call.kwargs) > 2 or not _are_batches(call["input"], call["mat2"]):
            return NotImplemented
        return _batched(call["input"], call["mat2"])

    @handles_shards(torch.baddbmm)
    def baddbmm(self, call: ms.Call) -> Any:
        options = {name: call.kwargs[name] for name in ("beta", "alpha") if name in call.kwargs}
        if len(call.args) + len(call.kwargs) - len(options) > 3:
            return NotImplemented
        left, right = call["batch1"], call["batch2"]
        if not _are_batches(left, right):
            return NotImplemented
        return _batched(left, right, call["input"], **options)

    @handles_shards(torch.einsum)
    def einsum(self, call: ms.Call) -> Any:
        """torch's own would call `bmm` out of our sight, and DTensor would gather for that."""
        equation, *operands = call.args
        if len(operands) != 2 or not (layouts := layouts_of(operands)):
            return NotImplemented
        if (product := as_product(equation, *layouts)) is None:
            return NotImplemented
        left, right = reversed(operands) if product.swapped else operands
        result = _batched(
            self.dispatch(arranged, left, *product.left),
            self.dispatch(arranged, right, *product.right),
        )
        if result is NotImplemented:
            return NotImplemented
        return self.dispatch(arranged, result, *product.result)


def _apply(
    func: Callable[..., Tensor], x: Tensor, matrix: Tensor, *rest: Tensor | None
) -> DTensor | Any:
    layout = simple_layout(x)
    if layout is None or x.ndim == 0 or layout.mesh_dims(x.ndim - 1):
        return NotImplemented
    if not isinstance(matrix, Tensor) or matrix.ndim != 2 or not is_replicated(matrix, *rest):
        return NotImplemented
    result = func(to_local(x, layout), *replicated(layout.all_groups, matrix, *rest))
    shape = (*layout.shape[:-1], result.shape[-1])
    return from_local(result, Layout.get(layout.mesh, layout.placements, shape))


def _are_batches(left: Tensor, right: Tensor) -> bool:
    return left.ndim == right.ndim == 3 and left.shape[0] == right.shape[0]


@without_torch_function
def _batched(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, beta: Any = 1, alpha: Any = 1
) -> DTensor | Any:
    """`beta * bias + alpha * left @ right`. If both are sharded, as in attention, `right` moves."""
    operands = [left, right] if bias is None else [left, right, bias]
    if (layouts := layouts_of(operands)) is None or (result := _result(*layouts)) is None:
        return NotImplemented
    if len({_product_dtype(tensor) for tensor in operands}) > 1:
        return NotImplemented
    work, theirs = division_of(result), division_of(layouts[1])
    ring = [dim == ROWS and own is not None for dim, own in zip(work, theirs, strict=True)]
    along = ROWS if ROWS in itertools.compress(theirs, ring) else COLUMNS
    leading = division_of(following(layouts[1], result, [None if d == ROWS else d for d in work]))
    targets = [following(layout, result, work) for layout in layouts]
    targets[1] = divided(
        layouts[1], [along if x else d for x, d in zip(ring, leading, strict=True)]
    )
    a, b, *c = (
        take(tensor, target, result, _product_dtype(tensor))
        for take, tensor, target in zip((part, part, mask_part), operands, targets, strict=False)
    )
    if not any(ring):
        out = torch.baddbmm(c[0], a, b, beta=beta, alpha=alpha) if c else a @ b
        return from_local(out, result)
    out = ring_product(a, b, targets[1].axis(b.ndim + along), along)
    if c:  # A product of nothing leaves the bias to torch, which ignores NaNs there if beta is 0.
        out = torch.baddbmm(c[0], a[..., :0].detach(), out[:, :0].detach(), beta=beta).add(
            out, alpha=alpha
        )
    return from_local(out, result)


def _result(left: Layout, right: Layout, *bias: Layout) -> Layout | None:
    """None for shapes that do not fit, and for a product that DTensor's rule does well."""
    if min(len(left.shape), len(right.shape)) < 2 or left.shape[COLUMNS] != right.shape[ROWS]:
        return None
    try:
        leading = torch.broadcast_shapes(left.shape[:ROWS], right.shape[:ROWS])
        shape = (*leading, left.shape[ROWS], right.shape[COLUMNS])
        if torch.broadcast_shapes(shape, *(layout.shape for layout in bias)) != shape:
            return None
    except RuntimeError:
        return None
    work = []
    for mine, theirs in zip(division_of(left), division_of(right), strict=True):
        if mine == COLUMNS or (mine is None and theirs in (ROWS, COLUMNS)):
            return None
        work.append(theirs if mine is None else mine)
    if not any(work):
        return None
    return divided(Layout.get(left.mesh, left.placements, shape), work)


def _product_dtype(tensor: Tensor) -> torch.dtype:
    if is_autocast(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
