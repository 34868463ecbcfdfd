"""Carrying: a piece of work keeps its own scopes, which are on the stack only while it runs.

One mechanism serves functions, generators, coroutines, async generators and tasks.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from modestack._records import ExternalMode, Record
from modestack._stack.state import State, read, write
from modestack._torch.dynamo import skip_frame, skip_own_frame
from modestack._torch.function_modes import entries

_T = TypeVar("_T")


class Carrier:
    """Holds the scopes of one piece of work between its steps.

    A generator's scopes go on top of those of whoever resumes it. A coroutine is resumed by an
    event loop, under whatever other tasks have left on the thread. So it is `detached`: it starts
    with the scopes that are open now, and afterwards shares only the default and enabled modes.
    """

    __slots__ = ("away", "beneath", "detached", "held", "own", "steps")

    @skip_frame
    def __init__(self, detached: bool = False) -> None:
        self.detached = detached
        self.steps: Any = None
        state = read()
        visible = [r for r in state.records if not r.lasts and r not in state.away]
        self._keep(visible if detached else [], state)

    def __del__(self) -> None:
        # The garbage collector may reach the inner generator before its wrapper, and would run its
        # exits on the caller's stack. It reaches this object first, which was made just before.
        if self.steps is not None and self.own:
            self.run(self.steps.close)

    def _keep(self, own: list[Record], state: State) -> None:
        self.own = own
        self.away = state.away.intersection(own)
        self.beneath = _successors(own, state.records)
        self.held = [(record, record.value) for record in own if isinstance(record, ExternalMode)]

    @skip_own_frame
    def run(self, step: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        strays = entries(), read().held  # keeps the caller's alive while they are off the stack
        outer = self._swap_in()
        try:
            return step(*args, **kwargs)
        finally:
            self._swap_out(outer)
            del strays

    @skip_frame
    def _swap_in(self) -> State:
        for stray, mode in self.held:
            stray.value = mode  # the garbage collector clears weak references before finalising
        outer = read()
        shared = [r for r in outer.records if r.lasts or not self.detached]
        records = _merged(shared, self.own, self.beneath)
        if tuple(records) != outer.records:
            write(outer, records, outer.away | self.away)
        return outer

    @skip_frame
    def _swap_out(self, outer: State) -> None:
        state = read()
        if state is outer and not self.own and all(record.lasts for record in state.records):
            return
        if self.detached:
            own = [record for record in state.records if not record.lasts]
            theirs = [record for record in outer.records if not record.lasts]
            rest = _merged(state.without(own), theirs, _successors(theirs, outer.records))
        else:
            own = [r for r in state.records if not r.lasts and r not in outer.records]
            rest = state.without(own)
        self._keep(own, state)
        write(state, rest, outer.away | state.away.difference(own))


def _successors(some: list[Record], records: Sequence[Record]) -> dict[Record, Record]:
    """For those of `some` that `use(below=)` has put under another record, that record."""
    found: dict[Record, Record] = {}
    above = None
    for record in reversed(records):
        if record not in some:
            above = record
        elif above is not None:
            found[record] = above
    return found


def _merged(base: list[Record], extra: list[Record], under: dict[Record, Record]) -> list[Record]:
    records = list(base)
    for record in extra:
        above = under.get(record)
        records.insert(records.index(above) if above in base else len(records), record)
    return records


class Carried(Coroutine[Any, Any, Any]):
    """A generator or awaitable whose every step runs in a carrier."""

    __slots__ = ("_carrier", "_steps")

    def __init__(self, carrier: Carrier, steps: Any) -> None:
        self._carrier = carrier
        self._steps = steps

    @skip_own_frame
    def send(self, value: Any = None) -> Any:
        return self._carrier.run(self._steps.send, value)

    @skip_own_frame
    def throw(self, *exception: Any) -> Any:
        return self._carrier.run(self._steps.throw, *exception)

    @skip_own_frame
    def close(self) -> None:
        self._carrier.run(self._steps.close)

    @classmethod
    def owning(cls, carrier: Carrier, steps: Any) -> "Carried":
        """For the work as a whole, which the carrier closes if it is dropped half done."""
        carrier.steps = steps
        return cls(carrier, steps)

    def __await__(self) -> Any:
        return self

    __iter__ = __await__
    __next__ = send

    def __getattr__(self, name: str) -> Any:
        # asyncio reads a task's name and frames off its coroutine.
        return getattr(self._steps, name)
