"""`F.unfold` and `F.fold`, written as padding, windows and reshapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modestack._torch.operators import describe
from modestack.distributed._fallback.moves.rule import Rewrite
from modestack.distributed._fallback.planning import checked

aten = torch.ops.aten
Pair = Sequence[int]


def _im2col(x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Any:
    expected = checked(describe(aten.im2col.default), (x, kernel, dilation, padding, stride), {})
    if expected is None or not x.numel():
        return NotImplemented
    x = aten.constant_pad_nd(x, [padding[1]] * 2 + [padding[0]] * 2)
    height = x.ndim - 2
    for i in (0, 1):
        x = x.unfold(height + i, dilation[i] * (kernel[i] - 1) + 1, stride[i])[..., :: dilation[i]]
    columns = x.movedim((-2, -1), (-4, -3)).clone(memory_format=torch.contiguous_format)
    return columns.view(expected.shape)


def _col2im(
    x: Tensor, size: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair
) -> Any:
    arguments = x, size, kernel, dilation, padding, stride
    expected = checked(describe(aten.col2im.default), arguments, {})
    if expected is None or not x.numel() or x.dtype == torch.bool:
        return NotImplemented
    padded = [size[i] + 2 * padding[i] for i in (0, 1)]
    spans = [dilation[i] * (kernel[i] - 1) + 1 for i in (0, 1)]
    counts = [(padded[i] - spans[i]) // stride[i] + 1 for i in (0, 1)]
    x = x.reshape(*expected.shape[:-2], *kernel, *counts).movedim((-4, -3), (-2, -1))
    for i in (1, 0):
        dim = expected.ndim - 2 + i
        if dilation[i] > 1:
            x = aten.slice_backward(x, [*x.shape[:-1], spans[i]], -1, 0, spans[i], dilation[i])
        shape = [padded[i] if d == dim else n for d, n in enumerate(x.shape[:-1])]
        x = aten.unfold_backward(x, shape, dim, spans[i], stride[i])
    return aten.constant_pad_nd(x, [-padding[1]] * 2 + [-padding[0]] * 2).contiguous()


REWRITES: dict[object, Rewrite] = {aten.im2col.default: _im2col, aten.col2im.default: _col2im}
