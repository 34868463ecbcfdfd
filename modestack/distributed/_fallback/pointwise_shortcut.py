"""A short cut for the commonest calls, in the one case where DTensor needs no help."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch import dtensor
from modestack._torch.autograd import is_view
from modestack._torch.disable import without_torch_function
from modestack._torch.sharding_prop import dtype_of
from modestack._torch.trees import leaves
from modestack.distributed._base.layout import from_local, to_local
from modestack.distributed._fallback.gathered_views import has_gathered_copy
from modestack.distributed._fallback.plan import is_simple
from modestack.distributed._fallback.redistribute import layout_of

# Every release has pointwise rules for these, for their backward and for their double backward.
_FUNCTIONS = {
    *(F.relu, F.gelu, torch.relu, torch.sigmoid, torch.tanh, torch.add, torch.mul),
    *(Tensor.relu, Tensor.sigmoid, Tensor.tanh, Tensor.square, Tensor.neg),
    *(Tensor.add, Tensor.add_, Tensor.sub, Tensor.mul),
}


def needs_no_fallback(call: ms.Call) -> bool:
    """Whether the operands are placed alike, and nothing else hangs on the call."""
    if call.func not in _FUNCTIONS or "out" in call.kwargs:
        return False
    tensors: list[Any] = leaves((call.args, call.kwargs))
    if not all(type(tensor) is DTensor for tensor in tensors):
        return False
    # DTensor's cache of result dtypes overlooks the types of scalars.
    if not dtype_of(dtensor.spec_of(tensors[0])).is_floating_point or leaves(call.args, complex):
        return False
    first, *others = map(dtensor.spec_of, tensors)
    if not is_simple(first) or any(spec != first for spec in others):
        return False
    writes = call.func is Tensor.add_ or call.kwargs.get("inplace")
    if writes and (is_view(tensors[0]) or has_gathered_copy(tensors[0])):
        return False
    # A leaf's gradient has to end up placed as the leaf is.
    return not any(tensor.requires_grad and tensor.is_leaf for tensor in tensors)


@without_torch_function
def taking_regular_gradients(result: DTensor) -> DTensor:
    """DTensor's own backward refuses the regular gradient of `result.backward(gradient)`."""
    if torch.is_grad_enabled() and (node := result.grad_fn) is not None:
        node.register_prehook(partial(_distribute, dtensor.spec_of(result)))
    return result


def _distribute(spec: dtensor.Spec, grads: tuple[Tensor | None, ...]) -> tuple[DTensor] | None:
    if grads[0] is None or isinstance(grads[0], DTensor):
        return None
    layout = layout_of(spec)
    return (from_local(to_local(grads[0], layout), layout),)
