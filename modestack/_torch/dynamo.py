"""What it takes for code on the mode stack to be right under `torch.compile`.

Importing Dynamo takes a second, so nothing here does it before it must.
"""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from modestack._torch import private_names, require_in_source

with private_names():
    from torch._C._dynamo.eval_frame import (
        _FrameAction,
        _FrameExecStrategy,
        set_code_exec_strategy,
    )
    from torch._higher_order_ops.utils import _in_hop_compile
    from torch._ops import HigherOrderOperator

__all__ = [
    "break_graph",
    "called_by_graph",
    "compiler_disable",
    "constant",
    "in_own_compile",
    "is_dynamo_compiling",
    "is_higher_order",
    "is_ours",
    "precomputed",
    "skip_frame",
    "skip_own_frame",
    "tracing_backward",
]

_F = TypeVar("_F", bound=Callable[..., Any])

_TRACES_BACKWARD = "trace_backward_graph"
_RUNS_GRAPH = "do not trace Dynamo-compiled graph"


def skip_frame(function: _F) -> _F:
    """Dynamo may inline `function`, but never compiles it, or what it calls, as its own frame.

    Such a frame is reused for calls that its guards cannot tell apart: after a graph break, a
    mode's `__torch_function__` compiled for `mul` would answer for `add`.
    """
    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    set_code_exec_strategy(function.__code__, strategy)
    return function


def skip_own_frame(function: _F) -> _F:
    """As `skip_frame`, for a wrapper: the user's code that it calls is still compiled."""
    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
    set_code_exec_strategy(function.__code__, strategy)
    return function


def compiler_disable(function: _F) -> _F:
    """`torch.compiler.disable`, keeping the function's type. It imports Dynamo."""
    return cast(_F, torch.compiler.disable(function))


def constant(function: _F) -> _F:
    """Dynamo runs `function` instead of tracing it. The result must be a string or a bool."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class _Results:
    """What `precomputed` functions returned while Dynamo traced, where its guards can reach it."""


_results = _Results()
_result_names: dict[object, str] = {}


def precomputed(function: _F) -> _F:
    """As `constant`, for any result. `function` must be pure, and its arguments hashable."""

    @constant
    def store(*args: Any) -> str:
        if (function, args) not in _result_names:
            name = f"result_{len(_result_names)}"
            setattr(_results, name, (function(*args),))  # bare, a method would be taken as bound
            _result_names[function, args] = name
        return _result_names[function, args]

    def wrapper(*args: Any) -> Any:
        return getattr(_results, store(*args))[0] if is_dynamo_compiling() else function(*args)

    return cast(_F, wrapper)


def break_graph() -> None:
    """Makes the function that is being traced run eagerly."""
    torch._dynamo.graph_break(msg="modestack changes or reads this thread's state here")


def is_ours(definition: object) -> bool:
    """Whether modestack defines this function, or this class or one of its bases."""
    modules = (getattr(d, "__module__", "") for d in getattr(definition, "__mro__", [definition]))
    return any(module.partition(".")[0] == "modestack" for module in modules)


def is_higher_order(func: object) -> bool:
    return isinstance(func, HigherOrderOperator)


def in_own_compile() -> bool:
    """Whether a higher-order operator that was called eagerly is compiling, or running, itself."""
    return bool(_in_hop_compile())


def tracing_backward() -> bool:
    """Whether Dynamo is in an `autograd.Function`'s backward, which it traces with the modes on."""
    require_in_source("_dynamo/variables/higher_order_ops.py", f"def {_TRACES_BACKWARD}(")
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == _TRACES_BACKWARD for frame, _ in frames)


# Frames of these packages, and generated code, may lie between a graph and the call that it makes.
_MACHINERY = ("torch.", "modestack.", "functorch.")
# How many frames deep someone else's mode may be when it forwards a call.
_HELPERS = 32


def _is_eager_operator(frame: FrameType) -> bool:
    return in_own_compile() and is_higher_order(frame.f_locals["public_api"])


def called_by_graph(frame: FrameType | None) -> bool:
    """Whether the call made in `frame` is a step of a compiled graph.

    Graphs run with the modes still on, though what the modes did is already in the graph. The
    exception is an operator that compiled itself, which the modes are to see as an eager call.
    """
    helpers = 0  # frames of the user's, which count only as parts of a mode that forwards the call
    while frame is not None and helpers <= _HELPERS:
        name = frame.f_code.co_name
        module = frame.f_globals.get("__name__")
        if name == "__torch_function__":
            helpers = 0
        elif module is not None and not module.startswith(_MACHINERY):
            helpers += 1
        elif helpers or (name == "handle_torch_function" and _is_eager_operator(frame)):
            return False
        elif name == "_fn" and module == "torch._dynamo.eval_frame":
            require_in_source("_dynamo/output_graph.py", _RUNS_GRAPH)
            reason = getattr(frame.f_locals.get("self"), "msg", None)
            if reason == _RUNS_GRAPH:
                return True
        frame = frame.f_back
    return False
