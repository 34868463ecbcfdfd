"""Which functions mean the same: `torch.add`, `x.add`, `x + y` and `torch.ops.aten.add`.

Variants are grouped by the aten operator behind them. C++ bindings carry its name. A Python
function of that name joins them if the operator has every argument that the function requires.
The tables list the exceptions.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, GetSetDescriptorType, MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F

from modestack._torch import schemas
from modestack._torch.dynamo import constant
from modestack._torch.function_bodies import definition
from modestack._torch.function_cache import function_cache
from modestack._torch.names import bare_name, name_of

_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
OPERATORS = {
    **{f"__{name}__": op for name, op in _BINARY.items()},
    **{f"__i{name}__": f"{op}_" for name, op in _BINARY.items()},
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs")},
    # These commute, and arrive as the plain operation. The other `__r*__` arrive as themselves.
    **{f"__r{name}__": _BINARY[name] for name in ("add", "mul", "and", "or", "xor")},
    "__pos__": "positive",
    "__invert__": "bitwise_not",
}

_UNDOCUMENTED_ALIASES = (("special_gammaln", "lgamma"), ("true_divide", "div"))

# Functions of `F` whose operator has another name.
_OPERATOR_OF = {"cross_entropy": "cross_entropy_loss", "nll_loss": "nll_loss_nd"}

# Python functions that share an operator's name and arguments, but return something else or read
# an argument differently.
UNLIKE_THEIR_OPERATOR = frozenset(
    {
        *(f"adaptive_max_pool{n}d" for n in (1, 2, 3)),
        *(f"fractional_max_pool{n}d" for n in (2, 3)),
        *("backward", "cdist", "embedding_bag", "resize", "stft", "unique_consecutive"),
    }
)

# Python functions' names for arguments that their operator calls something else.
RENAMED: dict[Callable[..., Any], dict[str, str]] = {
    F.alpha_dropout: {"training": "train"},
    F.dropout: {"training": "train"},
    F.feature_alpha_dropout: {"training": "train"},
    F.embedding: {"input": "indices"},
    torch.split: {"tensor": "input", "split_size_or_sections": "split_size"},
}


@functools.cache
def _aliases() -> dict[str, tuple[str, ...]]:
    groups: dict[str, set[str]] = {}
    for first, second in (*schemas.documented_aliases(), *_UNDOCUMENTED_ALIASES):
        for a, b in ((first, second), (f"{first}_", f"{second}_")):
            merged = groups.get(a, {a}) | groups.get(b, {b})
            groups.update(dict.fromkeys(merged, merged))
    return {name: tuple(sorted(group, key=lambda n: (len(n), n))) for name, group in groups.items()}


def names_for(name: str) -> tuple[str, ...]:
    """All names of the operator `name`, in an order that does not depend on which was given."""
    return _aliases().get(name, (name,))


def _fits(func: FunctionType, name: str) -> bool:
    operator = schemas.aten(name)
    if operator is None or name in UNLIKE_THEIR_OPERATOR:
        return False
    known = {"input", *(a.name for schema in schemas.schemas(operator) for a in schema)}
    renamed = RENAMED.get(func, {})
    return all(
        renamed.get(p.name, p.name) in known
        for p in inspect.signature(definition(func)).parameters.values()
        if p.default is p.empty
    )


def _python_functions(name: str) -> Iterator[FunctionType]:
    in_f = [n for n, op in _OPERATOR_OF.items() if op == name] or [name]
    found = [vars(torch).get(name), vars(torch.Tensor).get(name)]
    found += [vars(F).get(n) for n in in_f if _OPERATOR_OF.get(n, name) == name]
    return (func for func in found if isinstance(func, FunctionType))


@functools.cache
def _variants_of(name: str) -> tuple[Any, ...]:
    found: list[Any] = []
    for alias in names_for(name):
        found += schemas.bindings(alias)
        found += [func for func in _python_functions(alias) if _fits(func, alias)]
        symbols = [symbol for symbol, op in OPERATORS.items() if op == alias]
        found += [getattr(torch.Tensor, s) for s in symbols if hasattr(torch.Tensor, s)]
        for operator in filter(None, map(schemas.aten, [alias, *symbols])):
            found += [operator, *schemas.overloads(operator)]
    return tuple(dict.fromkeys(found))


def operator_name(func: object) -> str | None:
    """The operator of which `func` is a variant, if it is one."""
    name = schemas.aten_name(func) or getattr(func, "__name__", "")
    for candidate in (OPERATORS.get(name), _OPERATOR_OF.get(name), name, name.lstrip("_")):
        if candidate and func in _variants_of(candidate):
            return candidate
    return None


@functools.cache
def _usual_name(operator: str) -> str:
    """Of an operator's names, the one that is no alias: "clamp" for "clip", "erf" in `torch`."""
    prefixes = ("special_", "linalg_")
    pairs = (*schemas.documented_aliases(), *_UNDOCUMENTED_ALIASES)
    aliases = {alias for alias, name in pairs if alias != name and not name.startswith(prefixes)}
    usual = min(names_for(operator), key=lambda name: (name.startswith(prefixes), name in aliases))
    return next((name for name, op in _OPERATOR_OF.items() if op == usual), usual)


@constant
@function_cache
def shared_name(func: object) -> str:
    """The name that `func` shares with its variants and their in-place forms."""
    name = (type(func).__hash__ is not None and operator_name(func)) or bare_name(func)
    name = OPERATORS.get(name, name)
    if name.startswith("__") and name.endswith("__"):
        return name[2:-2]
    return _usual_name(name.removesuffix("_") or name)


def normalised(func: object) -> Any:
    """`func` as a mode receives it: a property as its getter, a custom op as its overload."""
    if isinstance(func, GetSetDescriptorType | property):
        return func.__get__
    return schemas.as_called(func)


def variants(func: object) -> tuple[Any, ...]:
    """Every function with the meaning of `func`, itself included."""
    if (name := operator_name(func)) is not None:
        return _variants_of(name)
    if (packet := schemas.packet_of(func)) is not None:
        return (packet, *schemas.overloads(packet))
    if isinstance(func, FunctionType):  # `torch.unique` and `x.unique`
        pair = (vars(torch).get(func.__name__), vars(torch.Tensor).get(func.__name__))
        if func in pair and all(isinstance(f, FunctionType) for f in pair):
            return pair
    return (func,)


def _hands_over(func: object) -> bool:
    """Whether a Python function, or one that it wraps, passes its calls to modes."""
    func = definition(func)
    code = getattr(func, "__code__", None)
    if code is not None and "handle_torch_function" in code.co_names:
        return True
    return hasattr(func, "__wrapped__") and _hands_over(func.__wrapped__)


# C++ functions that reach modes though they have no operator, and those that never do.
_SEEN = (torch.tensor, torch.as_tensor, torch.asarray, torch.device)
_NEVER_SEEN = (torch.range, torch.Tensor.as_subclass)


def is_visible(func: Any) -> bool:
    """Whether calling `func` itself reaches a mode."""
    if schemas.is_operator(func) or func in _SEEN:
        return True
    if func in _NEVER_SEEN:
        return False
    if isinstance(func, MethodWrapperType):
        descriptor = func.__self__
        name = getattr(descriptor, "__name__", None) or getattr(descriptor, "fget", func).__name__
        if getattr(torch.Tensor, name, None) is not descriptor:
            return False
        return not isinstance(descriptor, property) or _hands_over(descriptor.fget)
    if not schemas.is_builtin(func):
        return _hands_over(func)
    if getattr(torch.Tensor, func.__name__, None) is func and not hasattr(func, "__self__"):
        return True
    if func not in schemas.bindings(func.__name__):
        return False
    listed = torch.overrides.get_overridable_functions().values()
    return schemas.aten(func.__name__) is not None or any(func in group for group in listed)


def seen_as(func: object) -> tuple[Any, ...]:
    """What a mode may receive when `func` is called. Raises if that is nothing."""
    func = normalised(func)
    if not callable(func):
        raise TypeError(f"{func!r} is not a function: pass one such as torch.add")
    if is_visible(func):
        return (func,)
    others = tuple(filter(is_visible, variants(func)))
    if not others or func in _NEVER_SEEN:
        raise TypeError(
            f"no mode can see {name_of(func)}: torch does not pass its calls to "
            "__torch_function__. If it calls other torch functions, name those instead."
        )
    return others
