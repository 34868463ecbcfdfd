"""Runs the body of one of torch's Python functions while modes are on.

Such a function starts by asking `has_torch_function`, and hands itself to the top mode if so.
`redispatch_function` gets past that, but torch 2.11 lacks it and it skips the lower modes too.
So we run a copy of the function whose globals answer the question differently.
"""

import builtins
import functools
import warnings
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from modestack._torch import private_names
from modestack._torch.dynamo import is_dynamo_compiling, precomputed
from modestack._torch.function_cache import function_cache
from modestack._torch.schemas import aten

with private_names():
    from torch import _VF
    from torch._jit_internal import boolean_dispatched

_BUILTINS = vars(builtins)
_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _Globals(dict[str, Any]):
    """A module's live globals, with a few replaced."""

    def __init__(self, module: dict[str, Any], replaced: Mapping[str, Any]) -> None:
        # Warnings and relative imports read these without going through __missing__.
        known = ("__name__", "__package__", "__spec__", "__builtins__")
        super().__init__({name: module[name] for name in known if name in module}, **replaced)
        self.module = module

    def __missing__(self, name: str) -> Any:
        # Python would go on to the builtins after a KeyError, which costs a microsecond each time.
        module = self.module
        return module[name] if name in module else _BUILTINS[name]


def _module_with(module: ModuleType, replaced: Mapping[str, Any]) -> ModuleType:
    """For code that says `torch.overrides.has_torch_function`, which no global can replace."""
    copy = ModuleType(module.__name__)
    vars(copy).update(replaced, __getattr__=functools.partial(getattr, module))
    return copy


def _replacements(function: FunctionType, check: Callable[..., bool]) -> dict[str, Any]:
    """The globals that make `function` ask `check` instead of torch. Empty if it never asks."""
    names = function.__code__.co_names
    checks = {name: check for name in _CHECKS if name in names}
    overrides = _module_with(torch.overrides, checks)
    replaced: dict[str, Any] = {}
    for name in names if checks else ():
        value = function.__globals__.get(name)
        if name in checks and value is not None:
            replaced[name] = check
        elif value is torch.overrides:
            replaced[name] = overrides
        elif value is torch and "overrides" in names:
            replaced[name] = _module_with(torch, {"overrides": overrides})
    return replaced


def with_check(function: FunctionType, check: Callable[..., bool]) -> FunctionType | None:
    """A copy of `function` that asks `check` instead of torch, or None if it never asks."""
    replaced = _replacements(function, check)
    return with_globals(function, _Globals(function.__globals__, replaced)) if replaced else None


def with_globals(function: FunctionType, namespace: dict[str, Any]) -> FunctionType:
    copy = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def definition(func: Any) -> Any:
    """The function written for `func`: `F.max_pool2d`, say, only picks one of two."""
    while isinstance(func, FunctionType) and func in boolean_dispatched:
        func = boolean_dispatched[func]["if_false"]
    return func


def _no(*arguments: object, **options: object) -> bool:
    return False


def _open(func: Any, copy: Callable[[FunctionType], Any]) -> Callable[..., Any] | None:
    if not isinstance(func, FunctionType):
        return None
    if func in boolean_dispatched:  # such as `F.max_pool2d`: each of its two choices asks
        choice = boolean_dispatched[func]
        yes, no = _open(choice["if_true"], copy), _open(choice["if_false"], copy)
        name, index, default = choice["arg_name"], choice["index"], choice["default"]
        if yes is None or no is None:
            return None

        def choose(*args: Any, **kwargs: Any) -> Any:
            flag = args[index] if index < len(args) else kwargs.get(name, default)
            return (yes if flag else no)(*args, **kwargs)

        return choose
    names = func.__code__.co_names
    # `Tensor.unflatten` calls its C++ namesake, which reports itself as `Tensor.unflatten` again.
    if "handle_torch_function" not in names or "super" in names or not _replacements(func, _no):
        return None
    opened: Callable[..., Any] | None = copy(func)
    return opened


@function_cache
def _eager_body(func: object) -> Callable[..., Any] | None:
    return _open(func, lambda function: with_check(function, _no))


def _names(code: CodeType) -> set[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _check_with(error: type[Exception], holds: Any, message: Callable[[], str]) -> None:
    """Dynamo refuses torch's own if the message mentions a tensor."""
    if not holds:
        raise error(message())


_TRACEABLE = {
    "warnings": _module_with(warnings, {"warn": _no}),  # a warning would break the graph
    "_infer_size": torch.broadcast_shapes,  # torch 2.11 hands it tuples, which it refuses
}


def _traceable(function: FunctionType) -> dict[str, Any]:
    """Substitutes for the parts of `torch` in it that Dynamo cannot trace."""
    names = _names(function.__code__)
    if "_check_with" in names:
        return {"torch": _module_with(torch, {"_check_with": _check_with})}
    # It does not know the builtin behind a Python function such as `torch.split`.
    shadowed = [n for n in names if isinstance(vars(torch).get(n), FunctionType) and aten(n)]
    if "_VF" not in names or not shadowed:
        return {}
    functions = _module_with(_VF, {name: aten(name) for name in shadowed})
    return {"_VF": functions, "torch": _module_with(torch, {"_VF": functions})}


def _inlined(function: FunctionType, replaced: dict[str, Any]) -> FunctionType:
    """A copy that Dynamo looks into, with the private helpers that it calls.

    Dynamo puts torch's own functions in the graph whole, which would hide their calls from modes.
    It knows them by identity and by file, and it takes globals from the module that they name.
    """
    module = function.__globals__
    namespace = {name: module[name] for name in _names(function.__code__) if name in module}
    namespace.pop("__name__", None)
    namespace["__builtins__"] = module["__builtins__"]
    for name, value in namespace.items():
        is_helper = isinstance(value, FunctionType) and (
            value.__globals__ is module or value.__module__ == "torch.nn.modules.utils"
        )
        if is_helper and name.startswith("_") and not set(_CHECKS) & _names(value.__code__):
            namespace[name] = value if name in _names(value.__code__) else _inlined(value, {})
    namespace |= {name: _TRACEABLE[name] for name in _TRACEABLE.keys() & namespace.keys()}
    copy = with_globals(function, namespace | _traceable(function) | replaced)
    copy.__code__ = copy.__code__.replace(co_filename=f"<copy of {function.__qualname__}>")
    return copy


@precomputed
def _traced_body(func: object) -> Callable[..., Any] | None:
    def copy(function: FunctionType) -> FunctionType | None:
        if "_VariableFunctions" in function.__code__.co_names:  # unknown to Dynamo too
            return None
        return _inlined(function, _replacements(function, _no))

    return _open(func, copy)


def body(func: object) -> Callable[..., Any] | None:
    """`func` without its hand-over to the modes, or None if it has no Python body to run."""
    return _traced_body(func) if is_dynamo_compiling() else _eager_body(func)
