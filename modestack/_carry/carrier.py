"""Carrying: a piece of work keeps its own scopes, which are on the stack only while it runs.

One mechanism serves functions, generators, coroutines, async generators and tasks.
"""

from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from typing_extensions import override

from modestack._records import (
    ExternalMode,
    Marker,
    ModeRecord,
    StackRecord,
    Suspension,
)
from modestack._stack.state import State, hidden
from modestack._stack.sync import commit, read
from modestack._torch.dynamo import skip_frame, skip_own_frame
from modestack._torch.function_modes import DeviceContext, storage

_T = TypeVar("_T")


class Carrier:
    """Holds the scopes of one piece of work between its steps.

    A generator's scopes go on top of those of whoever resumes it. A coroutine is resumed by an
    event loop, under whatever other tasks have left on the thread. So it is `detached`: it starts
    with the scopes that are open now, and afterwards shares only the default and enabled modes.
    """

    steps: Any = None

    @skip_frame
    def __init__(self, detached: bool = False) -> None:
        self.detached = detached
        self.own: list[StackRecord] = []
        self.missing: dict[StackRecord, int] = {}
        self.beneath: dict[StackRecord, StackRecord] = {}
        if detached:
            records = _inherited(read())
            self.own = [record for record in records if not record.thread_wide]
            self.beneath = _successors(self.own, records)
            if self.own and type(self.own[-1]) is ExternalMode:
                # On top, its record would be made anew at each read, and not count as inherited.
                self.own.append(Marker(None, None))

    def __del__(self) -> None:
        # The garbage collector may reach the inner generator before its wrapper, and would run its
        # exits on the caller's stack. It reaches this object first, which was made just before.
        if self.steps is not None and self.own:
            self.run(self.steps.close)

    @skip_own_frame
    def run(self, step: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        outer, marker, old = _start(self)
        try:
            try:
                while not self._swap_in(outer, marker, old):
                    outer, marker, old = _start(self)
                return step(*args, **kwargs)
            finally:
                self._swap_out(outer, marker)
        except BaseException:
            self._swap_out(outer, marker)  # It may be an interrupt that came in the line above.
            raise

    @skip_frame
    def _swap_in(self, outer: State, marker: Marker, old: object) -> bool:
        shared = [r for r in outer.records if r.thread_wide] if self.detached else outer.records
        if not self.own and len(shared) == len(outer.records):
            return commit(outer.with_opened((marker,)), replacing=old)
        records = _merged([*shared, marker], self.own, self.beneath)
        return commit(outer.with_records(records, {**outer.missing, **self.missing}), replacing=old)

    @skip_frame
    def _swap_out(self, outer: State, marker: Marker) -> None:
        """Does nothing unless `marker` shows that this work's scopes are swapped in."""
        while True:
            old = storage().get("modestack_state")
            new = self._taken_out(read(), outer, marker)
            if new is None or commit(new, replacing=old):
                return

    def _taken_out(self, state: State, outer: State, marker: Marker) -> State | None:
        """Keeps this work's scopes, and returns the state without them."""
        if state.before is outer and state.opened[0] is marker:
            return outer
        if marker not in state.records:
            return None
        theirs = [record for record in outer.records if not record.thread_wide]
        not_own = {marker, *theirs}
        own = [r for r in state.records if not r.thread_wide and r not in not_own]
        rest = state.without([marker, *own])
        if self.detached:
            rest = _merged(rest, theirs, _successors(theirs, outer.records))
        self.own, self.beneath = own, _successors(own, state.records)
        self.missing = {record: state.missing[record] for record in own if record in state.missing}
        if tuple(rest) == outer.records and not state.missing:
            return outer
        return state.with_records(rest, {**outer.missing, **state.missing})


@skip_frame
def _start(carrier: Carrier) -> tuple[State, Marker, object]:
    old = storage().get("modestack_state")
    return read(), Marker(carrier, None), old


def _inherited(state: State) -> list[StackRecord]:
    """The records for a new task: the thread's own, and copies of its creator's scopes.

    What the creator itself inherited, nobody will leave. Of that we keep only what still has an
    effect, or a chain of tasks that each start the next inside a scope would grow for ever. Any
    mode may have one. So it goes only if its opener has left it, and the line that opened it has
    since opened another of its class.
    """
    suspended = hidden(state.records)
    overridden: set[object] = set()
    latest: dict[object, int] = {}
    records = []
    for record in reversed(state.records):
        if record.thread_wide:
            records.append(record)
            continue
        if record in state.missing or type(record.owner) is Carrier:
            continue
        if isinstance(record, ModeRecord) and record not in suspended:
            newest = latest.setdefault((type(record.mode), record.site), record.serial)
            ended = record.original is not None and record.original.closed
            if ended and newest != record.serial:
                continue
        if record.original is not None:
            if record in suspended or isinstance(record, Marker):
                continue
            effect = _effect(record)
            if effect in overridden:
                continue
            if effect is None:  # A mode's own calls see the `with torch.device` beneath it.
                overridden.discard(DeviceContext)
            else:
                overridden.add(effect)
        records.append(record.copy(original=record.original or record))
    return records[::-1]


def _effect(record: StackRecord) -> object:
    """What a later record must share with this one to make it idle. None if nothing does."""
    if isinstance(record, Suspension):
        return type(record), frozenset(map(id, record.selectors))
    if isinstance(record, ExternalMode) and type(record.mode) is DeviceContext:
        return DeviceContext
    return None if isinstance(record, ModeRecord) else type(record)


def _successors(
    some: list[StackRecord], records: Sequence[StackRecord]
) -> dict[StackRecord, StackRecord]:
    """For those of `some` that `use(below=)` has put under another record, that record."""
    found: dict[StackRecord, StackRecord] = {}
    members, above = set(some), None
    for record in reversed(records):
        if record not in members:
            above = record
        elif above is not None:
            found[record] = above
    return found


def _merged(
    base: list[StackRecord], extra: list[StackRecord], under: dict[StackRecord, StackRecord]
) -> list[StackRecord]:
    """`base`, with each of `extra` beneath its successor if that is still there, or else on top."""
    present = set(base)
    beneath: defaultdict[StackRecord | None, list[StackRecord]] = defaultdict(list)
    for record in extra:
        above = under.get(record)
        beneath[above if above in present else None].append(record)
    return [r for record in base for r in (*beneath.get(record, ()), record)] + beneath[None]


class Carried(Coroutine[Any, Any, Any]):
    """A generator or awaitable whose every step runs in a carrier."""

    __slots__ = ("_carrier", "_steps")

    def __init__(self, carrier: Carrier, steps: Any) -> None:
        self._carrier = carrier
        self._steps = steps

    @override
    @skip_own_frame
    def send(self, value: Any = None) -> Any:
        return self._carrier.run(self._steps.send, value)

    @override
    @skip_own_frame
    def throw(self, *exception: Any) -> Any:
        return self._carrier.run(self._steps.throw, *exception)

    @override
    @skip_own_frame
    def close(self) -> None:
        self._carrier.run(self._steps.close)

    @classmethod
    def owning(cls, carrier: Carrier, steps: Any) -> "Carried":
        """For the work as a whole, which the carrier closes if it is dropped half done."""
        carrier.steps = steps
        return cls(carrier, steps)

    @override
    def __await__(self) -> Any:
        return self

    __iter__ = __await__
    __next__ = send

    def __getattr__(self, name: str) -> Any:
        # asyncio reads a task's name and frames off its coroutine.
        return getattr(self._steps, name)
