"""How a scope changes the stack: `read` it as records, then `write` new ones.

Torch's stack says what is on. Each thread also keeps the records that it last wrote, for what the
stack cannot hold: who opened another author's mode, what is suspended, and what to put back after
damage. That list goes stale, because torch pops a mode while its handler runs and other code pushes
and pops freely, so `read` always checks it against the stack.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from modestack._callsite import caller
from modestack._dispatch import under_compile
from modestack._dispatch.device_mode import DeviceMode
from modestack._dispatch.mode_group import ModeGroup
from modestack._records import NOTHING, ExternalMode, Record
from modestack._torch.dynamo import skip_frame
from modestack._torch.function_modes import (
    DeviceContext,
    entries,
    in_backward,
    in_handler,
    notes,
    recorded,
    replace,
    set_guarded_device,
    set_recorded,
)


class PinnedDevice(DeviceMode):
    """The entry in slot 0: the default, if there is one, and the open `ms.device` scopes."""

    # Set by `_quick`, which makes the pin and nothing else: the scope's owner, the pin that this
    # one displaced, the rest of the stack, and the thread's state at the time.
    quick: (
        tuple[object, "PinnedDevice | None", Sequence[TorchFunctionMode], "State | None"] | None
    ) = None

    @classmethod
    def of(cls, records: tuple[Record, ...]) -> "PinnedDevice":
        pin = cls(records[-1].value)
        pin.site, pin.records = records[-1].site, records
        return pin

    @functools.cached_property
    def records(self) -> tuple[Record, ...]:
        if (quick := self.quick) is None:  # another thread has just been here
            return self.records
        owner, under, _, state = quick
        state = state or _EMPTY
        record = Record("device", self.device, owner, self.site, state.suspensions, state.away)
        self.records = (*under.records, record) if under else (record,)
        self.quick = None
        _entries[self.records] = self
        return self.records

    @skip_frame
    def __enter__(self) -> None:
        # Torch's checkpoint enters, for the recompute, the context that it found in the forward.
        state = read()
        add(state, Record("device", self.device, self, self.site or caller(), state.suspensions))

    @skip_frame
    def __exit__(self, *exception: object) -> None:
        state = read()
        record = state.innermost(self)
        if record is not None:
            write(state, state.without([record]))
            return
        # This is torch's setter. Next it takes every DeviceContext off the stack, after which the
        # end of a `with torch.device` block would pop someone else's mode. So disguise those.
        set_default(None, state)
        stack = entries()
        replace([MaskedDeviceContext(e, None) if _is_torch_scope(e) else e for e in stack])


class MaskedDeviceContext(TorchFunctionMode):
    """Keeps the slot of a `with torch.device` scope, whose exit pops whatever is on top.

    It does nothing while `masked_by`, an `ms.device` scope opened later, has the say.
    """

    def __init__(self, scope: TorchFunctionMode, masked_by: Record | None) -> None:
        self.scope = scope
        self.masked_by = masked_by
        self.applies = masked_by is None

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


def _is_torch_scope(entry: object) -> bool:
    return isinstance(entry, DeviceContext) and not isinstance(entry, PinnedDevice)


class State:
    """A thread's records, oldest first, and how they relate to torch's stack."""

    __slots__ = ("away", "before", "fault", "held", "lifted", "pin", "records", "stack")

    def __init__(
        self,
        records: tuple[Record, ...],
        away: frozenset[Record],
        stack: list[TorchFunctionMode] | None,
        pin: DeviceContext | None,
        lifted: DeviceContext | None,
        held: Sequence[object] = (),
        fault: str | None = None,
    ) -> None:
        self.records = records
        self.away = away  # should be on the stack, and are not: popped for a handler, or lost
        self.stack = stack  # what `records` look like; None if that must be checked the long way
        self.pin = pin  # what torch's record of the default holds
        self.lifted = lifted  # a pin that is away
        self.held = held  # keeps strays alive while they are off the stack
        self.fault = fault
        self.before: State | None = None  # the state without the last record

    @property
    def suspensions(self) -> tuple[Record, ...]:
        return tuple([r for r in self.records if r.kind == "suspension" or r.kind == "restore"])

    def active(self) -> list[Record]:
        """The records that are in force."""
        return _active(self.records, self.away)

    def innermost(self, owner: object) -> Record | None:
        for record in reversed(self.records):
            if record.owner is owner:
                return record
        return None

    def without(self, unwanted: Sequence[Record]) -> list[Record]:
        return [record for record in self.records if record not in unwanted]


_EMPTY = State((), NOTHING, [], None, None)


def _hidden(records: Sequence[Record]) -> list[Record]:
    return [
        earlier
        for index, record in enumerate(records)
        if record.kind == "suspension" or record.kind == "restore"
        for earlier in records[:index]
        if record.hides(earlier)
    ]


def _active(records: Sequence[Record], away: frozenset[Record]) -> list[Record]:
    off = away.union(_hidden(records))
    return [r for r in records if r not in off and (r.is_pinned or r.is_layer)]


def read() -> State:
    state: State = notes.state or _EMPTY
    if state.stack != entries() or state.pin is not recorded():
        state = notes.state = _reconcile(state)
    return state


def _unpack(entry: TorchFunctionMode) -> Iterator[Record | TorchFunctionMode]:
    """The records in an entry of ours; any other entry as it is."""
    if isinstance(entry, PinnedDevice | ModeGroup):
        yield from entry.records
    else:
        yield entry


def _reconcile(known: State) -> State:
    """Brings what this thread last wrote into line with what is on torch's stack now."""
    stack = entries()
    pin = recorded()
    records = list(known.records)
    if isinstance(pin, PinnedDevice) and pin.quick and pin is not known.pin:
        records += [record for record in pin.records if record not in records]
    hidden = set(_hidden(records))
    inside = known.suspensions

    pins = [index for index, entry in enumerate(stack) if isinstance(entry, PinnedDevice)]
    fault = None
    if len(pins) > 1:
        fault = f"{len(pins)} pins are on the stack"
    elif pins and pins != [0]:
        fault = f"the pin is in slot {pins[0]}, above {stack[0]!r}"

    found: list[Record | TorchFunctionMode] = []
    for entry in stack:
        if entry is pin and pin is not None and not isinstance(pin, PinnedDevice):
            # Torch's own setter has run. It keeps the pin that it displaced as `prev_mode`.
            found.append(Record("default", pin.device, inside=inside))
            if isinstance(pin.prev_mode, PinnedDevice):
                found.extend(r for r in pin.prev_mode.records if r.kind != "default")
        else:
            found.extend(_unpack(entry))
    seen = _identify(found, records, hidden, inside)

    defaults = [
        record for record in found if isinstance(record, Record) and record.kind == "default"
    ]
    lifted = None
    if known.lifted is not None and pin is known.pin and known.lifted not in stack:
        lifted = known.lifted
    elif not pins and pin not in stack:
        lifted = pin

    def still_counts(record: Record) -> bool:
        if record.kind != "default":
            if record in seen or record in hidden or not isinstance(record, ExternalMode):
                return True
            return record.value is not None and in_handler()  # or else its block has ended
        if defaults:  # a new default also replaces a suspended one
            return record is defaults[0] or (record in hidden and _restored(records, record))
        return record in hidden or lifted is not None

    records = list(filter(still_counts, records))
    away = frozenset(r for r in _active(records, NOTHING) if r not in seen)
    away |= known.away & hidden  # a suspension's end must not bring these back
    settled = not (fault or lifted or _strays(records)) and (
        pin is None or isinstance(pin, PinnedDevice)
    )
    return State(tuple(records), away, stack if settled else None, pin, lifted, known.held, fault)


def _strays(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if type(record) is ExternalMode]


def _restored(records: Sequence[Record], record: Record) -> bool:
    """Whether a `restore` has put `record` aside, out of the reach of `set_default_device`."""
    later = records[records.index(record) + 1 :]
    return any(r.kind == "restore" and r.hides(record) for r in later)


def _identify(
    found: Sequence[Record | TorchFunctionMode],
    records: list[Record],
    hidden: set[Record],
    inside: tuple[Record, ...],
) -> set[Record]:
    """The record of everything in `found`. Those that `records` lacks are added in their places."""
    seen: set[Record] = set()
    new: list[Record] = []
    start = 0  # one instance may be on twice, so look for it only above the previous layer
    for item in found:
        if isinstance(item, Record):
            index = records.index(item) if item in records else None
            record = item
        else:
            mode = item.scope if isinstance(item, MaskedDeviceContext) else item
            candidates = (
                i
                for i, r in enumerate(records[start:], start)
                if r.kind == "foreign" and r.value is mode and r not in hidden
            )
            index = next(candidates, None)
            record = ExternalMode(mode, inside) if index is None else records[index]
        seen.add(record)
        if index is None and record.is_pinned:
            records.append(record)
        elif index is None:
            new.append(record)
            if isinstance(item, MaskedDeviceContext) and item.masked_by in records[start:]:
                index = records.index(item.masked_by)
        if index is not None and record.is_layer:
            records[index:index] = new
            start, new = records.index(record) + 1, []
    records.extend(new)
    return seen


def write(
    state: State,
    records: Iterable[Record],
    away: frozenset[Record] | None = None,
    lifted: bool = True,
) -> State:
    """Makes `records` the thread's, in place of `state`, which must be what `read` just gave.

    `away` are kept off the stack; by default, those that are off now. With `lifted` false, a pin
    that is off the stack is given up.
    """
    records = tuple(records)
    away = state.away if away is None else away
    if away:
        away = away.intersection(records)
    active = _active(records, away)
    strays = _strays(records)
    held = [stray.value for stray in strays if stray not in active and stray not in away]
    stack = _build(active)
    replace(stack)

    gone = state.lifted if lifted else None
    pin = stack[0] if stack and isinstance(stack[0], PinnedDevice) else gone
    set_recorded(pin)
    new = notes.state = State(records, away, None if strays or gone else stack, pin, gone, held)
    return new


# An entry is reused for as long as anyone holds it. That keeps what a run has worked out, and gives
# Dynamo the very same objects back after a scope.
_entries: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


def _build(active: Sequence[Record]) -> list[TorchFunctionMode]:
    """The entries for these records."""
    stack: list[TorchFunctionMode] = []
    scopes = [record for record in active if record.kind == "device"]
    pinned = (*[record for record in active if record.kind == "default"][-1:], *scopes)
    if pinned:
        stack.append(_entries.get(pinned) or _entries.setdefault(pinned, PinnedDevice.of(pinned)))

    masked_by = scopes[-1] if scopes else None
    run: ModeGroup | None = None
    for record in active:
        if record is masked_by:
            masked_by = None
        elif record.kind == "fused":
            if run is not None:
                stack.pop()
            key = record, run
            run = _entries.get(key) or _entries.setdefault(key, ModeGroup(record, run))
            stack.append(run)
        elif record.kind == "foreign":
            run = None
            mode = record.value
            masked = masked_by is not None and isinstance(mode, DeviceContext)
            stack.append(MaskedDeviceContext(mode, masked_by) if masked else mode)
    return stack


def add(state: State, record: Record) -> None:
    """Writes `state` with `record` on top, in a way that `undo` can take back."""
    new = write(state, (*state.records, record))
    if state.stack is not None:
        new.before = state


def undo(owner: object) -> bool:
    """Takes back the last `add`, if that was `owner`'s and nothing has happened since."""
    state: State = notes.state or _EMPTY
    before = state.before
    if before is None or state.records[-1].owner is not owner or before.stack is None:
        return False
    if state.stack != entries() or state.pin is not recorded():
        return False
    replace(before.stack)
    set_recorded(before.pin)
    notes.state = before
    return True


def set_default(record: Record | None, state: State) -> Record | None:
    """Replaces the default, and returns the old one."""
    old = [r for r in state.records if r.kind == "default" and not _restored(state.records, r)]
    records = state.without(old)
    write(state, records if record is None else [record, *records], lifted=False)
    if in_backward():  # autograd is about to put its stack back, but not this record
        set_recorded(state.pin)
    else:
        set_guarded_device(None if record is None else record.value)
    return old[-1] if old else None
