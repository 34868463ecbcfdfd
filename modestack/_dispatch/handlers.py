"""Which of a mode's methods takes a call."""

import functools
from collections.abc import Callable
from typing import Any

from modestack._dispatch import under_compile
from modestack._dispatch.call import Call
from modestack._dispatch.descend import can_descend, handle
from modestack._functions.variants import describe, variants
from modestack._torch.dynamo import constant, precomputed, tracing_backward

Handler = Callable[[Call], Any]
# For each spelling: the handler's name, and the function that was given to @handles.
Table = dict[Any, tuple[str, Any]]


def collect(cls: type) -> Table:
    """The class's handlers. Those of a subclass replace its bases', by name and by function."""
    table: Table = {}
    for base in reversed(cls.__mro__):
        own: Table = {}
        for name, method in vars(base).items():
            inner = method.__func__ if isinstance(method, staticmethod | classmethod) else None
            functions = _marked(method) or _marked(inner)
            if functions or method is None:
                table = {func: entry for func, entry in table.items() if entry[0] != name}
            for func in functions:
                for variant in variants(func):
                    other = own.setdefault(variant, (name, func))
                    if other[0] != name:
                        raise TypeError(_clash(base, other, (name, func)))
                own[func] = name, func
        table.update(own)
    return table


def _marked(method: object) -> tuple[Any, ...]:
    return tuple(getattr(method, "__dict__", {}).get("_modestack_handles", ()))


def _clash(cls: type, first: tuple[str, Any], second: tuple[str, Any]) -> str:
    message = f"{cls.__name__}.{first[0]} and {cls.__name__}.{second[0]} both handle "
    message += describe(first[1])
    if first[1] != second[1]:
        message += f", of which {describe(second[1])} is a spelling"
    return f"{message}. A mode has one handler for a function: merge the two."


def has_fallback(cls: Any) -> bool:
    return not hasattr(cls.fallback, "_modestack_default")


def _route(cls: Any, func: Any, descends: bool) -> str:
    """The name of the method that takes `func`, "descend", or "" if the call passes by."""
    table: Table = cls._modestack_handlers
    if func in table:
        return table[func][0]
    if descends and can_descend(func):
        return "descend"
    return "fallback" if has_fallback(cls) else ""


@precomputed
def _handled(cls: Any, func: Any) -> Any:
    return cls._modestack_handlers.get(func, ("", func))[1]


@constant
def _has_inside(func: Any) -> bool:
    return can_descend(func)


def _bound(mode: Any, func: Any, name: str) -> tuple[Handler, Any]:
    handler = mode.fallback if name == "descend" else getattr(mode, name)
    if _has_inside(func):
        handler = functools.partial(handle, handler, [mode] if name == "descend" else [])
    return handler, _handled(type(mode), func)


def handler_for(mode: Any, func: Any) -> tuple[Handler, Any] | None:
    """What takes `func`, and the function whose names its arguments go by."""
    name = _route(type(mode), func, mode.descend)
    return _bound(mode, func, name) if name else None


@constant
def traced_route(cls: Any, func: Any, descends: bool) -> str:
    under_compile.note_graph()
    return "" if tracing_backward() else _route(cls, func, descends)


def trace(mode: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a call through one mode while Dynamo traces it, guarding only on what it uses."""
    name = traced_route(type(mode), func, mode.descend)
    if name == "":
        return under_compile.forward(mode, func, args, kwargs)
    handler, handled = _bound(mode, func, name)
    return handler(Call(func, args, kwargs, handled, None))
