"""Keeps the fused fast path of torch's transformer modules, which any mode turns off.

Their `forward` gives up on it if `has_torch_function` says yes, as it does under a mere default
device. If no layer handles anything that the fast path would skip, then:
- a module made of torch's own parts alone runs with an empty stack, at bare speed;
- any other may call the user's code, so the stack stays, and only that one answer is changed.
"""

import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modestack._dispatch import under_compile
from modestack._dispatch.handler_tables import table_of
from modestack._dispatch.handlers import has_fallback
from modestack._dispatch.mode_group import ModeGroup
from modestack._functions.variants import normalised
from modestack._stack.state import MaskedDeviceContext
from modestack._torch.dynamo import is_dynamo_compiling, skip_own_frame
from modestack._torch.dynamo_transformers import MODULES
from modestack._torch.function_bodies import with_check, with_globals
from modestack._torch.function_modes import DeviceContext, call_under, entries
from modestack._torch.patch_points import runs_only

_PARTS = frozenset(
    {*MODULES, nn.ModuleList, nn.Linear, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU}
    | {nn.modules.linear.NonDynamicallyQuantizableLinear}
)

# What the slow path calls, as far down as a descending mode sees. A test keeps this complete.
_METHODS = (
    "__bool__ __getitem__ add all baddbmm bmm bool chunk contiguous dim eq expand "
    "is_floating_point logical_not masked_fill_ mean mul permute repeat reshape size softmax split "
    "split_with_sizes squeeze transpose triu type unflatten unsqueeze view"
)
_PROPERTIES = "device dtype is_nested requires_grad shape"
SKIPPED: set[Any] = {
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(normalised(getattr(Tensor, name)) for name in _PROPERTIES.split()),
    *(F.dropout, F.gelu, F.layer_norm, F.linear, F.relu, F.pad),
    *(F.multi_head_attention_forward, F.scaled_dot_product_attention),
    *(torch.cat, torch.full, torch.relu_, torch.zeros, torch.zeros_like),
}


def _stays_out(cls: type) -> bool:
    return not has_fallback(cls) and table_of(cls).keys().isdisjoint(SKIPPED)


def _nobody_minds(stack: Iterable[object]) -> bool:
    for entry in stack:
        if isinstance(entry, ModeGroup):
            if not all(_stays_out(type(mode)) for mode in entry.open_modes()):
                return False
        elif not isinstance(entry, (DeviceContext, MaskedDeviceContext)):
            return False
    return True


def _subclasses_only(arguments: Iterable[object]) -> bool:
    return call_under([], torch.overrides.has_torch_function, arguments)


def _is_all_torch(module: nn.Module) -> bool:
    layers: Any = module.layers if type(module) is nn.TransformerEncoder else (module,)
    for layer in layers:
        activation = layer.__dict__.get("activation", F.relu)
        if activation is not F.relu and activation is not F.gelu:
            return False
    return runs_only(module, _PARTS)


def with_fast_path(forward: FunctionType) -> Callable[..., Any]:
    unasked = with_check(forward, _subclasses_only) or forward

    @skip_own_frame
    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            under_compile.prepare()  # the stack may hold only other people's modes
            return forward(module, *args, **kwargs)
        if module.training:
            return forward(module, *args, **kwargs)
        stack = entries()
        if not stack or not _nobody_minds(stack):
            return forward(module, *args, **kwargs)
        if not _is_all_torch(module):
            return unasked(module, *args, **kwargs)
        return call_under((), forward, module, *args, **kwargs)

    def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(module, *args, **kwargs)

    # TorchScript compiles the source behind `__wrapped__`, but with the wrapper's globals.
    scriptable = with_globals(wrapper, forward.__globals__)  # type: ignore[arg-type]
    # Compiling the module starts at this frame, and Dynamo keeps its graphs by code object.
    scriptable.__code__ = wrapper.__code__.replace(co_name=forward.__qualname__)
    return functools.update_wrapper(scriptable, forward)
