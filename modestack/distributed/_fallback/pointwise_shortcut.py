"""A short cut for the commonest calls, in the one case where DTensor needs no help.

On an accelerator the time of such a call is all Python's, so this is written for few steps.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

import modestack as ms
from modestack._torch import dtensor
from modestack._torch.autograd import is_view
from modestack._torch.disable import no_torch_function
from modestack._torch.dispatch_modes import dispatch_depth
from modestack.distributed._base.layout import placed_as
from modestack.distributed._base.origin import operator_name
from modestack.distributed._fallback.backward import BackwardHooks, in_fallback
from modestack.distributed._fallback.gathered_views import has_gathered_copy, is_copied_view
from modestack.distributed._fallback.redistribute import layout_of

# Every release has pointwise rules for these, for their backward and for their double backward.
POINTWISE = {
    *(F.relu, F.gelu, torch.relu, torch.sigmoid, torch.tanh, torch.add, torch.mul),
    *(Tensor.relu, Tensor.sigmoid, Tensor.tanh, Tensor.square, Tensor.neg),
    *(Tensor.add, Tensor.add_, Tensor.sub, Tensor.mul),
}
# DTensor's cache of result dtypes overlooks the types of scalars, so complex is not among these.
_SCALARS = {int, float, bool, str}


def run_pointwise(call: ms.Call, hooks: BackwardHooks, block: ms.Mode) -> Any:
    """NotImplemented unless the operands are placed alike, and nothing else hangs on the call."""
    tensors, kwargs = [], call.kwargs
    for value in (*call.args, *kwargs.values()) if kwargs else call.args:
        if type(value) is DTensor:
            tensors.append(value)
        elif type(value) not in _SCALARS:
            return NotImplemented
    if not tensors or "out" in kwargs or (dispatch_depth() and in_fallback()):
        return NotImplemented
    first = tensors[0]
    spec = dtensor.spec_of(first)
    for placement in spec.placements:
        if type(placement) is not Shard and type(placement) is not Replicate:
            return NotImplemented
    for tensor in tensors:
        if tensor is not first and (other := dtensor.spec_of(tensor)) is not spec and other != spec:
            return NotImplemented
    with no_torch_function():  # Each attribute that is read would visit the device's mode.
        writes = call.func is Tensor.add_ or ("inplace" in kwargs and kwargs["inplace"])
        if not first.dtype.is_floating_point:
            return NotImplemented
        if writes and (is_view(first) or has_gathered_copy(first)):
            return NotImplemented
        learning = has_leaf = False
        for tensor in tensors:
            if tensor.requires_grad:
                learning, has_leaf = True, has_leaf or tensor.is_leaf
        if learning and any(map(is_copied_view, tensors)):  # See `sparing_sources`.
            return NotImplemented
        # A write to its base can give a view a gradient.
        if learning or any(map(is_view, tensors)):
            hooks.hook_operands(tensors, block)
    result = call.proceed()
    if learning:
        with no_torch_function():
            node = result.grad_fn if torch.is_grad_enabled() else None
        if node is not None:  # Inference mode records nothing, even with gradients enabled.
            node.register_prehook(partial(_check_gradient, spec, hooks, call.func))
            if has_leaf:
                hooks.place_leaves_gradients(node)
    return result


def _check_gradient(
    spec: dtensor.Spec, hooks: BackwardHooks, func: object, grads: tuple[Tensor | None, ...]
) -> tuple[DTensor] | None:
    """Backward keeps to the short cut only for a gradient that is placed as the result was.

    DTensor's own backward refuses a regular gradient, and may gather in silence for one that is
    placed otherwise. The nodes that it records for a double backward would have the same faults.
    """
    if (grad := grads[0]) is None:
        return None
    is_alike = isinstance(grad, DTensor) and dtensor.spec_of(grad).placements == spec.placements
    if is_alike and not torch.is_grad_enabled():
        return None
    distributed = None if isinstance(grad, DTensor) else (placed_as(grad, layout_of(spec)),)
    hooks.hook_running_node(operator_name(func))
    return distributed
