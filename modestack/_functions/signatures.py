"""The parameters of any torch function, under keys that all its variants share."""

import inspect
from collections.abc import Callable, Mapping
from types import MethodWrapperType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from modestack._functions.variants import OPERATORS, RENAMED, names_for, operator_name
from modestack._torch import schemas
from modestack._torch.function_bodies import definition
from modestack._torch.function_cache import function_cache
from modestack._torch.schemas import REQUIRED, Argument


class Parameter(NamedTuple):
    name: str  # its keyword in this variant
    key: str
    default: Any = REQUIRED
    kind: Literal["either", "keyword", "*", "**"] = "either"
    type: str | None = None  # from the schema, to tell overloads apart
    optional: bool = False


Signature = tuple[Parameter, ...]

_OPTIONS = {"dtype": None, "device": None, "requires_grad": False, "pin_memory": False}
_CAST = {"memory_format": torch.preserve_format}
_TO = {"non_blocking": False, "copy": False, **_CAST}
_CASTS = "bfloat16 bool byte cdouble cfloat char cpu double float half int long short"

# Bindings written by hand in C++, with no schema or unlike it. An overload maps names to defaults.
_HAND_BOUND: dict[Any, list[dict[str, Any]]] = {
    torch.tensor: [{"data": REQUIRED, **_OPTIONS}],
    torch.as_tensor: [{"data": REQUIRED, "dtype": None, "device": None}],
    torch.asarray: [{"obj": REQUIRED, **_OPTIONS, "copy": None}],
    torch.nonzero: [{"input": REQUIRED, "out": None, "as_tuple": False}],
    Tensor.nonzero: [{"self": REQUIRED, "as_tuple": False}],
    Tensor.new_tensor: [{"self": REQUIRED, "data": REQUIRED, **_OPTIONS}],
    Tensor.to: [
        {"self": REQUIRED, "device": None, "dtype": None, **_TO},
        {"self": REQUIRED, "dtype": REQUIRED, **_TO},
        {"self": REQUIRED, "other": REQUIRED, **_TO},
    ],
    Tensor.type: [{"self": REQUIRED, "dtype": None, "non_blocking": False}],
    Tensor.size: [{"self": REQUIRED, "dim": None}],
    Tensor.stride: [{"self": REQUIRED, "dim": None}],
    Tensor.is_contiguous: [{"self": REQUIRED, "memory_format": torch.contiguous_format}],
    Tensor.numpy: [{"self": REQUIRED, "force": False}],
    Tensor.apply_: [{"self": REQUIRED, "callable": REQUIRED}],
    Tensor.__getitem__: [{"self": REQUIRED, "index": REQUIRED}],
    Tensor.__setitem__: [{"self": REQUIRED, "index": REQUIRED, "value": REQUIRED}],
    **{getattr(Tensor, name): [{"self": REQUIRED, **_CAST}] for name in _CASTS.split()},
    **{
        method: [{"self": REQUIRED, "device": None, "non_blocking": False, **_CAST}]
        for method in (Tensor.cuda, Tensor.xpu)
    },
}
# The leading arguments of deprecated overloads that torch still accepts, and that have no schema.
_OLD_ORDERS = {
    **dict.fromkeys(["add", "sub"], ("input alpha",)),
    **dict.fromkeys(["addcmul", "addcdiv"], ("input value",)),
    **dict.fromkeys(
        ["addmm", "addmv", "addr", "addbmm", "baddbmm"], ("beta input", "beta input alpha")
    ),
}
_TO_TYPES = {"device": "Device", "dtype": "ScalarType", "other": "Tensor"}


def _key(name: str) -> str:
    return "input" if name == "self" else name


def _by_hand(func: object) -> list[Signature]:
    types = _TO_TYPES if func is Tensor.to else {}
    return [
        tuple(
            Parameter(name, _key(name), default, "either", types.get(name), default is None)
            for name, default in overload.items()
        )
        for overload in _HAND_BOUND[func]
    ]


def _from_python(func: Callable[..., Any]) -> Signature:
    kinds: Mapping[Any, Any] = {
        inspect.Parameter.KEYWORD_ONLY: "keyword",
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    renamed = RENAMED.get(func, {}) if inspect.isfunction(func) else {}
    return tuple(
        Parameter(
            p.name,
            renamed.get(p.name, _key(p.name)),
            REQUIRED if p.default is p.empty else p.default,
            kinds.get(p.kind, "either"),
        )
        for p in inspect.signature(definition(func)).parameters.values()
    )


def _keys(schema: list[Argument], name: str | None) -> list[str]:
    """An alias may rename arguments, as `swapaxes` does, so take the keys of its first name."""
    first = schemas.aten(names_for(name)[0]) if name else None
    candidates = schemas.schemas(first)
    if schema not in candidates:
        shape = [(a.type, a.is_out) for a in schema]
        schema = next((s for s in candidates if [(a.type, a.is_out) for a in s] == shape), schema)
    single_out = sum(a.is_out for a in schema) == 1
    return ["out" if a.is_out and single_out else _key(a.name) for a in schema]


def _from_schema(schema: list[Argument], name: str | None) -> Signature:
    return tuple(
        Parameter(
            a.name, key, a.default, "keyword" if a.keyword_only else "either", a.type, a.optional
        )
        for a, key in zip(schema, _keys(schema, name), strict=True)
    )


def _from_binding(name: str, is_method: bool) -> list[Signature]:
    """Python's bindings turn an operator's `out` overloads into one optional `out=`."""
    all_schemas = schemas.schemas(schemas.aten(name))
    has_out = not is_method and any(a.is_out for schema in all_schemas for a in schema)
    signatures = []
    for schema in all_schemas:
        if any(a.is_out for a in schema):
            continue
        parameters = list(_from_schema(schema, name))
        if is_method:
            parameters.sort(key=lambda p: p.name != "self")
        else:
            parameters = [p._replace(name="input") if p.name == "self" else p for p in parameters]
        if any(p.name == "pin_memory" for p in parameters):
            parameters.append(Parameter("requires_grad", "requires_grad", False, "keyword"))
        if has_out:
            parameters.append(Parameter("out", "out", None, "keyword"))
        if not is_method or (parameters and parameters[0].name == "self"):
            signatures.append(tuple(parameters))
    return signatures + _scalars_first(name, signatures, is_method)


def _scalars_first(name: str, signatures: list[Signature], is_method: bool) -> list[Signature]:
    """The old forms that torch still accepts, such as `x.add_(-0.1, y)`."""
    found = []
    for order in _OLD_ORDERS.get(name.removesuffix("_"), ()):
        by_key = {p.key: p for p in signatures[0]}
        first = [by_key.pop(key)._replace(kind="either", default=REQUIRED) for key in order.split()]
        first.sort(key=lambda p: is_method and p.key != "input")
        found.append((*first, *by_key.values()))
    return found


@function_cache
def signatures(func: Any) -> tuple[Signature, ...]:
    """One signature for each overload of `func`."""
    if type(func).__hash__ is None:  # a callable object, sent by `handle_torch_function`
        return (_from_python(func),)
    if func in _HAND_BOUND:
        return tuple(_by_hand(func))
    name = operator_name(func)
    if schemas.packet_of(func) is not None:
        return tuple(_from_schema(schema, name) for schema in schemas.schemas(func))
    is_symbol = any(getattr(Tensor, symbol, None) is func for symbol in OPERATORS)
    if name is not None and (is_symbol or schemas.is_builtin(func)):
        is_method = is_symbol or not hasattr(func, "__self__")
        if found := _from_binding(name, is_method):
            return tuple(found)
    if isinstance(func, MethodWrapperType) or schemas.is_builtin(func):
        rest = "value" if func.__name__ == "__set__" else "args"
        kind: Any = "either" if rest == "value" else "*"
        return ((Parameter("self", "input"), Parameter(rest, rest, kind=kind)),)
    return (_from_python(func),)
