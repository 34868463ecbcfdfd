"""Caching what we work out about a function, without keeping the user's closures alive.

Any callable can reach a mode, through `handle_torch_function`. A closure may hold tensors, and a
callable object need not be hashable.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodWrapperType
from typing import Any, TypeVar, cast

from modestack._torch.schemas import is_builtin, is_operator

_F = TypeVar("_F", bound=Callable[..., Any])

_LIMIT = 4096


def _is_lasting(func: object) -> bool:
    if isinstance(func, FunctionType):
        is_torchs = func.__globals__.get("__name__", "").partition(".")[0] == "torch"
        return is_torchs or "<locals>" not in func.__code__.co_qualname
    return is_builtin(func) or is_operator(func) or isinstance(func, MethodWrapperType | type)


def function_cache(compute: _F, results: dict[tuple[object, ...], Any] | None = None) -> _F:
    """As `functools.cache`, but only for calls whose callable arguments all live on anyway."""
    results = {} if results is None else results

    @functools.wraps(compute)
    def cached(*args: object) -> object:
        try:
            return results[args]
        except (KeyError, TypeError):
            pass
        result = compute(*args)
        if all(map(_is_lasting, filter(callable, args))):
            if len(results) >= _LIMIT:
                results.clear()
            results[args] = result
        return result

    return cast(_F, cached)
