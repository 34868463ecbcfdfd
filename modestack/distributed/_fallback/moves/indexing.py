"""`x[indices]`, `gather`, `index_select` and the operators that write likewise, as lookups."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modestack._torch.operators import OpOverload
from modestack.distributed._fallback.moves.lookups import Lookup, read, write
from modestack.distributed._fallback.moves.rule import Move, Rule

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _by_arrays(x: Tensor, indices: Indices) -> Lookup | None:
    arrays = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not arrays or any(
        index.dtype not in (torch.int32, torch.int64) for index in arrays.values()
    ):
        return None
    common = torch.broadcast_shapes(*(index.shape for index in arrays.values()))
    # As in NumPy, the arrays' dims come first unless the indexed dims are next to one another.
    start = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    rest = [size for dim, size in enumerate(x.shape) if dim not in arrays]
    shape = (*rest[:start], *common, *rest[start:])
    return Lookup(x, arrays, shape, start, start + len(common), wraps=True)


def _by_vector(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Lookup | None:
    if not x.ndim or index.ndim > 1:
        return None
    dim %= x.ndim
    shape = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    return Lookup(x, {dim: index}, shape, dim, dim + 1, wraps)


def _by_element(x: Tensor, dim: int, index: Tensor) -> Lookup | None:
    if not x.ndim or index.ndim != x.ndim:
        return None
    dim %= x.ndim
    if any(size != index.shape[d] for d, size in enumerate(x.shape) if d != dim):
        return None
    return Lookup(x, {dim: index}, tuple(index.shape), dim, x.ndim)


def _refilled(indices: Indices, arrays: Sequence[Tensor]) -> list[Tensor | None]:
    remaining = iter(arrays)
    return [None if index is None else next(remaining) for index in indices]


def _index(move: Move, x: Tensor, indices: Indices) -> Any:
    if not x.numel() or (lookup := _by_arrays(x, indices)) is None:
        return NotImplemented
    return read(move, lookup, lambda x, *arrays: aten.index.Tensor(x, _refilled(indices, arrays)))


def _index_select(move: Move, x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.numel() or (lookup := _by_vector(x, dim, index)) is None:
        return NotImplemented
    return read(move, lookup, lambda x, index: x.index_select(dim, index))


def _gather(move: Move, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if not x.numel() or (lookup := _by_element(x, dim, index)) is None:
        return NotImplemented
    return read(move, lookup, lambda x, index: x.gather(dim, index))


def _index_put(
    in_place: bool,
    move: Move,
    x: Tensor,
    indices: Indices,
    values: Tensor,
    accumulate: bool = False,
) -> Any:
    lookup = _by_arrays(x, indices)
    if not x.numel() or lookup is None or values.ndim > len(lookup.shape):
        return NotImplemented
    # The meta kernel does not check this, and a rank with an empty part might not notice.
    if any(a not in (1, b) for a, b in zip(values.shape[::-1], lookup.shape[::-1], strict=False)):
        return NotImplemented

    def put(x: Tensor, *operands: Tensor) -> None:
        aten.index_put_(x, _refilled(indices, operands), operands[-1], accumulate)

    return write(move, lookup, values, put, accumulate, in_place)


def _write_along(
    op: OpOverload,
    in_place: bool,
    move: Move,
    x: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor | complex,
    **options: Any,
) -> Any:
    """`op` is the in-place form of `scatter`, `index_add` or the like."""
    fills = op.overloadpacket is aten.index_fill_
    scatters = op.overloadpacket in (aten.scatter_, aten.scatter_add_)
    lookup = _by_element(x, dim, index) if scatters else _by_vector(x, dim, index, wraps=fills)
    if not x.numel() or lookup is None:
        return NotImplemented
    tensor = values if isinstance(values, Tensor) else None
    if tensor is not None and tensor.shape != (() if fills else lookup.shape):
        return NotImplemented

    def put(x: Tensor, index: Tensor, values: Tensor | complex = values) -> None:
        op(x, dim, index, values, **options)

    adds = op.overloadpacket in (aten.scatter_add_, aten.index_add_)
    return write(move, lookup, tensor, put, adds, in_place)


_WRITES = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.index_fill.int_Tensor: aten.index_fill_.int_Tensor,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}

RULES: dict[object, Rule] = {
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.gather.default: _gather,
    aten.index_put.default: partial(_index_put, False),
    aten.index_put_.default: partial(_index_put, True),
    **{op: partial(_write_along, in_place, False) for op, in_place in _WRITES.items()},
    **{op: partial(_write_along, op, True) for op in _WRITES.values()},
}
