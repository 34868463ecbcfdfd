"""What a cached trace, plan or kernel depends on: the layout of a call, and its surroundings."""

import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from typing_extensions import override

from modestack._devices.resolve import with_current_index
from modestack._dispatch.descend import Descent
from modestack._dispatch.mode_group import ungrouped
from modestack._fingerprint.key_diff import differences, show
from modestack._fingerprint.keys import FIELDS, TEXT, Key, Keyer, Unkeyable, identity
from modestack._scopes.device import get_default_device
from modestack._scopes.mode import Mode
from modestack._stack.state import MaskedDeviceContext
from modestack._torch.disable import no_torch_function
from modestack._torch.dispatch_modes import EagerDispatchMode, dispatch_depth, dispatch_modes
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import DeviceContext, bare_device, depth, modes_apply
from modestack._torch.global_state import autocasts, implicit_replication

_SETTINGS = (
    *("default device", "default dtype", "inference mode", "grad mode", "autocast"),
    "implicit replication",
)
_BOOKKEEPING = ("__", "_modestack", "_abc")
_unique = itertools.count(1)


class Fingerprint:
    """What `fingerprint` returns. Compare it, hash it or print it."""

    __slots__ = ("_hash", "_parts", "_repeatable")

    def __init__(
        self,
        args: tuple[Key, ...],
        kwargs: tuple[tuple[str, Key], ...],
        settings: tuple[Any, ...],
        modes: tuple[Key, ...],
    ) -> None:
        self._parts = args, kwargs, settings, modes
        self._hash = hash(self._parts)
        self._repeatable = not modes or all(key[1] is not Unkeyable for key in modes)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # Strings and classes hash differently in each process, so a pickled hash is stale.
        Fingerprint.__init__(self, *state[1]["_parts"])

    @override
    def __hash__(self) -> int:
        return self._hash

    @override
    def __eq__(self, other: object) -> bool:
        return self._parts == other._parts if isinstance(other, Fingerprint) else NotImplemented

    @override
    def __repr__(self) -> str:
        _, _, settings, modes = self._parts
        lines = [f"{label}: {show(key)}" for label, key in self._arguments().items()]
        lines += [f"{name}: {_setting(v)}" for name, v in zip(_SETTINGS, settings, strict=True)]
        lines.append(f"modes: {_listed(modes)}")
        return "fingerprint(\n" + "".join(f"  {line}\n" for line in lines) + ")"

    def _arguments(self) -> dict[str, Key]:
        args, kwargs, _, _ = self._parts
        return {f"argument {name}": key for name, key in (*enumerate(args), *kwargs)}


def _setting(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(f"{kind} {dtype}" for kind, dtype in value) or "off"
    return str(value)


def _listed(modes: tuple[Key, ...]) -> str:
    return f"[{', '.join(map(show, modes))}]"


def changes(old: Fingerprint, new: Fingerprint) -> Iterator[list[str]]:
    """The differences in each argument, setting or mode that has any."""
    before, after = old._arguments(), new._arguments()
    if list(before) != list(after):
        names = (", ".join(k.removeprefix("argument ") for k in keys) for keys in (before, after))
        yield ["arguments: ({}) → ({})".format(*names)]
    for label, key in after.items():
        if before.get(label, key) != key:
            yield list(differences(before[label], key, label, set()))
    for name, a, b in zip(_SETTINGS, old._parts[2], new._parts[2], strict=True):
        if a != b:
            yield [f"{name}: {_setting(a)} → {_setting(b)}"]
    was, now = old._parts[3], new._parts[3]
    if [key[1] for key in was] != [key[1] for key in now]:
        yield [f"modes: {_listed(was)} → {_listed(now)}"]
        return
    for a, b in zip(was, now, strict=True):
        if a != b:
            yield list(differences(a, b, f"mode {b[1].__name__}", set()))


def never_repeats(key: Fingerprint) -> str | None:
    """Why no other fingerprint can equal this one, if that is so."""
    if key._repeatable:
        return None
    return next(f"mode {show(mode)}" for mode in key._parts[3] if mode[1] is Unkeyable)


@skip_frame
def fingerprint(*args: Any, **kwargs: Any) -> Fingerprint:
    """A hashable summary of these arguments and of this thread's settings and modes.

    Tensors count by layout, never by value. It holds no tensor, sends no message, and no mode sees
    it being taken. Raises `TypeError` for an argument that cannot be keyed.
    """
    if is_dynamo_compiling():
        break_graph()
    layers = ungrouped() if depth() and modes_apply() else []
    keyer = Keyer()
    with no_torch_function():
        device = get_default_device() if layers else bare_device()
        try:
            positional = keyer.items(args)
            named = keyer.fields(kwargs, "") if kwargs else ()
        except Unkeyable as error:
            where = error.path[1:].replace("]", "", 1) if error.path[0] == "[" else error.path
            raise TypeError(
                f"argument {where} cannot be part of a fingerprint: {error.reason}. "
                "Pass a tensor, a hashable value, or a container of those."
            ) from None
        except RecursionError:
            raise TypeError(
                "an argument cannot be part of a fingerprint: it contains itself, or is too deep"
            ) from None
        modes = _modes(layers, device) if layers or dispatch_depth() else ()
    settings = (
        device,
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        autocasts(),
        implicit_replication(),
    )
    return Fingerprint(positional, named, settings, modes)


def _modes(layers: list[Any], default: torch.device) -> tuple[Key, ...]:
    keys: list[Key] = []
    below = bare_device()
    for layer in layers:
        mode = layer.scope if isinstance(layer, MaskedDeviceContext) else layer
        if isinstance(mode, DeviceContext):
            below = mode.device if getattr(layer, "applies", True) else below
        elif not isinstance(mode, Descent):
            if with_current_index(below) != default:  # what this mode's own factory calls would get
                keys.append((TEXT, torch.device, f"device {below}"))
            keys.append(_mode(mode))
    # A result made under FakeTensorMode, say, is no good outside it.
    keys += [identity(mode) if mode.is_infra_mode() else _mode(mode) for mode in dispatch_modes()]
    return tuple(keys)


def _mode(mode: object) -> Key:
    stated = mode.cache_key() if isinstance(mode, Mode | EagerDispatchMode) else NotImplemented
    keyer, kind = Keyer(wary=True, stated=stated is not NotImplemented), type(mode)
    try:
        if stated is NotImplemented:
            return FIELDS, kind, keyer.state(mode)[2] + keyer.fields(_class_state(kind))
        descends = {"descend": True} if getattr(mode, "descend", False) else {}
        return FIELDS, kind, keyer.fields({"cache_key": stated, **descends}, ": ")
    except (Unkeyable, RecursionError) as error:
        why = f"{error.path}: {error.reason}" if isinstance(error, Unkeyable) else ": too deep"
        return TEXT, Unkeyable, f"{kind.__name__}{why}, so nothing matches (#{next(_unique)})"


def _class_state(kind: type) -> dict[str, Any]:
    """Settings kept on the class, and the methods, which may close over others or read globals."""
    state: dict[str, Any] = {}
    for cls in reversed(kind.__mro__):
        if cls not in Mode.__mro__ and not cls.__module__.startswith(
            ("builtins", "torch.", "typing")
        ):
            for name, value in vars(cls).items():
                if isinstance(value, staticmethod | classmethod):
                    state[f"{cls.__name__}.{name}"] = value.__func__
                elif isinstance(value, property):
                    state[f"{cls.__name__}.{name}"] = value.fget
                elif isinstance(value, types.FunctionType):
                    state[f"{cls.__name__}.{name}"] = value
                elif not (name.startswith(_BOOKKEEPING) or hasattr(type(value), "__get__")):
                    state[name] = value
    return state
