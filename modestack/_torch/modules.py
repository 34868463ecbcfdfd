"""How a running `nn.Module` shows in Python's frames."""

import sys
from types import FrameType

from torch.nn import Module

from modestack._torch import private_names

with private_names():
    MODULE_CALL = Module._call_impl.__name__
    """The method that runs a module's hooks and its `forward`."""


def module_in(frame: FrameType) -> Module | None:
    """The first argument of the function in `frame`, if it is a module.

    What `torch.compile` returns does not count, so that compiling a model changes no name.
    """
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return first if isinstance(first, Module) and not isinstance(first, wrapper) else None
