"""`read` gives the thread's state, and `commit` is the one way to change it.

Torch's stack says what is on. The stored state adds what the stack cannot hold: who opened someone
else's mode, what is suspended, and what to put back after corruption. Torch pops entries while it
handles a call, and other code pushes and pops freely, so `read` trusts the stored state only if it
matches the stack entry for entry. `read` stores nothing.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from modestack._dispatch.descend import Descent
from modestack._dispatch.mode_group import ModeGroup
from modestack._records import (
    DeviceRecord,
    ExternalMode,
    ModeRecord,
    StackRecord,
    StandaloneMode,
)
from modestack._stack.state import (
    EMPTY,
    MaskedDeviceContext,
    PinnedDevice,
    State,
    hidden,
    with_default,
)
from modestack._torch.function_modes import (
    DeviceContext,
    StoredState,
    depth,
    entries,
    entry_at,
    exhaust,
    in_backward,
    in_handler,
    pop_all,
    push,
    storage,
)

_Storage = dict[str, Any]  # A caller that has this at hand may pass it, to save looking it up.

next_serial = count(1).__next__
_ANY = object()


def read(stored: _Storage | None = None) -> State:
    stored = stored or storage()
    state: State = stored.get("modestack_state") or EMPTY
    context = stored.get("device_context")
    # Comparing lists would call the modes' own `__eq__`.
    matches, index = context is state.context and depth() == len(state.stack), 0
    try:
        for entry in state.stack:
            matches = matches and entry_at(index) is entry
            index += 1
    except RuntimeError:  # The garbage collector has just closed a scope.
        matches = False
    for record in state.records:
        matches = matches and not record.closed
    return state if matches else _reconcile(state, context)


def commit(state: State, stored: _Storage | None = None, replacing: object = _ANY) -> bool:
    """Makes `state` the thread's. If this is interrupted, it has done so wholly or not at all.

    A signal handler may make a change of its own after `read`. `replacing` is what was stored
    before `read`. If it is no longer there, this does nothing and returns False.
    """
    stored = stored or storage()
    records = state.records
    kept: StoredState = state
    if state.missing:
        _weaken_missing(state)
    if records and type(records[-1]) is ExternalMode:
        kept = _without_top_externals(state)
    steps: Iterator[object] = pop_all
    if state.stack:
        pushes = map(push, state.stack)
        # An empty stack needs no popping, if we will notice a signal handler's filling it.
        steps = chain(pop_all, pushes) if depth() or replacing is _ANY else pushes
    # No call is made, so no signal handler can run, from here until the stack has been written.
    # Freeing the old state could run a mode's `__del__`, so that waits until we return.
    old = stored["modestack_state"] if "modestack_state" in stored else None  # noqa: SIM401
    if replacing is not old and replacing is not _ANY:
        return False
    stored["modestack_state"] = kept
    stored["device_context"] = state.context
    exhaust(steps)
    for record in records:
        # The garbage collector may have closed a generator's scope since `state` was read.
        if record.closed and record not in state.missing:
            commit(read())
            break
    return True


def change(function: Callable[[State], State]) -> None:
    """`commit(function(read()))`, tried again if a signal handler makes a change in between."""
    while True:
        old = storage().get("modestack_state")
        if commit(function(read()), replacing=old):
            return


def sweep() -> None:
    """Takes off the stack what was closed while torch held it, if there is any such thing."""
    stored: State = storage().get("modestack_state") or EMPTY
    shared = [entry for entry in entries() if isinstance(entry, (PinnedDevice, ModeGroup))]
    ended = any(isinstance(entry, Descent) and entry.ended for entry in entries())
    if ended or any(record.closed for holder in (stored, *shared) for record in holder.records):
        change(lambda state: state)


def entries_are_held() -> bool:
    """Whether torch may have taken entries off the stack, and will put them back itself."""
    return in_backward() or in_handler() or torch.compiler.is_compiling()


def _weaken_missing(state: State) -> None:
    """Lets go of scopes whose entries were popped, which their owners may never leave."""
    lost = not entries_are_held()
    pinned = set(state.held.records if isinstance(state.held, PinnedDevice) else ())
    for record in state.missing:
        in_use = record.enabled or record.closed or record in pinned
        if type(record) is ExternalMode or (lost and record.owner is not None and not in_use):
            record.weaken()


def _without_top_externals(state: State) -> State:
    """Other code pops its modes without telling us, so we keep only those beneath a record of ours.

    The stack itself says where the others belong.
    """
    records, stack = list(state.records), list(state.stack)
    while records and type(records[-1]) is ExternalMode:
        if records.pop() not in state.missing:
            stack.pop()
    missing = {record: state.missing[record] for record in records if record in state.missing}
    return dataclasses.replace(state, records=tuple(records), stack=stack, missing=missing)


def _reconcile(stored: State, context: DeviceContext | None) -> State:
    """What has become of `stored`, to judge by the stack and by torch's record of the default."""
    stack = entries()
    for record in stored.missing:
        record.strengthen()
    suspended = hidden(stored.records)
    torchs_default = None if isinstance(context, PinnedDevice) else context
    adopt = torchs_default is not None and any(entry is torchs_default for entry in stack)
    found = stack
    if torchs_default is not None and adopt:
        # Torch's own setter has run. It keeps the entry that it displaced as `prev_mode`.
        displaced = torchs_default.prev_mode
        found = [displaced] if isinstance(displaced, PinnedDevice) else []
        found += [entry for entry in stack if entry is not torchs_default]

    records, present = _records_on_stack(stored, found, suspended)
    now = next_serial()
    missing: dict[StackRecord, int] = {
        record: stored.missing.get(record, now)
        for record in records
        if isinstance(record, (ModeRecord, DeviceRecord)) and record not in present
        # What was missing when a suspension began must not come back when it ends.
        if record not in suspended or record in stored.missing
    }
    if torchs_default is not None and adopt:
        records, _ = with_default(records, torchs_default.device, None)
    if missing:
        records = _drop_ended(records, missing)

    held = None if adopt else context
    if stored.held is not None and context is stored.context:
        held = None if any(entry is stored.held for entry in stack) else stored.held
    state = State((), stack, missing, held, context).with_records(records)
    if not any(isinstance(record, DeviceRecord) for record in stored.missing):
        # Otherwise it was torch that put the entry back on top of what a handler had left.
        state.corruption = _find_corruption(stack, present)
    return state


def _records_on_stack(
    stored: State, stack: list[TorchFunctionMode], suspended: set[StackRecord]
) -> tuple[list[StackRecord], set[StackRecord]]:
    """The stored records with new ones for unknown entries, and which of them are on `stack`."""
    position = {record: index for index, record in enumerate(stored.records)}
    # One mode may be on twice. Its entries are matched to its records from the bottom up, except
    # that a record which was missing already is the last to be taken as present.
    standalone: defaultdict[int, deque[StackRecord]] = defaultdict(deque)
    for record in sorted(stored.records, key=stored.missing.__contains__):
        if isinstance(record, StandaloneMode) and (
            record not in suspended or record in stored.missing
        ):
            standalone[id(record.mode)].append(record)

    present: set[StackRecord] = set()
    beneath: defaultdict[StackRecord | None, list[StackRecord]] = defaultdict(list)
    unknown: list[StackRecord] = []
    devices: list[StackRecord] = []
    highest = -1
    for entry in stack:
        mode = entry.scope if isinstance(entry, MaskedDeviceContext) else entry
        matched: Sequence[StackRecord] = ()
        if queue := standalone.get(id(mode)):
            # A mode of other code's that has moved up was popped and pushed again.
            record = queue.popleft()
            if type(record) is not ExternalMode or position[record] > highest:
                matched = [record]
        elif isinstance(entry, PinnedDevice):
            known = any(record in position or record.closed for record in entry.records)
            if known or in_backward():  # Backward starts with the device, and no stored state.
                present.update(entry.records)
                devices += [] if known else entry.records
                continue
        elif isinstance(entry, Descent) and entry.ended:
            continue
        elif isinstance(entry, ModeGroup):
            if all(record.closed for record in entry.records):
                continue
            matched = [r for r in entry.records if r in position and r not in present]
        if matched:
            beneath[matched[0]], unknown = unknown, []
            highest = position[matched[-1]]
        else:
            unknown.append(ExternalMode(None, None, mode))
        present.update(matched or unknown[-1:])
    records = [r for record in stored.records for r in (*beneath.get(record, ()), record)]
    return [*devices, *records, *unknown], present


def _drop_ended(records: list[StackRecord], missing: dict[StackRecord, int]) -> list[StackRecord]:
    """Other code's modes are not lost but ended, unless torch is about to put them back."""
    ended = {record for record in missing if type(record) is ExternalMode or record.closed}
    return [r for r in records if r not in ended] if ended and not entries_are_held() else records


def _find_corruption(stack: list[TorchFunctionMode], present: set[StackRecord]) -> str | None:
    slots = [
        index
        for index, entry in enumerate(stack)
        if isinstance(entry, PinnedDevice)
        and any(record in present and not record.closed for record in entry.records)
    ]
    if len(slots) > 1:
        return f"{len(slots)} pinned DeviceContexts are on the stack"
    if slots and slots != [0]:
        return f"the pinned DeviceContext is in slot {slots[0]}, above {stack[0]!r}"
    return None
