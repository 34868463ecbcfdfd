"""Operators that DTensor gets wrong or gathers, written in terms of those that it gets right."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modestack._torch.operators import foreach_norm

aten = torch.ops.aten
Dims = int | list[int] | None


def _mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    """DTensor averages the ranks' means, which is wrong when the shards differ in size."""
    dtype = dtype or x.dtype
    total = x.sum(dim, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / (x.numel() // max(total.numel(), 1))).to(dtype)


def _var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """DTensor gathers. This takes two passes, since a sum of squares cancels badly."""
    mean = _mean(x, dim, keepdim=True)
    squares = (x - mean).square().sum(dim, keepdim)
    freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    # Summing dims of size 1 drops them: not every release has a rule for squeezing several.
    return squares / max(freedom, 0), mean.sum(dim, keepdim)


def _spread(root: bool, with_mean: bool, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`var` or `std`, alone or with the mean."""
    if not x.is_floating_point() or not x.numel():
        return NotImplemented
    # A variance can overflow a narrow dtype that its root fits.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = _var_mean(wide, *args, **kwargs)
    spread = (variance.sqrt() if root else variance).to(x.dtype)
    return (spread, mean.to(x.dtype)) if with_mean else spread


def _any(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Collectives add booleans as bytes, so count instead."""
    count = (x != 0).long() if dim == [] else (x != 0).sum(dim, keepdim)
    return (count > 0).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def _all(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return (~_any(x == 0, dim, keepdim)).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def _equal(x: Tensor, y: Tensor) -> bool:
    """DTensor asks every rank in the world, not those of the mesh."""
    return x.shape == y.shape and not _any(x != y)


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]


def _put(x: Tensor, indices: list[Tensor | None], value: Tensor, *flags: bool) -> Any:
    """`x[mask] = number` is elementwise."""
    mask, *others = indices
    if others or mask is None or mask.dtype != torch.bool or value.ndim or any(flags):
        return NotImplemented
    return x.masked_fill_(mask[(..., *[None] * (x.ndim - mask.ndim))], value)


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """torch's decomposition gives an empty second result on CUDA, unlike its meta kernel."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    saved = wide.abs().neg().exp()
    return (wide.clamp(max=0) - saved.log1p()).to(x.dtype), saved.to(x.dtype)


# cuDNN takes `grid_sample` when it is bilinear, pads with zeros and aligns the corners. It has no
# meta kernel to plan with, so the call goes to the operator that other devices use.
_AS_CUDNN = (0, 0, True)


def _grid_sample(x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(x, grid, *_AS_CUDNN)


def _grid_sample_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, *_AS_CUDNN, [True, True])


# A rule may return NotImplemented, before it has done anything.
RULES: dict[Any, Callable[..., Any]] = {
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var.correction: partial(_spread, False, False),
    aten.var_mean.correction: partial(_spread, False, True),
    aten.std.correction: partial(_spread, True, False),
    aten.std_mean.correction: partial(_spread, True, True),
    aten.any.default: _any,
    aten.any.dim: _any,
    aten.any.dims: _any,
    aten.all.default: _all,
    aten.all.dim: _all,
    aten.all.dims: _all,
    aten.index_put_.default: _put,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten.cudnn_grid_sampler.default: _grid_sample,
    aten.cudnn_grid_sampler_backward.default: _grid_sample_backward,
    foreach_norm: _norms,
    aten.equal.default: _equal,
    aten.is_same_size.default: lambda x, y: x.shape == y.shape,
}
