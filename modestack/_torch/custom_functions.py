"""Telling which `autograd.Function` is running, and which are other libraries' checkpoints."""

import inspect
import traceback

from torch.autograd.function import Function, FunctionCtx

from modestack._torch.disable import no_torch_function
from modestack._torch.trees import leaves


def is_foreign_checkpoint(cls: type) -> bool:
    """DeepSpeed, Megatron and Unsloth each have a `Function` of their own. Only its name tells."""
    return "checkpoint" in cls.__name__.lower() and not cls.__module__.startswith("torch.")


def differentiated_function() -> type | None:
    """The innermost one, if its own `backward` will stand for the calls that are being made.

    Torch's reentrant checkpoint does not count, since it differentiates them in its recompute.
    """
    # From torch 2.16 `apply` has no frame, so it is each class's `forward` that we look for.
    classes = [Function]
    for cls in classes:
        classes += cls.__subclasses__()
    forwards = {getattr(inspect.unwrap(c.forward), "__code__", None): c for c in reversed(classes)}
    for frame, _ in traceback.walk_stack(None):
        if (found := forwards.get(frame.f_code)) is not None:
            is_torchs = found.__module__ == "torch.utils.checkpoint"
            return found if not is_torchs and _is_recorded([*frame.f_locals.values()]) else None
    return None


def _is_recorded(variables: list[object]) -> bool:
    """Gradients are off in the forward. Only its node, if it takes that, shows if they were on."""
    for value in leaves(variables, FunctionCtx):
        return bool(value.next_functions)
    with no_torch_function():
        return any(tensor.requires_grad for tensor in leaves(variables))
