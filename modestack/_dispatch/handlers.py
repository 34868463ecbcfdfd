"""Which of a mode's methods takes a call."""

import functools
from collections.abc import Callable
from typing import Any

from modestack._dispatch import under_compile
from modestack._dispatch.call import Call
from modestack._dispatch.descend import can_descend, handle
from modestack._dispatch.handler_tables import entry_for
from modestack._torch.dynamo import (
    constant,
    in_own_compile,
    is_higher_order,
    precomputed,
    tracing_backward,
)
from modestack._torch.dynamo_higher_order import may_trace

Handler = Callable[[Call], Any]


def has_fallback(cls: Any) -> bool:
    return not hasattr(cls.fallback, "_modestack_default")


def _route(cls: type, func: Any, descends: bool) -> str:
    """The name of the method that takes `func`, "descend", or "" if the call passes by."""
    if (entry := entry_for(cls, func)) is not None:
        return entry[0]
    if descends and can_descend(func):
        return "descend"
    return "fallback" if has_fallback(cls) else ""


@precomputed
def _handled(cls: type, func: Any, name: str) -> Any:
    """`name` keeps Dynamo from reusing the answer after a reload has changed the handlers."""
    entry = entry_for(cls, func)
    return func if entry is None else entry[1]


@constant
def _has_inside(func: Any) -> bool:
    return can_descend(func)


def _bound(mode: Any, func: Any, name: str) -> tuple[Handler, Any]:
    handler = mode.fallback if name == "descend" else getattr(mode, name)
    if _has_inside(func):  # a mode above may be descending into it, even if this one is not
        handler = functools.partial(handle, handler, [mode] if name == "descend" else [])
    return handler, _handled(type(mode), func, name)


def handler_for(mode: Any, func: Any) -> tuple[Handler, Any] | None:
    """What takes `func`, and the function whose names its arguments go by."""
    name = _route(type(mode), func, mode.descend)
    return _bound(mode, func, name) if name else None


@constant
def traced_route(cls: type, func: Any, descends: bool) -> str:
    """As `_route`, but "" too for a call that the mode is not to take while Dynamo traces it."""
    under_compile.note_graph()
    # An operator that compiles itself shows itself to the modes when it runs.
    if tracing_backward() or (is_higher_order(func) and in_own_compile()):
        return ""
    name = _route(cls, func, descends)
    return name if name and may_trace((cls, name)) else ""


def trace(mode: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a call through one mode while Dynamo traces it, guarding only on what it uses."""
    name = traced_route(type(mode), func, mode.descend)
    if name == "":
        return under_compile.forward(func, args, kwargs)
    handler, handled = _bound(mode, func, name)
    return handler(Call(func, args, kwargs, handled, None))
