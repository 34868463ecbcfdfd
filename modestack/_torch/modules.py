"""How a running `nn.Module` shows in Python's frames."""

import sys
from types import FrameType

from torch.nn import Module

from modestack._torch import private_names, require_in_source

with private_names():
    MODULE_CALL = Module._call_impl.__name__
    """The method that runs a module's hooks and its `forward`."""
    _GLOBALS = Module._call_impl.__globals__


def called_module(frame: FrameType) -> Module | None:
    """The module whose `forward` torch is calling, if `frame` is torch's code for that."""
    return frame.f_locals.get("self") if frame.f_globals is _GLOBALS else None


def is_recomputed(frame: FrameType | None) -> bool:
    """Whether `frame` is a part of a recompute by torch's checkpoint, of either kind."""
    require_in_source("utils/checkpoint.py", "def recompute_fn(")
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "torch.utils.checkpoint" and name in ("backward", "recompute_fn"):
            return True
        if module == "torch.autograd":  # A reentrant checkpoint runs a backward pass of its own.
            break
        frame = frame.f_back
    return False


def module_in(frame: FrameType) -> Module | None:
    """The first argument of the function in `frame`, if it is a module.

    What `torch.compile` returns does not count, so that compiling a model changes no name.
    """
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return first if isinstance(first, Module) and not isinstance(first, wrapper) else None
