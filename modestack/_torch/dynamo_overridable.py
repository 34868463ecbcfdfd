"""Has Dynamo show our modes the functions that eager mode shows them.

Dynamo shows a mode operators, Tensor methods and a list of functions. That list lacks some, such as
`torch.randn_like`, whose handlers compiled code would silently skip. Adding to it would change what
other people's modes compile to, so we wrap the one method that reads it, and answer differently
only while a layer of ours is on the stack that Dynamo traces.
"""

import functools
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from modestack._torch import private_names
from modestack._torch.after_import import after_import
from modestack._torch.dynamo import constant, is_ours
from modestack._torch.dynamo_attached import wrap_compiler
from modestack._torch.dynamo_higher_order import wrap_bodies, wrap_graph_runs, wrap_mode_calls
from modestack._torch.schemas import aten

with private_names():
    from torch.utils._device import DeviceContext, _device_constructors

# The functions that some handler names. They need not have an operator behind them.
_handled: set[object] = set()


def register_overridable(functions: Iterable[object]) -> None:
    """Notes that a mode handles these functions. It changes nothing in torch."""
    plain = [f for f in functions if isinstance(f, BuiltinFunctionType | FunctionType)]
    # Dynamo shows a Tensor method when it traces the call, and would then show it a second time.
    _handled.update(f for f in plain if getattr(torch.Tensor, f.__name__, None) is not f)


@functools.cache
def _public_operators() -> frozenset[object]:
    public = [f for name, f in vars(torch).items() if not name.startswith(("_", "sym_"))]
    return frozenset(f for f in public if isinstance(f, BuiltinFunctionType) and aten(f.__name__))


def _sees(cls: type, func: object) -> bool:
    """Whether an entry of this class is ours, and must be shown `func`.

    The answer may depend on nothing but the class, which is all that Dynamo guards on for an entry
    that it never calls.
    """
    if not is_ours(cls):
        return False
    if func in _device_constructors():  # torch 2.11 hides most factories too
        return True
    return not issubclass(cls, DeviceContext) and (func in _handled or func in _public_operators())


def _wrap(module: ModuleType) -> None:
    with private_names():
        function_variable = module.TorchInGraphFunctionVariable
        original = function_variable.torch_function_override_enabled

    @functools.wraps(original)
    def is_shown(variable: Any, tracer: Any, args: Any, kwargs: Any) -> bool:
        if original(variable, tracer, args, kwargs):
            return True
        state, func = tracer.symbolic_torch_function_state, variable.get_function()
        return state.torch_function_mode_enabled and any(
            _sees(entry.python_type(), func) for entry in state.mode_stack
        )

    function_variable.torch_function_override_enabled = is_shown


@functools.cache
def _wrap_once() -> None:
    after_import("torch._dynamo.variables.torch", _wrap)
    after_import("torch._dynamo.variables.torch_function", wrap_mode_calls)
    after_import("torch._dynamo.variables.higher_order_ops", wrap_bodies)
    after_import("torch._dynamo.output_graph", wrap_graph_runs)
    after_import("torch._dynamo.output_graph", wrap_compiler)


@constant
def update_overridable() -> bool:
    """Call this before a layer of ours can be traced. It is quick, and does not load Dynamo."""
    _wrap_once()
    return True
