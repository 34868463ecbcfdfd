"""`@handles`, and the table of handlers that it gives each class.

The marks on the methods are the only record of what a class handles. A table is worked out from
them on demand and kept outside the class, for two reasons. cloudpickle copies a class of `__main__`
attribute by attribute, and IPython's autoreload changes the methods of a class in place.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self, TypeVar

from modestack._functions.variants import normalised, seen_as, variants
from modestack._torch.dynamo import skip_own_frame
from modestack._torch.dynamo_overridable import register_overridable
from modestack._torch.function_paths import from_path, to_path
from modestack._torch.names import name_of

_H = TypeVar("_H", bound=Callable[..., Any])

# For each variant: the handler's name, and the function that was given to `@handles`.
Table = dict[Any, tuple[str, Any]]


class Dependent(Protocol):
    def forget_handlers(self) -> None: ...


_tables: weakref.WeakKeyDictionary[type, Table] = weakref.WeakKeyDictionary()

dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
"""What has kept something that it read in a table. Each is told of the next change, and dropped."""


def _forget_tables() -> None:
    _tables.clear()
    try:
        while True:  # not a `for`: other threads may add to the set meanwhile
            dependents.pop().forget_handlers()
    except KeyError:
        pass


class Mark:
    """The functions that a method handles. Making one outdates every table."""

    def __init__(self, functions: Iterable[object]) -> None:
        self.functions = tuple(map(from_path, functions))
        register_overridable(variant for func in self.functions for variant in variants(func))
        _forget_tables()

    def __reduce__(self) -> tuple[type[Self], tuple[list[object]]]:
        return type(self), ([to_path(func) for func in self.functions],)


def _marked(method: object) -> tuple[Any, ...]:
    if isinstance(method, staticmethod | classmethod) and "_modestack_handles" not in vars(method):
        method = method.__func__
    mark = getattr(method, "__dict__", {}).get("_modestack_handles")
    return mark.functions if isinstance(mark, Mark) else ()


def marker(functions: tuple[Any, ...], base: type) -> Callable[[_H], _H]:
    """The decorator that `handles(*functions)` returns. `base` is the class that runs handlers."""
    if not functions:
        raise TypeError("@handles needs the functions to handle, as in @handles(torch.add)")
    for func in functions:
        seen_as(func)

    def mark(method: _H) -> _H:
        vars(method)["_modestack_handles"] = Mark((*map(normalised, functions), *_marked(method)))
        # A method is never told its class, but an object that we add to the class's body is.
        namespace = sys._getframe(1).f_locals
        if "__qualname__" in namespace and "__module__" in namespace:
            namespace["_modestack_base_check"] = _BaseCheck(base)
        return method

    return mark


class _BaseCheck:
    """Makes a class that has handlers, but nothing to run them, refuse to be turned on.

    It cannot be refused when it is defined, because it may be a mixin for a `Mode`.
    """

    def __init__(self, base: type) -> None:
        self.base = base

    def __set_name__(self, owner: Any, name: str) -> None:
        delattr(owner, name)
        if issubclass(owner, self.base):
            return
        base, own = self.base, vars(owner).get("__enter__")

        @skip_own_frame
        def __enter__(mode: Any) -> Any:
            if not issubclass(type(mode), base):
                raise TypeError(
                    f"{type(mode).__name__} has methods marked with @handles, which only a "
                    "modestack.Mode runs. Make it a subclass of modestack.Mode."
                )
            inherited: Any = super(owner, mode)
            return inherited.__enter__() if own is None else own(mode)

        owner.__enter__ = __enter__


def table_of(cls: type) -> Table:
    table = _tables.get(cls)
    if table is None:
        table = _tables[cls] = collect(cls)
    return table


def entry_for(cls: type, func: object) -> tuple[str, Any] | None:
    """What the class's table has for `func`."""
    if type(func).__hash__ is None:  # `handle_torch_function` lets any callable through
        return None
    entry = table_of(cls).get(func)
    if entry is None or any(_marked(vars(base).get(entry[0])) for base in cls.__mro__):
        return entry
    _forget_tables()  # a reload that only takes `@handles` off a method makes no mark
    return table_of(cls).get(func)


def collect(cls: type) -> Table:
    """The class's handlers. Those of a subclass replace its bases', by name and by function."""
    table: Table = {}
    for base in reversed(cls.__mro__):
        own: Table = {}
        for name, method in vars(base).items():
            functions = _marked(method)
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


def _clash(cls: type, first: tuple[str, Any], second: tuple[str, Any]) -> str:
    message = f"{cls.__name__}.{first[0]} and {cls.__name__}.{second[0]} both handle "
    message += name_of(first[1])
    if first[1] != second[1]:
        message += f", of which {name_of(second[1])} is a variant"
    return f"{message}. A mode has one handler for a function: merge the two."
