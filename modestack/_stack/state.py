"""A thread's records, and the entries that they put on torch's stack. Nothing here changes it."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import Site, caller
from modestack._dispatch import under_compile
from modestack._dispatch.device_mode import DeviceMode
from modestack._dispatch.mode_group import ModeGroup
from modestack._records import (
    DefaultDevice,
    DeviceRecord,
    DeviceScope,
    GroupedMode,
    ModeRecord,
    Restoration,
    StackRecord,
    StandaloneMode,
    Suspension,
)
from modestack._torch.dynamo import skip_frame
from modestack._torch.function_modes import DeviceContext, entries, replace

EVERYTHING = (TorchFunctionMode,)
"""The selectors of a suspension that hides every layer, and the device."""


class PinnedDevice(DeviceMode):
    """The entry in slot 0: the default, if there is one, and the open `ms.device` scopes."""

    def __init__(self, records: tuple[DeviceRecord, ...]) -> None:
        self.records = records
        self.innermost = record = records[-1]
        self.device = record.device
        self.site = record.site

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {"device": self.device, "site": self.site}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.device, self.site = state["device"], state["site"]

    @override
    @skip_frame
    def __enter__(self) -> None:
        # Torch's checkpoint enters, for the recompute, the context that it found in the forward.
        from modestack._stack.enter_exit import open_scope

        open_scope((DeviceScope(self, self.site or caller(), self.device),))

    @override
    @skip_frame
    def __exit__(self, *exception: object) -> None:
        from modestack._stack.enter_exit import leave, set_default
        from modestack._stack.sync import read

        if read().scope_of(self):
            leave(self, None)
            return
        # This is torch's setter. Next it takes every DeviceContext off the stack, after which the
        # end of a `with torch.device` block would pop someone else's mode. So disguise those.
        set_default(None, None)
        replace([_masked(entry, ()) for entry in entries()])


class MaskedDeviceContext(TorchFunctionMode):
    """Keeps the slot of a `with torch.device` scope, whose exit pops whatever is on top.

    It does nothing while any of `masked_by`, the `ms.device` scopes opened after it, is open.
    """

    def __init__(self, scope: DeviceContext, masked_by: tuple[DeviceRecord, ...]) -> None:
        self.scope = scope
        self.masked_by = masked_by

    @property
    def applies(self) -> bool:
        return all(record.closed for record in self.masked_by)

    @override
    def __repr__(self) -> str:
        return f"torch.device({str(self.scope.device)!r})"

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.applies:
            return self.scope.__torch_function__(func, types, args, kwargs)
        return under_compile.call(func, args, kwargs or {})


def _masked(entry: TorchFunctionMode, by: tuple[DeviceRecord, ...]) -> TorchFunctionMode:
    if isinstance(entry, MaskedDeviceContext):
        return MaskedDeviceContext(entry.scope, entry.masked_by + by)
    if isinstance(entry, DeviceContext) and not isinstance(entry, PinnedDevice):
        return MaskedDeviceContext(entry, by)
    return entry


@dataclass(eq=False, repr=False, slots=True)
class State:
    """What a thread has open, and the stack that this gives. A change makes a new state."""

    records: tuple[StackRecord, ...]
    """In the order of the layers, bottom first."""
    stack: list[TorchFunctionMode]
    missing: Mapping[StackRecord, int]
    """The records that should be on the stack and are not, and the serial at which we noticed.
    Either torch has popped them while it handles a call, or other code has lost them."""
    held: DeviceContext | None
    """The pinned `DeviceContext`, or the default of torch's own setter, if that is missing."""
    context: DeviceContext | None
    """What torch's own record of the default is to hold."""
    opened: tuple[StackRecord, ...] = ()
    before: "State | None" = None
    """This state without `opened`, if the last change was to open those. Going back to it is
    cheap, and gives Dynamo the very entries that it had."""
    corruption: str | None = None

    def active(self) -> list[StackRecord]:
        """The devices and modes that are in force."""
        off = hidden(self.records).union(self.missing)
        on = [record for record in self.records if record not in off]
        return [record for record in on if isinstance(record, (DeviceRecord, ModeRecord))]

    def scope_of(self, owner: object) -> Sequence[StackRecord]:
        """The records of `owner`'s innermost scope."""
        owned = [r for r in self.records if r.owner is owner and not r.closed]
        return [record for record in owned if record.serial == owned[-1].serial]

    def without(self, unwanted: Iterable[StackRecord]) -> list[StackRecord]:
        return list(itertools.filterfalse(set(unwanted).__contains__, self.records))

    def with_records(
        self, records: Iterable[StackRecord], missing: Mapping[StackRecord, int] | None = None
    ) -> "State":
        """The state that has these records instead. By default, what is missing stays so."""
        missing = self.missing if missing is None else missing
        # A standalone mode cannot know that it was closed while torch held it. Its record stays, so
        # that we know the mode when it comes back, and remove it.
        kept = tuple(
            [r for r in records if not r.closed or (type(r) is StandaloneMode and r in missing)]
        )
        missing = {record: missing[record] for record in kept if record in missing}
        off = hidden(kept).union(missing)
        stack = _stacked([record for record in kept if record not in off] if off else kept)
        # An entry that has not changed is kept, with the handlers that it has looked up.
        old = {e.records: e for e in self.stack if isinstance(e, PinnedDevice | ModeGroup)}
        stack = [old.get(e.records, e) if type(e) in _SHARED else e for e in stack]  # type: ignore[attr-defined]
        held = self.held
        if isinstance(held, PinnedDevice) and missing.keys().isdisjoint(held.records):
            held = None
        pinned = stack[0] if stack and isinstance(stack[0], PinnedDevice) else held
        return State(kept, stack, missing, held, pinned)

    def with_opened(self, opened: tuple[StackRecord, ...]) -> "State":
        """The state that has a new scope on top."""
        records, stack = self.records + opened, self.stack
        for record in opened:
            if type(record) is DeviceScope:
                stack = _with_device(stack, record) if stack else [PinnedDevice((record,))]
            elif type(record) is GroupedMode:
                stack = _with_group(stack, (record,))
            elif type(record) is StandaloneMode:
                stack = [*stack, record.mode]
            elif isinstance(record, Suspension):
                stack = self.with_records(records).stack
                break
        context = stack[0] if stack and type(stack[0]) is PinnedDevice else self.held
        before = None if self.corruption else self
        return State(records, stack, self.missing, self.held, context, opened, before, None)


EMPTY = State((), [], {}, None, None)
_SHARED = (PinnedDevice, ModeGroup)


def _stacked(records: Sequence[StackRecord]) -> list[TorchFunctionMode]:
    """The entries for `records`."""
    devices = tuple([record for record in records if isinstance(record, DeviceRecord)])
    stack: list[TorchFunctionMode] = [PinnedDevice(devices)] if devices else []
    group: list[GroupedMode] = []
    passed = 0
    for record in records:
        if type(record) is GroupedMode:
            group.append(record)
        elif isinstance(record, StandaloneMode):
            mode = record.mode
            if passed < len(devices) and isinstance(mode, DeviceContext):
                mode = _masked(mode, devices[passed:])
            stack += [ModeGroup(group, None), mode] if group else [mode]
            group = []
        elif isinstance(record, DeviceRecord):
            passed += 1
    return _with_group(stack, group) if group else stack


def _with_device(stack: list[TorchFunctionMode], record: DeviceScope) -> list[TorchFunctionMode]:
    if type(pinned := stack[0]) is PinnedDevice:
        records, stack = (*pinned.records, record), stack[1:]
    else:
        records = (record,)
    return [PinnedDevice(records), *[_masked(entry, (record,)) for entry in stack]]


def _with_group(
    stack: list[TorchFunctionMode], records: Sequence[GroupedMode]
) -> list[TorchFunctionMode]:
    if stack and type(top := stack[-1]) is ModeGroup:
        return [*stack[:-1], ModeGroup(records, top)]
    return [*stack, ModeGroup(records, None)]


class _Selection:
    """The selectors of many suspensions, merged so that a record is tested only once."""

    def __init__(self, suspensions: Iterable[Suspension] = ()) -> None:
        self.classes: tuple[type, ...] = ()
        self.instances: set[int] = set()
        for suspension in suspensions:
            self.add(suspension)

    def add(self, suspension: Suspension) -> None:
        for selector in suspension.selectors:
            if not isinstance(selector, type):
                self.instances.add(id(selector))
            elif selector not in self.classes:
                self.classes += (selector,)

    def hides(self, record: ModeRecord | DeviceRecord) -> bool:
        if isinstance(record, DeviceRecord) and issubclass(DeviceMode, self.classes):
            return True
        subject = record.mode if isinstance(record, ModeRecord) else record.owner
        return id(subject) in self.instances or isinstance(subject, self.classes)


def hidden(records: Sequence[StackRecord]) -> set[StackRecord]:
    """The records that a later suspension keeps off the stack."""
    found: set[StackRecord] = set()
    later: list[Suspension] = []
    selection = _Selection()
    for record in reversed(records):
        if isinstance(record, Suspension):
            later.append(record)
            selection.add(record)
        elif later and isinstance(record, (ModeRecord, DeviceRecord)):
            inside = record.inside
            test = _Selection(s for s in later if s.serial not in inside) if inside else selection
            if test.hides(record):
                found.add(record)
    return found


def inserted(
    records: Sequence[StackRecord], index: int, new: Sequence[StackRecord]
) -> list[StackRecord]:
    """`records` with `new` at `index`. The suspensions that are open already do not hide them."""
    inside = frozenset([r.serial for r in records[index:] if isinstance(r, Suspension)])
    for record in new:
        record.inside = inside
    return [*records[:index], *new, *records[index:]]


def floor(records: Sequence[StackRecord]) -> int:
    """The first index that the innermost `restore()` has not put out of reach."""
    return max((i + 1 for i, r in enumerate(records) if type(r) is Restoration), default=0)


def with_default(
    records: Sequence[StackRecord], device: torch.device | None, site: Site | None
) -> tuple[list[StackRecord], DefaultDevice | None]:
    """`records` with another default, even if the old one is suspended; and the old one."""
    start = floor(records)
    old = next((r for r in records[start:] if isinstance(r, DefaultDevice)), None)
    rest = [record for record in records if record is not old]
    if device is None:
        return rest, old
    default = DefaultDevice(None, site, device)
    default.thread_wide = start == 0
    return inserted(rest, start, [default]), old
