"""Python's call stack, as the program has it: while Dynamo traces, its frames are Dynamo's data."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Protocol


class Frame(Protocol):
    """A frame of Python's, or Dynamo's record of one that it is tracing."""

    @property
    def f_code(self) -> CodeType: ...

    @property
    def f_globals(self) -> dict[str, Any]: ...


def frames() -> Iterator[tuple[str, Frame]]:
    """Each frame, innermost first, with the name of its module."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith("torch._dynamo."):
            yield module, frame
        elif module == "torch._dynamo.symbolic_convert":
            tracer: Any = frame.f_locals.get("self")
            if hasattr(tracer, "f_code"):
                while tracer is not None:
                    yield tracer.f_globals.get("__name__") or "", tracer
                    tracer = getattr(tracer, "parent", None)
                return
        frame = frame.f_back


def line_of(frame: Any) -> int:
    return frame.f_lineno if isinstance(frame, FrameType) else frame.lineno


def mode_and_function(frame: Any) -> tuple[Any, Any]:
    """The mode's class and the function, in a frame of `__torch_function__`. None if unknown."""
    code = frame.f_code
    if code.co_argcount < 2:
        return None, None
    mode, func = code.co_varnames[:2]
    if isinstance(frame, FrameType):
        values = frame.f_locals
        return type(values.get(mode)), values.get(func)
    variables = frame.symbolic_locals
    try:
        return variables[mode].python_type(), variables[func].as_python_constant()
    except (KeyError, NotImplementedError):
        return None, None
