"""One record for each thing that is on: what it is, who will turn it off, and where it began."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, cast

import torch
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import Site
from modestack._running import Names


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [each.name for each in fields(cls)]


class _WeaklyReferable:
    __slots__ = ("__weakref__",)


@dataclass(eq=False, repr=False, slots=True)
class StackRecord(_WeaklyReferable):
    """Records are compared by identity. Work that moves elsewhere takes copies of them."""

    is_layer: ClassVar[bool] = False
    is_marker: ClassVar[bool] = False

    owner: object
    """The scope or handle whose exit removes this record."""
    site: Site | None
    serial: int = field(default=0, init=False)
    """When it was opened. The records that one entry into a scope adds have the same number."""
    closed: bool = field(default=False, init=False)
    """Set when its scope ends. Torch or autograd may be holding an entry with this record in it,
    and will put that back on the stack, so whatever meets a closed record must ignore it."""
    enabled: bool = field(default=False, init=False)
    thread_wide: bool = field(default=False, init=False)
    """Whether it outlasts the task or generator that opened it."""
    original: "StackRecord | None" = field(default=None, init=False)
    """For a task's copy of a record of its creator's, the record that the scope itself opened."""
    inside: frozenset[int] = field(default=frozenset(), init=False)
    """For a record that went beneath open suspensions, their serials: they do not hide it."""
    names: Names | None = field(default=None, init=False)
    """If `attach` has opened it, the names of the modules in the model that was given to that."""
    weak: dict[str, weakref.ref[Any]] | None = field(default=None, init=False)

    def describe(self) -> str:
        return repr(self.owner)

    def copy(self, **changes: object) -> Self:
        """An open record like this one."""
        new = object.__new__(type(self))
        for name in _field_names(cast(Any, type(self))):
            setattr(new, name, changes[name] if name in changes else getattr(self, name))
        new.closed = False
        return new

    def weaken(self) -> None:
        """Stops keeping the owner and the mode alive, until `strengthen`."""
        if self.weak is None:
            names = [name for name in ("owner", "mode") if getattr(self, name, None) is not None]
            self.weak = {name: weakref.ref(getattr(self, name)) for name in names}
            for name in names:
                setattr(self, name, None)

    def strengthen(self) -> None:
        """Undoes `weaken`. If nobody else kept the scope, it can never be left, so it is closed."""
        if self.weak is not None:
            for name, reference in self.weak.items():
                setattr(self, name, reference())
            self.closed |= getattr(self, "mode", self.owner) is None
            self.weak = None


@dataclass(eq=False, repr=False, slots=True)
class DeviceRecord(StackRecord):
    """These all share the pinned `DeviceContext`."""

    device: torch.device


class DefaultDevice(DeviceRecord):
    __slots__ = ()

    @override
    def describe(self) -> str:
        return f"the default device '{self.device}'"


class DeviceScope(DeviceRecord):
    __slots__ = ()

    @override
    def describe(self) -> str:
        return f"modestack.device('{self.device}')"


@dataclass(eq=False, repr=False, slots=True)
class ModeRecord(StackRecord):
    is_layer: ClassVar[bool] = True

    mode: TorchFunctionMode

    @override
    def describe(self) -> str:
        return f"the mode {type(self.mode).__name__}"


class GroupedMode(ModeRecord):
    """A `Mode`, which shares one entry with the `Mode`s next to it."""

    __slots__ = ()


class StandaloneMode(ModeRecord):
    """A mode that is an entry by itself."""

    __slots__ = ()


class ExternalMode(StandaloneMode):
    """A mode that other code pushed, and will pop without telling us."""

    __slots__ = ()


@dataclass(eq=False, repr=False, slots=True)
class Suspension(StackRecord):
    """Keeps the earlier records that match off the stack."""

    selectors: tuple[object, ...]
    """Modes, and classes of modes."""

    @override
    def describe(self) -> str:
        return "a suspension"


class Restoration(Suspension):
    """A `restore()`. It hides every earlier record, and its exit drops every later one."""

    __slots__ = ()


class Marker(StackRecord):
    """Puts nothing on the stack. It shows where the records of a piece of work begin or end."""

    __slots__ = ()
    is_marker: ClassVar[bool] = True


@dataclass(eq=False, repr=False, slots=True)
class UseRecord(Marker):
    """Follows the records that modes' own `__enter__` added, which a `use` or `enable` manages."""

    modes: Sequence[TorchFunctionMode]
    originals: list[StackRecord]
    """Those records as they were added. The modes' `__exit__` will look for them."""
