"""Telling which `autograd.Function` is running, and which are other libraries' checkpoints."""

import sys
from types import FrameType

from torch.autograd.function import FunctionCtx

from modestack._torch.disable import no_torch_function
from modestack._torch.trees import leaves


def is_foreign_checkpoint(cls: type) -> bool:
    """DeepSpeed, Megatron and Unsloth each have a `Function` of their own. Only its name tells."""
    return "checkpoint" in cls.__name__.lower() and not cls.__module__.startswith("torch.")


def differentiated_function() -> type | None:
    """The innermost one, if its own `backward` will stand for the calls that are being made.

    Torch's reentrant checkpoint does not count, since it differentiates them in its recompute.
    """
    inner: FrameType = sys._getframe()
    while (frame := inner.f_back) is not None:
        module = frame.f_globals.get("__name__")
        if module == "torch.autograd.function" and frame.f_code.co_name == "apply":
            variables = frame.f_locals
            if (cls := variables.get("cls")) is None or cls.__module__ == "torch.utils.checkpoint":
                return None
            return cls if _is_recorded(inner, variables["args"]) else None
        inner = frame
    return None


def _is_recorded(forward: FrameType, args: object) -> bool:
    """Gradients are off in the forward. Only its node, if it takes that, shows if they were on."""
    for value in leaves([*forward.f_locals.values()], FunctionCtx):
        return bool(value.next_functions)
    with no_torch_function():
        return any(tensor.requires_grad for tensor in leaves(args))
