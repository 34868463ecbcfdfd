"""`Tensor.unfold`: each rank fetches the run behind its own windows, and unfolds that."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack.distributed._base.layout import Layout
from modestack.distributed._base.transfer import Transfer
from modestack.distributed._fallback.moves.rule import (
    Move,
    Rewrite,
    Rule,
    as_view,
    layout_like,
    moved_copy,
    renumbered,
)

aten = torch.ops.aten


@lru_cache(maxsize=4096)
def _fetching(source: Layout, windows: Layout, dim: int, size: int, step: int) -> Transfer:
    axis, spans = source.axis(dim), windows.axis(dim).spans
    runs = [range(s.start * step, s[-1] * step + size) if s else range(0) for s in spans]
    return Transfer.along(dim, axis, axis.spans, [[run] for run in runs])


def _unfold(move: Move, x: DTensor, dim: int, size: int, step: int) -> Any:
    if not move.expected.numel():
        return NotImplemented
    source, local, dim = Layout.of(x), dtensor.unwrap(x), dim % x.ndim
    target = layout_like(move.expected, source, source.placements)
    if source.mesh_dims(dim):
        transfer = _fetching(source, target, dim, size, step)
        shape = [*local.shape[:dim], *transfer.result_sizes, *local.shape[dim + 1 :]]
        # Neighbours both hold what their windows share, and only one of them may have written it.
        write_back = transfer.transposed.into if size <= step else None
        local = moved_copy(x, shape, x.stride(), transfer.into, write_back)
    if not target.local_shape[dim]:  # `unfold` refuses a dim that is shorter than a window.
        return as_view(local.unsqueeze(-1).expand(target.local_shape), move.expected, target)
    return as_view(local.unfold(dim, size, step), move.expected, target)


def _unfold_backward(
    move: Move, grad: DTensor, shape: list[int], dim: int, size: int, step: int
) -> Any:
    if not shape or not grad.numel():
        return NotImplemented
    given, dim = Layout.of(grad), dim % len(shape)
    placements = move.placements_for(shape) or renumbered(
        given, lambda d: dim if d == len(shape) else d
    )
    windows, target = given.placed(placements), layout_like(move.expected, given, placements)
    local = dtensor.unwrap(grad)
    if windows is not given:
        local = windows.resharded(local, given)
    transfer = _fetching(target, windows, dim, size, step) if target.mesh_dims(dim) else None
    run = list(target.local_shape)
    if transfer is not None:
        run[dim] = transfer.result_sizes[0]
    summed = aten.unfold_backward(local, run, dim, size, step) if all(run) else local.new_empty(run)
    return target.wrap(summed if transfer is None else transfer.transposed.apply(summed))


def _one_window(x: DTensor, dim: int, size: int, step: int) -> Any:
    """The first rank would get all of it, so the window itself is divided."""
    if not _is_only_window(x.shape, dim, size, step):
        return NotImplemented
    return x.narrow(dim, 0, size).unsqueeze(-1).transpose(dim % x.ndim, -1)


def _one_window_backward(grad: DTensor, shape: list[int], dim: int, size: int, step: int) -> Any:
    if not _is_only_window(shape, dim, size, step):
        return NotImplemented
    window = grad.transpose(dim % len(shape), -1).squeeze(-1)
    return aten.slice_backward(window, shape, dim, 0, size, 1)


def _is_only_window(shape: Sequence[int], dim: int, size: int, step: int) -> bool:
    return -len(shape) <= dim < len(shape) and 1 < size <= shape[dim] < size + step


RULES: dict[object, Rule] = {
    aten.unfold.default: _unfold,
    aten.unfold_backward.default: _unfold_backward,
}

REWRITES: dict[object, Rewrite] = {
    aten.unfold.default: _one_window,
    aten.unfold_backward.default: _one_window_backward,
}
