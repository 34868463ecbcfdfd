"""Python's call stack, as the program has it: while Dynamo traces, its frames are Dynamo's data."""

import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any


def frames() -> Iterator[tuple[str, CodeType, int]]:
    """The module, code and line of each frame, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith("torch._dynamo."):
            yield module, frame.f_code, frame.f_lineno
        elif module == "torch._dynamo.symbolic_convert":
            tracer: Any = frame.f_locals.get("self")
            if hasattr(tracer, "f_code"):
                while tracer is not None:
                    yield tracer.f_globals.get("__name__") or "", tracer.f_code, tracer.lineno
                    tracer = getattr(tracer, "parent", None)
                return
        frame = frame.f_back
