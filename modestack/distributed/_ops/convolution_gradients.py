"""A convolution's gradients, asked for by name, as `torch.nn.grad` does in a user's backward."""

from typing import Any

import torch
from torch import Tensor

import modestack as ms
from modestack.distributed._base.layout import as_regular, placed_as
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import is_replicated, simple_layout

_GEOMETRY = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


class ConvolutionGradients(MeshMode):
    @handles_shards(torch.ops.aten.convolution_backward)
    def convolution_backward(self, call: ms.Call) -> Any:
        """Differentiates the sharded convolution, which costs one more forward but no gather."""
        grad, x, weight = call["grad_output"], call["input"], call["weight"]
        layout = simple_layout(x if not is_replicated(x) else grad)
        if layout is None or grad.ndim != x.ndim or 1 in layout.sharded_dims:
            return NotImplemented
        if not layout.sharded_dims or not is_replicated(weight):
            return NotImplemented
        twice, wanted = torch.is_grad_enabled(), call["output_mask"]
        # For the input's gradient, `torch.nn.grad` passes one number that is expanded to its shape.
        layout = layout.resized(x.shape)
        x = placed_as(x, layout)
        geometry = {name: call[name] for name in _GEOMETRY}
        with torch.enable_grad():
            operands = [_variable(x, twice), _variable(as_regular(weight), twice)]
            bias = operands[1].new_zeros(grad.shape[1], requires_grad=True)
            with self._on_again():
                out = torch.convolution(operands[0], operands[1], bias, **geometry)
        inputs = [t for t, want in zip([*operands, bias], wanted, strict=True) if want]
        found = iter(torch.autograd.grad(out, inputs, grad, create_graph=twice) if inputs else ())
        return tuple(next(found) if want else None for want in wanted)


def _variable(tensor: Tensor, twice: bool) -> Tensor:
    """A tensor of its own to differentiate by, so that the user's hooks do not run."""
    return tensor.clone() if twice and tensor.requires_grad else tensor.detach().requires_grad_()
