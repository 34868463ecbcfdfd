"""Has Dynamo take the transformer modules' slow path under a mode, as eager mode does.

Their `forward` asks `has_torch_function`. Before torch 2.16 Dynamo answers for the tensors alone,
so the graph gets one fused kernel, and the modes see nothing of the module.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from modestack._torch import private_names
from modestack._torch.function_modes import DeviceContext

MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


@functools.cache
def count_modes_in_traces() -> None:
    """Call it while Dynamo traces. It changes the answer in those three functions only."""
    with private_names():
        from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

        handlers = TorchInGraphFunctionVariable._get_handlers()
    original = handlers[torch.overrides.has_torch_function]
    askers = {inspect.unwrap(module.forward).__code__ for module in MODULES}

    def answer(variable: Any, tracer: Any, *args: Any) -> Any:
        if tracer.f_code in askers:
            modes = tracer.symbolic_torch_function_state.mode_stack
            if not all(issubclass(mode.python_type(), DeviceContext) for mode in modes):
                return ConstantVariable.create(True)
        return original(variable, tracer, *args)

    handlers[torch.overrides.has_torch_function] = answer
