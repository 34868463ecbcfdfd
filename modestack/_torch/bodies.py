"""Runs the body of one of torch's Python functions while modes are on.

Such a function starts by asking `has_torch_function`, and hands itself to the top mode if so.
`redispatch_function` gets past that, but torch 2.11 lacks it and it skips the lower modes too.
So we run a copy of the function whose globals answer the question differently.
"""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch

from . import private_names

with private_names():
    from torch._jit_internal import boolean_dispatched

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _Globals(dict[str, Any]):
    """A module's live globals, with a few replaced."""

    def __init__(self, module: dict[str, Any], replaced: Mapping[str, Any]) -> None:
        # Warnings and relative imports read these without going through __missing__.
        known = ("__name__", "__package__", "__spec__", "__builtins__")
        super().__init__({name: module[name] for name in known if name in module}, **replaced)
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _module_with(module: ModuleType, replaced: Mapping[str, Any]) -> ModuleType:
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(replaced, __getattr__=functools.partial(getattr, module))
    return stand_in


def with_check(function: FunctionType, check: Callable[..., bool]) -> FunctionType | None:
    """A copy of `function` that asks `check` instead of torch, or None if it never asks."""
    names = function.__code__.co_names
    checks = {name: check for name in _CHECKS if name in names}
    if not checks:
        return None
    overrides = _module_with(torch.overrides, checks)
    replaced: dict[str, Any] = {}
    for name in names:
        value = function.__globals__.get(name)
        if name in checks and value is not None:
            replaced[name] = check
        elif value is torch.overrides:
            replaced[name] = overrides
        elif value is torch and "overrides" in names:
            replaced[name] = _module_with(torch, {"overrides": overrides})
    if not replaced:
        return None
    return with_globals(function, _Globals(function.__globals__, replaced))


def with_globals(function: FunctionType, namespace: dict[str, Any]) -> FunctionType:
    copy = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def definition(func: Any) -> Any:
    """The function written for `func`: `F.max_pool2d`, say, only picks one of two."""
    if isinstance(func, FunctionType) and func in boolean_dispatched:
        return boolean_dispatched[func]["if_false"]
    return func


def _no(*arguments: object) -> bool:
    return False


@functools.lru_cache(maxsize=2048)
def body(func: object) -> Callable[..., Any] | None:
    """`func` without its hand-over to the modes, or None if it has no Python body to run."""
    func = definition(func)
    # `Tensor.unflatten` calls its C++ namesake, which reports itself as `Tensor.unflatten` again.
    if not isinstance(func, FunctionType) or "super" in func.__code__.co_names:
        return None
    return with_check(func, _no)
