"""Torch's operators: their schemas, their aliases and the Python functions that reach them."""

import functools
import re
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, NamedTuple

import torch

from modestack._torch import private_names

with private_names():
    from torch._C import TensorBase, _dispatch_has_kernel
    from torch._library.custom_ops import CustomOpDef
    from torch._ops import OperatorBase, OpOverload, OpOverloadPacket

    _special = torch._C._special  # type: ignore[attr-defined]
    _MODULES = [
        getattr(torch._C, name) for name in ("_nn", "_linalg", "_fft", "_sparse", "_nested")
    ]

REQUIRED: Any = object()

_BINDINGS = (torch, torch.Tensor, TensorBase, _special, *_MODULES)
_BUILTIN = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)

# Schemas store these defaults as the numbers of C++ enums.
_ENUMS: dict[str, dict[int, object]] = {
    "ScalarType": {3: torch.int32, 4: torch.int64, 6: torch.float32},
    "Layout": {0: torch.strided},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
}


class Argument(NamedTuple):
    name: str
    type: str  # as the schema prints it, without Optional: "Tensor", "List[int]", "ScalarType"
    optional: bool
    default: Any
    keyword_only: bool
    is_out: bool


def is_operator(func: object) -> bool:
    return isinstance(func, OperatorBase | OpOverloadPacket)


def is_builtin(func: object) -> bool:
    return isinstance(func, _BUILTIN)


def as_called(func: object) -> object:
    """What a mode receives when `func` is called: a custom op arrives as its overload."""
    return func._opoverload if isinstance(func, CustomOpDef) else func


def packet_of(func: object) -> OpOverloadPacket | None:
    if isinstance(func, OpOverload):
        func = func.overloadpacket
    return func if isinstance(func, OpOverloadPacket) else None


def aten_name(func: object) -> str | None:
    """The name of `func`, if it is an aten operator or one of its overloads."""
    packet = packet_of(func)
    namespace, _, name = packet._qualified_op_name.partition("::") if packet else ("", "", "")
    return name if namespace == "aten" else None


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    return [getattr(packet, name) for name in packet.overloads()]


def _in_dispatcher(overload: OpOverload) -> bool:
    return _dispatch_has_kernel(overload.name())


@functools.cache
def aten(name: str) -> OpOverloadPacket | None:
    """The aten operator of this name. TorchScript's own, such as `aten::save`, do not count."""
    packet = getattr(torch.ops.aten, name, None)
    if isinstance(packet, OpOverloadPacket) and any(map(_in_dispatcher, overloads(packet))):
        return packet
    return None


def schemas(operator: object) -> list[list[Argument]]:
    """The arguments of an overload, or of each overload of an operator."""
    if isinstance(operator, OpOverload):
        chosen = [operator]
    elif isinstance(operator, OpOverloadPacket):
        chosen = list(filter(_in_dispatcher, overloads(operator))) or overloads(operator)
    else:
        chosen = []
    return [[_argument(a) for a in overload._schema.arguments] for overload in chosen]


def _argument(argument: Any) -> Argument:
    printed = str(argument.real_type)
    optional = printed.startswith("Optional[")
    kind = printed[len("Optional[") : -1] if optional else printed
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if kind in _ENUMS and isinstance(default, int):
        default = _ENUMS[kind].get(default, default)
    return Argument(argument.name, kind, optional, default, argument.kwarg_only, argument.is_out)


def bindings(name: str) -> Iterator[Callable[..., Any]]:
    """The C++ functions and Tensor methods of this name."""
    for namespace in _BINDINGS:
        func = vars(namespace).get(name)
        if isinstance(func, _BUILTIN):
            yield func


_ALIAS = re.compile(
    r"Alias (?:for|of) :(?:func|meth):`~?(?:torch|Tensor)\.([\w.]+)(?:\(\))?`(?! with)"
)


def documented_aliases() -> Iterator[tuple[str, str]]:
    """Pairs of names for one operator. At run time, torch says so only in its docstrings."""
    for namespace in _BINDINGS:
        for name, func in list(vars(namespace).items()):
            if isinstance(func, _BUILTIN) and (found := _ALIAS.search(func.__doc__ or "")):
                yield name, found[1].removeprefix("nn.functional.").replace(".", "_")
    for name in vars(_special):
        if name.startswith("special_") and hasattr(torch, name.removeprefix("special_")):
            yield name, name.removeprefix("special_")
