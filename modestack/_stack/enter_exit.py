"""Opening and leaving a scope, and the check that every exit makes."""

from typing import Any

import torch

from modestack._callsite import caller, where
from modestack._errors import StackError
from modestack._records import ExternalMode, Kind, Record
from modestack._stack.state import PinnedDevice, State, add, read, undo, write
from modestack._torch.function_modes import in_handler

_CAUSES = (
    "Other code popped or moved entries of torch's mode stack: look for a plain `with mode:` or "
    "`with torch.device(...)` that was left out of order, say in a generator or a task, or for "
    "torch.set_default_device inside `with torch.device(...)` without modestack.install()."
)


def open_scope(kind: Kind, value: Any, owner: object) -> None:
    state = read()
    add(state, Record(kind, value, owner, caller(), state.suspensions, state.away))


def close_scope(owner: object, error: BaseException | None) -> None:
    """Removes the innermost scope that `owner` opened. `error` is the exception on its way out."""
    if undo(owner):
        return
    state, record, complaint = leaving(owner)
    if record is not None:
        inner = [r for r in state.records if record in r.inside] if record.kind == "restore" else []
        write(state, state.without([record, *inner]))
    report(complaint, error)


def leaving(owner: object) -> tuple[State, Record | None, str | None]:
    """Checks and repairs the stack for an exit.

    Returns the state, `owner`'s innermost record if it can be removed, and any complaint.
    """
    state = read()
    record = state.innermost(owner)
    if record is None:
        complaint = (
            f"{owner!r} is not open on this thread: it was never entered, was left already, or was "
            "entered on another thread or in another task. Leave a scope once, where you entered "
            "it; to take scopes elsewhere, use modestack.snapshot()."
        )
        return state, None, complaint

    lost = (state.away - record.away) | state.away.intersection([record])
    lost = frozenset(r for r in lost if not isinstance(r, ExternalMode))
    if isinstance(state.lifted, PinnedDevice) and _pin_was_taken(state):
        lost |= state.away.intersection(state.lifted.records)
    if not lost and state.fault is None:
        return state, record, None

    scope = f"{owner!r}, opened at {where(record.site)},"
    if lost and not record.away and in_handler():
        # Torch has these off the stack until the handler returns, and then puts them back.
        # A layer that is fused with the running one would come back with it.
        layers = record.value if record.kind == "loan" else [record]
        if not any(r in lost or r.kind == "fused" for r in layers):
            return state, record, None
        complaint = (
            f"{scope} cannot be left here: torch takes a layer off the stack while a call that "
            "passed through it is running. Leave it after the call has returned."
        )
        return state, None, complaint

    missing = [describe(r) for r in state.records if r in lost]
    found = f"{', '.join(missing)} had gone from the stack" if missing else state.fault
    pin_is_back = any(r.is_pinned for r in lost)
    write(state, state.records, state.away - lost, lifted=not pin_is_back)
    return read(), record, f"On leaving {scope} {found}. The stack has been repaired. {_CAUSES}"


def report(complaint: str | None, error: BaseException | None) -> None:
    if complaint is None:
        return
    if error is None:
        raise StackError(complaint)
    error.add_note(f"modestack.StackError: {complaint}")


def describe(record: Record) -> str:
    if record.is_pinned:
        what = f"the pin's {'default' if record.kind == 'default' else 'scope'} '{record.value}'"
    else:
        what = repr(record.value)
    return f"{what} (from {where(record.site)})" if record.site else what


def _pin_was_taken(state: State) -> bool:
    """Whether the pin is off the stack, and not because torch has put it aside for a while."""
    if state.lifted is None or in_handler() or torch.compiler.is_compiling():
        return False
    return not any(getattr(r.value, "prev_mode", None) is state.lifted for r in state.active())


def check_invariants() -> None:
    state = read()
    found = state.fault
    if found is None and state.lifted is not None and _pin_was_taken(state):
        site = where(getattr(state.lifted, "site", None))
        origin = f", from {site}," if site else ""
        found = f"the pin for '{state.lifted.device}'{origin} is not on the stack"
    if found is not None:
        raise StackError(
            f"The mode stack is damaged: {found}. {_CAUSES} "
            "modestack.set_default_device(...) puts the pin in order."
        )
