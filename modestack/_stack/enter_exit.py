"""Opening and leaving a scope, and the check that every exit makes."""

import gc
import sys
from collections.abc import Callable, Sequence
from types import TracebackType

import torch

from modestack._callsite import Site, caller, where
from modestack._dispatch import descend, mode_group
from modestack._dispatch.device_mode import device_of
from modestack._errors import StackError
from modestack._records import DefaultDevice, ExternalMode, Restoration, StackRecord
from modestack._stack.bypass import close_in_place
from modestack._stack.state import EMPTY, PinnedDevice, State, with_default
from modestack._stack.sync import commit, entries_are_held, next_serial, read
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import (
    in_backward,
    in_handler,
    pop,
    set_current_device,
    storage,
)

_CAUSES = (
    "Other code popped or moved entries of torch's mode stack: look for a plain `with mode:` or "
    "`with torch.device(...)` that was left out of order, say in a generator or a task, or for "
    "torch.set_default_device inside `with torch.device(...)` without modestack.install()."
)

before_opening: Callable[[State], None] | None = None
"""A check that `install()` sets."""


class Scope:
    """The exit that scopes share. Each has its own `__enter__`, which calls `open_scope`."""

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_dynamo_compiling():
            self._exit_traced()
        elif (error_message := leave(self, error)[1]) is not None:
            report(error_message, error)

    def _exit_traced(self) -> None:
        pop()


def open_scope(
    records: tuple[StackRecord, ...],
    place: Callable[[State, tuple[StackRecord, ...]], State] = State.with_opened,
) -> None:
    """Adds the records of one scope, on top unless `place` puts them elsewhere."""
    stored = storage()
    old = stored.get("modestack_state")
    state = read(stored)
    if before_opening is not None:
        before_opening(state)
    serial = next_serial()  # This comes after `read`, which numbers what is missing already.
    for record in records:
        record.serial = serial
    if not commit(place(state, records), stored, old):
        open_scope(records, place)


def leave(owner: object, error: BaseException | None) -> tuple[Sequence[StackRecord], str | None]:
    """Removes the innermost scope that `owner` opened. `error` is the exception on its way out.

    Returns the records that it removed, and any message for `report`.
    """
    stored = storage()
    old = stored.get("modestack_state")
    state = read(stored)
    scope: Sequence[StackRecord] = state.opened
    error_message = None
    if state.before is not None and scope[0].owner is owner and not state.missing:
        done = commit(state.before, stored, old)
    else:
        state, scope, error_message = _check_exit(state, owner, error)
        done = not scope or commit(_without_scope(state, scope), stored, old)
    if not done:
        return leave(owner, error)
    for record in scope:
        record.closed = True
    return scope, error_message


def _without_scope(state: State, scope: Sequence[StackRecord]) -> State:
    if state.before is not None and scope[0] is state.opened[0]:
        return state.before
    held = [record for record in scope if record in state.missing]
    for record in held:
        close_in_place(record)  # That is all that we can do to them, so it need not wait.
    if held and state.held is not None:
        device_of(state.held)  # Torch's getter reads `.device`, which this brings up to date.
    return state.with_records(state.without(set(scope).difference(held)))


def _check_exit(
    state: State, owner: object, error: BaseException | None
) -> tuple[State, Sequence[StackRecord], str | None]:
    """Returns the state once repaired, the scope that `owner` may remove, and what to report."""
    for record in state.missing:
        if record.weak and "owner" in record.weak and record.weak["owner"]() is owner:
            record.strengthen()
    scope = state.scope_of(owner)
    # The garbage collector closes a generator at any moment, on any thread.
    collected = isinstance(error or sys.exception(), GeneratorExit)
    if not scope:
        if collected and _close_elsewhere(owner):
            return state, (), None
        return state, (), _not_open(owner)

    if type(scope[0]) is Restoration:
        scope = state.records[state.records.index(scope[0]) :]
    if not state.missing and state.corruption is None:
        return state, scope, None

    newly_missing = [record for record, since in state.missing.items() if since > scope[0].serial]
    for record in newly_missing:
        record.strengthen()
    lost = [r for r in newly_missing if type(r) is not ExternalMode and not r.closed]
    if collected or in_backward() or in_handler():
        # Torch will put back what it holds, and all we can do is to let calls pass it by. So a
        # layer may be left here only if there will be no other chance.
        if error is None and not collected and any(r.is_layer for r in scope if r in state.missing):
            return state, (), _held_by_torch(_name(owner, scope))
        lost = []
    elif isinstance(state.held, PinnedDevice) and _device_was_taken(state):
        lost = list({*lost, *state.held.records}.intersection(state.missing))
    if not lost and state.corruption is None:
        return state, scope, None

    back = set(lost)
    gone = ", ".join([_describe(record) for record in state.records if record in back])
    found = f"{gone} had gone from the stack" if gone else state.corruption
    state = state.with_records(
        state.records, {r: since for r, since in state.missing.items() if r not in back}
    )
    name = _name(owner, scope)
    return state, scope, f"On leaving {name} {found}. The stack has been repaired. {_CAUSES}"


def _close_elsewhere(owner: object) -> bool:
    """Closes the scope that this `with` statement opened on another thread or in another task.

    That thread ignores a closed record, and drops it at its next change. This is rare enough to
    search the heap for, rather than to register every scope.
    """
    site = caller()
    records = [
        found
        for found in gc.get_referrers(owner)
        if isinstance(found, StackRecord) and found.owner is owner and found.site == site
        if not found.closed and found.original is None
    ]
    if len({record.serial for record in records}) != 1:
        return False
    for record in records:
        close_in_place(record)
    return True


def _close_handlers_scopes(layer: StackRecord) -> None:
    """An interrupt can stop a `with` block's exit before it begins. In a handler, nobody else could
    then leave that scope. It is one of those that were opened while `layer` was off the stack."""
    # An exception may be on its way through hundreds of layers, and `read` looks at every one.
    if layer not in (storage().get("modestack_state") or EMPTY).missing:
        return
    state = read()
    if (since := state.missing.get(layer)) is not None:
        opened = [r for r in state.records if r.serial > since and not (r.thread_wide or r.enabled)]
        if opened:
            commit(_without_scope(state.with_records(state.records), opened))
        for record in opened:
            record.closed = True


mode_group.after_interrupt = _close_handlers_scopes


def _keeping_settings(run: Callable[..., object], *args: object) -> object:
    """`run` puts back the stack that it found. A default or a mode that it enables must last."""
    old = storage().get("modestack_state")
    try:
        return run(*args)
    finally:
        if (left := storage().get("modestack_state")) is not old and left is not None:
            before = set(old.records if old else ())
            state = read()
            new = {r for r in left.records if r not in before and _is_setting(r)}
            if not new.isdisjoint(state.missing):
                missing = {r: since for r, since in state.missing.items() if r not in new}
                commit(state.with_records(state.records, missing))


def _is_setting(record: StackRecord) -> bool:
    return record.enabled or isinstance(record, DefaultDevice)


descend.keeping_settings = _keeping_settings


def _name(owner: object, scope: Sequence[StackRecord]) -> str:
    return f"{owner!r}, opened at {where(scope[0].site)},"


def _not_open(owner: object) -> str:
    return (
        f"{owner!r} is not open on this thread: it was never entered, was left already, or was "
        "entered on another thread, in another task or outside this backward pass. Leave a scope "
        "once, where you entered it; to take scopes elsewhere, use modestack.snapshot()."
    )


def _held_by_torch(name: str) -> str:
    return (
        f"{name} cannot be left here: torch takes a layer off the stack while a call that passed "
        "through it is running. Leave it after the call has returned."
    )


def report(error_message: str, error: BaseException | None) -> None:
    if error is None:
        raise StackError(error_message)
    error.add_note(f"modestack.StackError: {error_message}")


def _describe(record: StackRecord) -> str:
    return f"{record.describe()} (from {where(record.site)})" if record.site else record.describe()


def _device_was_taken(state: State) -> bool:
    """Whether the device's entry is off the stack, and not because torch has put it aside."""
    if state.held is None or entries_are_held():
        return False
    # `with DeviceContext(...)` keeps the context that it displaced, and puts it back.
    modes = [record.mode for record in state.records if type(record) is ExternalMode]
    return not any(getattr(mode, "prev_mode", None) is state.held for mode in modes)


def check_invariants() -> None:
    state = read()
    found = state.corruption
    if found is None and state.held is not None and _device_was_taken(state):
        site = where(getattr(state.held, "site", None))
        origin = f", from {site}," if site else ""
        found = f"the pinned DeviceContext for '{state.held.device}'{origin} is not on the stack"
    if found is not None:
        raise StackError(
            f"The mode stack is corrupt: {found}. {_CAUSES} "
            "modestack.set_default_device(...) puts the DeviceContext back in its place."
        )


def set_default(device: torch.device | None, site: Site | None) -> torch.device | None:
    """Replaces the default, and returns the old one."""
    stored = storage()
    replacing = stored.get("modestack_state")
    state = read(stored)
    records, old = with_default(state.records, device, site)
    # If the old default's entry is missing, it is given up.
    new = State((), state.stack, state.missing, None, None).with_records(records)
    try:
        if not commit(new, stored, replacing):
            return set_default(device, site)
        _finish_setting(device, old)
    except BaseException:  # A signal handler may raise anything.
        if stored.get("modestack_state") is not replacing:  # It came after the commit.
            _finish_setting(device, old)
        raise
    return None if old is None else old.device


def _finish_setting(device: torch.device | None, old: StackRecord | None) -> None:
    if not in_backward():  # There the old default comes back when the hook ends.
        set_current_device(device)
        if old is not None:
            old.closed = True
