"""A matrix applied to the last dim of a tensor that is sharded along others."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._base.grad_sync import replicated
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import is_replicated, simple_layout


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
        return _apply(torch.matmul, call["input"], call["other"])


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
