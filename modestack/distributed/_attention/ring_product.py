"""The product of a rank's rows with a matrix that is sharded, as in `q @ k.mT` and `weights @ v`.

Each rank gets the matrix's shards one at a time, and again in backward, so none holds it whole.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import override

from modestack._torch.autograd import Function
from modestack.distributed._attention.parts import COLUMNS, ROWS
from modestack.distributed._base.layout import Axis
from modestack.distributed._base.transfer import Transfer, move


def ring_product(left: Tensor, right: Tensor, axis: Axis, dim: int) -> Tensor:
    """`left @ right`, where `right` is a shard of the rows or of the columns along `axis`."""
    return cast(Tensor, _Product.apply(left, right, axis, dim))


@lru_cache(maxsize=1024)
def _turns(axis: Axis, dim: int) -> list[tuple[slice, Transfer]]:
    """In each turn every rank gets the shard of another, starting with its own."""
    orders = [axis.spans[turn:] + axis.spans[:turn] for turn in range(len(axis.spans))]
    return [
        (
            slice(order[axis.me].start, order[axis.me].stop),
            Transfer.along(dim, axis, axis.spans, [[span] for span in order]),
        )
        for order in orders
    ]


def _total(terms: Iterator[Tensor]) -> Tensor:
    """Half-precision terms are summed in float32, as within one product."""
    total = next(terms)
    dtype = total.dtype
    if dtype.is_floating_point:
        total = total.to(torch.promote_types(dtype, torch.float32))
    for term in terms:
        total = total + term
    return total.to(dtype)


class _Product(Function):
    @staticmethod
    @override
    def forward(ctx: Any, left: Tensor, right: Tensor, axis: Axis, dim: int) -> Tensor:
        ctx.axis, ctx.dim = axis, dim
        ctx.save_for_backward(left, right)
        turns = _turns(axis, right.ndim + dim)
        if dim == ROWS:
            return _total(left[..., span] @ transfer.apply(right) for span, transfer in turns)
        leading = torch.broadcast_shapes(left.shape[:ROWS], right.shape[:ROWS])
        out = left.new_empty(*leading, left.shape[ROWS], axis.spans[-1].stop)
        for span, transfer in turns:
            out[..., span] = left @ transfer.apply(right)
        return out

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        axis, dim = ctx.axis, ctx.dim

        def term(span: slice, transfer: Transfer) -> Tensor:
            product = left[..., span].mH @ grad if dim == ROWS else left.mH @ grad[..., span]
            shape = (*right.shape[:ROWS], *product.shape[ROWS:])
            return move(product.sum_to_size(shape), transfer.transposed)

        left_grad = right_grad = None
        if ctx.needs_input_grad[0]:
            other = ROWS if dim == COLUMNS else COLUMNS
            left_grad = ring_product(grad, right.mH, axis, other).sum_to_size(left.shape)
        if ctx.needs_input_grad[1]:
            right_grad = _total(term(*turn) for turn in _turns(axis, right.ndim + dim))
        return left_grad, right_grad, None, None
