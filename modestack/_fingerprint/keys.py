"""Turns a value into a key: nested tuples that are hashable, cannot change and hold no tensor.

A key is `(form, kind, content)`, where `kind` is the value's type:

| form    | content                                                          |
|---------|------------------------------------------------------------------|
| VALUE   | the value itself, or something that stands for it                |
| TEXT    | how the value prints, which is all there is to it                |
| TENSOR  | the values of `TENSOR_FIELDS`                                    |
| ITEMS   | a key for each item                                              |
| MEMBERS | the same, as a frozenset                                         |
| FIELDS  | `(label, key)` pairs                                             |

The content of a large container or object is wrapped in `Parts`. So the work of making, hashing and
comparing a key grows with the number of distinct values, not with the number of paths to them.
"""

import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import gc
import itertools
import re
import types
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from modestack._fingerprint.parts import shared
from modestack._torch.global_state import (
    OPERATORS,
    describe_mesh,
    is_instance,
    mesh_groups,
    registered_parts,
    tensor_parts,
)
from modestack._torch.subclasses import is_dtensor

Key = tuple[str, type, Any]
VALUE, TEXT, TENSOR, ITEMS, MEMBERS, FIELDS = (
    "value",
    "text",
    "tensor",
    "items",
    "members",
    "fields",
)
_HAVE_PARTS = (ITEMS, MEMBERS, FIELDS)
_SMALL = 32  # up to this many keys are quicker to hash and compare than to share
TENSOR_FIELDS = (
    *("shape", "stride", "offset", "layout", "dtype", "device", "conj", "neg", "requires_grad"),
    "same as tensor",  # the number of an earlier tensor of the call, or None
)

_ATOMS = {
    *(int, bool, str, bytes, type(None), type(...), object, range, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_CONSTANTS = (
    *(type, enum.Enum, types.ModuleType, *OPERATORS),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
)
# What decorators leave on a function. Its closure has all that they add to its meaning.
_MARKS = ("__", "_modestack", "_torchdynamo", "_dynamo")


class Unkeyable(Exception):
    """`path` leads from the outermost value to the one that has no key."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path = ""


_serials: dict[int, tuple[weakref.ref[Any], int]] = {}
_counter = itertools.count(1)


def identity(value: object) -> Key:
    """Stands for this very object without keeping it alive. Unlike an `id`, it is never reused."""
    address = id(value)
    known = _serials.get(address)
    if known is None or known[0]() is not value:
        try:
            watcher = weakref.ref(value, lambda _, forget=_serials.pop: forget(address, None))  # type: ignore[misc]
        except TypeError:
            if any(held is not type(value) for held in gc.get_referents(value)):
                raise Unkeyable(f"a {type(value).__name__} has no value to compare") from None
            return VALUE, type(value), value  # it leads to no tensor, so it may be held
        known = _serials[address] = watcher, next(_counter)
    return TEXT, type(value), f"{getattr(value, '__name__', type(value).__name__)} #{known[1]}"


def attributes(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    found[name] = getattr(value, name)
    return found


class Keyer:
    """Keys the values of one call. Use it with torch functions off.

    A `wary` one is for what is inside a mode, where anything may change a result: it refuses
    tensors, whose values it cannot see. Unless the mode `stated` what matters, it also trusts no
    object's own `==`, and refuses those that do not show their state.
    """

    __slots__ = ("known", "objects", "reaching", "stated", "tensors", "unshared", "wary")

    def __init__(self, wary: bool = False, stated: bool = True) -> None:
        self.wary = wary
        self.stated = stated
        # By id: the number of each, and the thing itself so that its id is not reused.
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.objects: dict[int, tuple[int, object]] = {}
        # By id too: keys that would come out the same again, and what `_reaches_tensor` found.
        self.known: dict[int, tuple[Key, int, object]] = {}
        self.reaching: dict[int, tuple[bool, object]] = {}
        self.unshared = 0  # how many keys so far are inside no `Parts`

    def key(self, value: Any) -> Key:
        kind = type(value)
        if kind is Tensor and value.layout is torch.strided and not value.is_nested:
            return self._dense(value, value.shape, value.stride(), value.storage_offset())
        if kind in _ATOMS:
            return VALUE, kind, value
        if kind is float or kind is complex:  # -0.0 equals 0.0, and nan does not equal nan
            return TEXT, kind, repr(value)
        if (known := self.known.get(id(value))) is not None:
            self.unshared += known[1]
            return known[0]
        numbered, before = len(self.tensors) + len(self.objects), self.unshared
        key: Key
        if kind is tuple or kind is list:
            key = ITEMS, kind, self.items(value)
        elif isinstance(value, Tensor):
            return self._tensor(value)
        else:
            key = self._container(value) or self._special(value) or self._object(value)
        size = self.unshared - before + len(key[2]) if key[0] in _HAVE_PARTS else 0
        if size > _SMALL:
            key, size = (key[0], key[1], shared(key[2])), 0
        self.unshared = before + size
        # A tensor or object has one key where it is first met, and another ever after.
        if numbered == len(self.tensors) + len(self.objects):
            self.known[id(value)] = key, size, value
        return key

    def items(self, values: Iterable[Any]) -> tuple[Key, ...]:
        keys: list[Key] = []
        try:
            for value in values:
                keys.append(self.key(value))
        except Unkeyable as error:
            error.path = f"[{len(keys)}]{error.path}"
            raise
        return tuple(keys)

    def fields(self, values: Mapping[str, Any], prefix: str = ".") -> tuple[tuple[str, Key], ...]:
        pairs = []
        for name, value in list(values.items()):
            try:
                pairs.append((prefix + name, self.key(value)))
            except Unkeyable as error:
                error.path = prefix + name + error.path
                raise
        return tuple(pairs)

    def _dense(self, tensor: Tensor, shape: object, stride: object, offset: object) -> Key:
        if self.wary:
            raise Unkeyable("a tensor's values may matter")
        earlier = self.tensors.get(id(tensor))
        if earlier is None:
            self.tensors[id(tensor)] = len(self.tensors), tensor
        return (
            TENSOR,
            type(tensor),
            (
                shape,
                stride,
                offset,
                tensor.layout,
                tensor.dtype,
                tensor.device,
                tensor.is_conj(),
                tensor.is_neg(),
                tensor.requires_grad,
                earlier and earlier[0],
            ),
        )

    def _tensor(self, tensor: Any) -> Key:
        if tensor.is_nested:  # its parts say it all
            dense = self._dense(tensor, None, None, None)
        elif tensor.layout is not torch.strided:
            dense = self._dense(tensor, tensor.shape, None, None)
        else:
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            if any(type(n) is not int for n in (*geometry[0], *geometry[1], geometry[2])):
                raise Unkeyable("its shape is symbolic")
            dense = self._dense(tensor, *geometry)
        first: tuple[tuple[str, Key], ...] = ()
        if is_dtensor(tensor):
            # As text, because some placements hold a tensor, and some equal those of other types.
            text = re.sub(r"\bdim=", "", ", ".join(map(repr, tensor.placements)))
            first = ((": placements", (TEXT, tuple, text)), *self._mesh(tensor.device_mesh))
        rest = self.fields(tensor_parts(tensor), ": ")
        return (FIELDS, type(tensor), (*first, ("", dense), *rest)) if first or rest else dense

    def _mesh(self, mesh: Any) -> tuple[tuple[str, Key], ...]:
        """Meshes are equal whatever their groups, so that is not enough."""
        groups = ", ".join(identity(group)[2] for group in mesh_groups(mesh))
        return (
            (": mesh", (TEXT, type(mesh), describe_mesh(mesh))),
            (": process group", (TEXT, tuple, groups)),
            (": coordinate", (TEXT, tuple, str(mesh.get_coordinate()))),
        )

    def _container(self, value: object) -> Key | None:
        kind = type(value)
        if isinstance(value, Mapping):
            # Order counts: it is the order in which a trace takes its inputs.
            names = [repr(k) if type(k) in _ATOMS else f"item {i}" for i, k in enumerate(value)]
            parts = {f"[{name}]": item for name, item in zip(names, value.values(), strict=True)}
            parts[": keys"] = list(value)
        elif isinstance(value, set | frozenset):
            numbered = len(self.tensors) + len(self.objects)
            keys = self.items(value)
            # Different members may have one key, and what is numbered depends on their order.
            if len(set(keys)) == len(keys) and numbered == len(self.tensors) + len(self.objects):
                return MEMBERS, kind, frozenset(keys)
            return ITEMS, kind, keys
        elif isinstance(value, list | tuple | deque):
            parts = {"": list(value)}
        elif isinstance(value, slice):
            parts = {"": [value.start, value.stop, value.step]}
        elif isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(kind):
            parts = {}
        elif registered := registered_parts(value):
            parts = {"": list(registered[0]), ": context": registered[1]}
        else:
            return None
        return FIELDS, kind, self.fields(parts, "") + self.fields(attributes(value))

    def _special(self, value: Any) -> Key | None:
        kind = type(value)
        if isinstance(value, _CONSTANTS):
            return VALUE, kind, value
        if is_instance(value, "numpy", "generic") and kind.__hash__ is not None:
            return TEXT, kind, f"{value.item()!r} ({value.dtype}, 0x{value.tobytes().hex()})"
        if is_instance(value, "torch.distributed.device_mesh", "DeviceMesh"):
            return FIELDS, kind, self._mesh(value)
        if is_instance(value, "torch.distributed", "ProcessGroup"):
            return identity(value)
        if is_instance(value, "logging", "Logger"):  # it leads to every other logger
            return identity(value)
        if isinstance(value, weakref.ref):
            return FIELDS, kind, self.fields({"referent": value()})
        if isinstance(value, functools.partial):
            parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
            return FIELDS, kind, self.fields(parts)
        if isinstance(value, types.MethodType):
            return FIELDS, kind, self.fields({"func": value.__func__, "self": value.__self__})
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            owner = value.__self__
            if owner is None or isinstance(owner, types.ModuleType | type):
                return VALUE, kind, value
            return FIELDS, kind, self.fields({"name": value.__name__, "self": owner})
        return None

    def _object(self, value: object) -> Key:
        kind: Any = type(value)
        if id(value) in self.objects:
            return TEXT, kind, f"object {self.objects[id(value)][0]} again"
        if kind.__hash__ is None and not (self.objects and attributes(value)):
            raise Unkeyable(f"a {kind.__name__} is neither hashable nor a known container")
        if kind.__eq__ is object.__eq__ or kind.__hash__ is None:
            return self.state(value)
        if self._reaches_tensor(value) or (not self.stated and attributes(value)):
            return self.state(value, by_identity=False)
        try:
            # As it is at this moment, in case the object is changed while we hold it.
            return VALUE, kind, _Held(_equal_copy(value), hash(value))
        except TypeError as error:
            raise Unkeyable(f"a {kind.__name__} cannot be hashed ({error})") from None

    def _reaches_tensor(self, value: object) -> bool:
        if id(value) not in self.reaching:
            keyer = Keyer()
            keyer.reaching, keyer.objects = self.reaching, {id(value): (0, value)}
            for held in attributes(value).values():
                with contextlib.suppress(Unkeyable):
                    keyer.key(held)
            self.reaching[id(value)] = bool(keyer.tensors), value
        return self.reaching[id(value)][0]

    def state(self, value: object, by_identity: bool = True) -> Key:
        """The object, and all that it holds now."""
        self.objects[id(value)] = len(self.objects), value
        held = attributes(value)
        if isinstance(value, types.FunctionType):
            held = {f"attribute {k}": v for k, v in held.items() if not k.startswith(_MARKS)}
            held |= {"defaults": value.__defaults__, "keyword defaults": value.__kwdefaults__}
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if cell != types.CellType():  # else it is empty
                    held[name] = cell.cell_contents
            if not self.stated:
                held |= _globals_read(value)
        elif (builtin := _builtin_base(type(value))) is not None:
            if builtin.__hash__ is None:
                raise Unkeyable(f"a {type(value).__name__} holds more than its attributes")
            held[f"{builtin.__name__} value"] = builtin.__repr__(value)
        elif not self.stated and not held and not hasattr(value, "__dict__"):
            raise Unkeyable(f"a {type(value).__name__} does not show its state")
        which = ((": object", identity(value)),) if by_identity else ()
        return FIELDS, type(value), which + self.fields(held)


@dataclasses.dataclass(frozen=True, repr=False)
class _Held:
    value: object = dataclasses.field(hash=False)
    hashed: int

    @override
    def __repr__(self) -> str:
        return repr(self.value)


def _builtin_base(kind: type) -> Any:
    """A base such as `float` or `ndarray`, whose value is in no attribute."""
    for base in kind.__mro__[:-1]:
        if isinstance(vars(base).get("__eq__"), types.WrapperDescriptorType):
            return base
    return None


def _equal_copy(value: object) -> object:
    """A copy that later changes do not reach, if the object has state and can be copied."""
    with contextlib.suppress(Exception):
        if attributes(value) and (twin := copy.deepcopy(value)) == value:
            return twin
    return value


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [part for part in code.co_consts if isinstance(part, types.CodeType)]
    return (*own, *(name for part in inner for name in _global_names(part)))


def _globals_read(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function names. Those of torch and modestack are not settings."""
    space = function.__globals__
    if space.get("__name__", "").partition(".")[0] in ("torch", "modestack"):
        return {}
    found = {name: space[name] for name in _global_names(function.__code__) if name in space}
    return {
        f"global {name}": identity(value) if _is_imported(value, space) else value
        for name, value in found.items()
    }


def _is_imported(value: object, space: dict[str, Any]) -> bool:
    """Whether it is another module's function, which would lead through whole libraries."""
    return isinstance(value, types.FunctionType) and value.__globals__ is not space
