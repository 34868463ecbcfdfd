"""Arguments by name: finds the arguments of the handled function in a call of any variant.

Where an argument is depends only on the two functions and the call's shape: the types of its
arguments, and its keywords. So it is worked out once.
"""

import functools
import numbers
from types import NoneType
from typing import Any

import torch
from typing_extensions import override

from modestack._functions.signatures import Parameter, Signature, signatures
from modestack._torch.dynamo import constant, precomputed
from modestack._torch.function_cache import function_cache
from modestack._torch.names import name_of
from modestack._torch.schemas import REQUIRED

Shape = tuple[tuple[type, ...], tuple[str, ...], tuple[type, ...]]
# Where an argument is: ("at", index), ("from", index) for `x.view(2, 3)`, ("keyword", name), or
# ("others", names) for the `**kwargs` of a Python function.
Place = tuple[str, Any]
# Pairs of one value as two variants write it, such as "mean" and 1 for a loss's reduction.
Encoding = tuple[tuple[object, object], ...]
Location = tuple[str, Any, Any, Encoding, Encoding]  # `locate` says what the parts are.

# Torch's bindings also take NumPy's keywords.
_NUMPY = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
}

# Defaults that torch expresses by leaving the argument out of an overload or a variant.
_IMPLIED = {"start": 0, "low": 0, "cudnn_enabled": True}

# Values that Python functions and their operators write differently: key, Python's, the operator's.
_ENCODINGS: tuple[tuple[str, Any, Any], ...] = (
    ("reduction", "none", 0),
    ("reduction", "mean", 1),
    ("reduction", "sum", 2),
    ("padding_idx", None, -1),
    ("stride", None, []),
)

_INT = (numbers.Integral, torch.SymInt)
_NUMBER = (numbers.Number, torch.SymInt, torch.SymFloat, torch.SymBool)
_ACCEPTS: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "int": _INT,
    "SymInt": _INT,
    "float": _NUMBER,
    "number": _NUMBER,
    "bool": (bool, torch.SymBool),
    "str": (str,),
    "ScalarType": (torch.dtype, type),
    "Device": (torch.device, str, int),
    "Generator": (torch.Generator,),
    "MemoryFormat": (torch.memory_format,),
    "Layout": (torch.layout,),
}


def _is_int_list(parameter: Parameter) -> bool:
    return parameter.type in ("List[int]", "List[SymInt]")


# How badly a value fits a parameter. The overload with the lowest sum is the one that was called.
_EXACT, _CONVERTED, _BOOL_FOR_INT, _SCALAR_FOR_OTHER, _UNKNOWN_KEYWORD, _WRONG = 0, 1, 2, 3, 50, 100


def _misfit(parameter: Parameter, kind: type) -> int:
    wanted = parameter.type
    if wanted is None or (kind is NoneType and parameter.optional):
        return _EXACT
    if wanted.startswith("List["):
        if issubclass(kind, list | tuple):
            return _EXACT
        is_int = kind is not bool and issubclass(kind, _INT)
        return _CONVERTED if is_int and _is_int_list(parameter) else _WRONG
    accepted = _ACCEPTS.get(wanted)
    if accepted is None:
        return _CONVERTED
    if issubclass(kind, accepted):
        return _BOOL_FOR_INT if kind is bool and accepted is _INT else _EXACT
    takes_scalars = wanted == "Tensor" or accepted in (_INT, _NUMBER)
    is_scalar = issubclass(kind, (torch.Tensor, *_NUMBER))
    return _SCALAR_FOR_OTHER if is_scalar and takes_scalars else _WRONG


def _match(signature: Signature, shape: Shape) -> tuple[int, dict[str, Place]] | None:
    """How badly the call fits this overload, and where its arguments are by key."""
    positional, keywords, keyword_types = shape
    slots = [p for p in signature if p.kind in ("either", "*")]
    places: dict[str, Place] = {}
    misfit = 0
    for index, kind in enumerate(positional):
        if index >= len(slots):
            return None
        slot = slots[index]
        # `x.view(2, 3)` spreads out a list of ints, which torch allows for a sole argument.
        alone = index == len(slots) - 1 and index == (slots[0].name == "self")
        spread = alone and _is_int_list(slot) and not issubclass(kind, list | tuple | NoneType)
        if slot.kind == "*" or (
            spread and (slot.default is REQUIRED or len(positional) > index + 1)
        ):
            places[slot.key] = ("from", index)
            if slot.kind != "*":
                misfit += _CONVERTED if issubclass(kind, (*_INT, torch.Tensor)) else _WRONG
            break
        places[slot.key] = ("at", index)
        misfit += _misfit(slot, kind)

    named = {p.name: p for p in signature if p.kind in ("either", "keyword")}
    others = next((p for p in signature if p.kind == "**"), None)
    for keyword, kind in zip(keywords, keyword_types, strict=True):
        parameter = named.get(keyword)
        if parameter is None and others is not None:
            places[others.key] = ("others", (*places.get(others.key, ("", ()))[1], keyword))
            continue
        parameter = parameter or named.get(_NUMPY.get(keyword, keyword))
        if parameter is None:  # a few bindings have keywords of their own
            misfit += _UNKNOWN_KEYWORD
            continue
        if parameter.key in places:
            return None
        places[parameter.key] = ("keyword", keyword)
        misfit += _misfit(parameter, kind)

    for parameter in named.values():
        if parameter.key not in places and parameter.default is REQUIRED:
            if not parameter.optional:
                return None
            misfit += _CONVERTED
    return misfit, places


def _bind(func: object, shape: Shape) -> tuple[Signature, dict[str, Place]]:
    """Torch does not say which overload a call is for, so this takes the one that fits best."""
    matches = [(found, s) for s in signatures(func) if (found := _match(s, shape)) is not None]
    if not matches:
        types = ", ".join([*(kind.__name__ for kind in shape[0]), *(f"{k}=" for k in shape[1])])
        raise ValueError(
            f"cannot name the arguments of {name_of(func)}({types}): the call fits none of its "
            "current signatures. Use call.args and call.kwargs."
        )
    (_, places), signature = min(matches, key=lambda match: match[0][0])
    return signature, places


def _named(func: object, name: str) -> Parameter:
    parameters = [p for signature in signatures(func) for p in signature]
    for wanted in (name, {"input": "self", "self": "input"}.get(name)):
        found = [p for p in parameters if p.name == wanted]
        if found:
            return next((p for p in found if p.default is not REQUIRED), found[0])
    valid = ", ".join(dict.fromkeys(p.name for p in parameters))
    raise UnknownArgument(f"{name_of(func)} has no argument {name!r}. Its arguments are: {valid}")


@constant
@function_cache
def has_argument(func: object, name: str) -> bool:
    try:
        _named(func, name)
    except UnknownArgument:
        return False
    return True


class UnknownArgument(KeyError):
    """No error here is a `TypeError`, which `x + y` would swallow and turn into NotImplemented."""

    @override
    def __str__(self) -> str:
        return str(self.args[0])


def _encoding(source: Parameter, target: Parameter) -> Encoding:
    """Pairs of a value as `source` has it and as `target` has it."""
    if (source.type is None) == (target.type is None) or "str" in (source.type, target.type):
        return ()
    pairs = [(python, op) for key, python, op in _ENCODINGS if key == source.key]
    return tuple(pair if source.type is None else pair[::-1] for pair in pairs)


def translated(value: object, encoding: Encoding) -> Any:
    for theirs, ours in encoding:
        if type(value) is type(theirs) and value == theirs:
            return ours
    return value


def _default(parameter: Parameter) -> Any:
    if parameter.kind in ("*", "**"):
        return () if parameter.kind == "*" else {}
    return _IMPLIED.get(parameter.key) if parameter.default is REQUIRED else parameter.default


@precomputed
@function_cache
def locate(handled: object, func: object, shape: Shape, name: str) -> Location:
    """Where a call of `func` has the argument that `handled` calls `name`.

    Returns the two parts of a `Place`, the default, and the encodings for reading and for writing.
    The place is ("unset", keyword) if the caller left it out, or ("absent", None) if the overload
    that was called has no such argument.
    """
    return _location(_named(handled, name), *_bind(func, shape))


locations: dict[tuple[object, ...], Location | None] = {}
"""The cache of `locate_for_any_types`, for a caller that cannot afford the call."""


@functools.partial(function_cache, results=locations)
def locate_for_any_types(
    handled: object, func: object, name: str, count: int, *keywords: str
) -> Location | None:
    """What `locate` says of every call with `count` arguments and these keywords, if it is one."""
    wanted = _named(handled, name)
    found = []
    for signature in signatures(func):
        # Types move an argument within one overload only if they spread out a list of ints.
        for kind in (int, tuple):
            match = _match(signature, ((kind,) * count, keywords, (kind,) * len(keywords)))
            if match is not None:
                found.append(_location(wanted, signature, match[1]))
    # `repr`, because a default of 1 is not one of True.
    return found[0] if len(set(map(repr, found))) == 1 else None


def _location(wanted: Parameter, signature: Signature, places: dict[str, Place]) -> Location:
    actual = next((p for p in signature if p.key == wanted.key), None)
    if actual is None:
        return "absent", None, _default(wanted), (), ()
    inward, outward = _encoding(actual, wanted), _encoding(wanted, actual)
    if wanted.key in places:
        return *places[wanted.key], None, inward, outward
    if actual.default is REQUIRED or (actual.type is not None and wanted.type is None):
        default = _default(wanted)  # encoded as the handled function encodes it
    else:
        default = translated(_default(actual), inward)
    return "unset", actual.name, default, inward, outward


@precomputed
@function_cache
def outline(handled: object, func: object, shape: Shape, added: tuple[str, ...]) -> tuple[Any, ...]:
    """How to make this call of `func` as a call of `handled`, with the names `added`.

    Returns the names to pass by position and by keyword, and the (place, default, key) of each
    argument given for which `handled` has no parameter.
    """
    actual, places = _bind(func, shape)
    defaults = {p.key: _default(p) for p in actual}
    given = {*places, *(_named(handled, name).key for name in added)}

    def distance(signature: Signature) -> tuple[int, int]:
        keys = {p.key for p in signature}
        required = {p.key for p in signature if p.default is REQUIRED}
        return len(given - keys), len(required - given - defaults.keys())

    target = min(signatures(handled), key=distance)
    positional: list[str] = []
    keywords: list[str] = []
    for index, p in enumerate(target):
        if p.default is REQUIRED and p.kind == "either" and len(positional) == index:
            positional.append(p.name)
        elif p.key in given or (p.default is REQUIRED and not p.optional):
            keywords.append(p.name)
    keys = {p.key for p in target}
    extra = [(places[key], defaults[key], key) for key in places if key not in keys]
    extra = [entry for entry in extra if not entry[2].startswith("_")]  # such as `_stacklevel`
    return tuple(positional), tuple(keywords), tuple(extra)
