"""Swapping one function for another."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from typing_extensions import override

import modestack as ms
from modestack._torch.dynamo import precomputed
from modestack._torch.function_paths import from_path, to_path
from modestack._torch.names import name_of


class Replace(ms.Mode):
    """Calls `replacement` wherever `func` would have been called, for each `{func: replacement}`.

    That includes `func`'s other variants, and the insides of torch's Python functions. The
    replacement has `func`'s signature. It sees only the layers below, so it may call `func`.
    """

    descend = True
    _has_handlers = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Handlers belong to classes, so there is a class for each set of functions.
        if cls is Replace and args and isinstance(args[0], Mapping):
            return super().__new__(_handling(cls, *args[0]))
        return super().__new__(cls)

    # The arguments are for a subclass's `__init__` too. `help` should show those of ours.
    __new__.__signature__ = inspect.signature(lambda cls, replacements: None)  # type: ignore[attr-defined]

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        if not isinstance(replacements, Mapping):
            raise TypeError(
                f"Replace takes a dict, as in Replace({{F.relu: F.silu}}), not {replacements!r}"
            )
        for func, replacement in replacements.items():
            if not callable(replacement):
                raise TypeError(
                    f"the replacement for {name_of(func)} is not a function: {replacement!r}"
                )
        self._replacements = dict(replacements)
        if not self._has_handlers:  # a subclass names its functions only now
            self.__class__ = _handling(type(self), *replacements)

    @override
    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(name_of, self._replacements))})"

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        paths = {to_path(func): to_path(new) for func, new in self._replacements.items()}
        return _blank, (type(self).__base__, *paths), {**vars(self), "_replacements": paths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        functions = {from_path(f): from_path(new) for f, new in state["_replacements"].items()}
        vars(self).update(state, _replacements=functions)

    @override
    def cache_key(self) -> Hashable:
        return frozenset(self._replacements.items())


@precomputed
def _handling(base: object, *functions: Any) -> type[Replace]:
    return _subclass(base, frozenset(functions))


@functools.cache
def _subclass(base: type[Replace], functions: frozenset[Any]) -> type[Replace]:
    """Equal instances get the same class, and so share compiled graphs."""

    def handler(func: object) -> Callable[[Replace, ms.Call], Any]:
        @ms.handles(func)
        def replace(self: Replace, call: ms.Call) -> Any:
            return call.redirect(self._replacements[func])

        return replace

    handlers: dict[str, object] = {}
    for func in functions:
        name = "replace_" + re.sub(r"\W", "_", name_of(func).rpartition(".")[2])
        while name in handlers:  # such as `aten.sin.default` and `aten.cos.default`
            name += "_"
        handlers[name] = handler(func)
    namespace = {"__module__": base.__module__, "_has_handlers": True, **handlers}
    return type(base.__name__, (base,), namespace)


def _blank(base: type[Replace], *functions: Any) -> Replace:
    """For pickle, which cannot find a class like that by name."""
    return ms.Mode.__new__(_handling(base, *map(from_path, functions)))
