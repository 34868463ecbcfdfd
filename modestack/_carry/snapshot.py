"""Taking the whole stack elsewhere: to another thread, to later, or to a checkpoint's recompute."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, TypeVar

from modestack._callsite import caller
from modestack._carry.decorators import scoped
from modestack._records import NOTHING, Record
from modestack._stack.enter_exit import close_scope
from modestack._stack.state import read, write
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame

_F = TypeVar("_F", bound=Callable[..., Any])


class Snapshot:
    """A thread's stack at one moment. It never changes, so many threads may use it at once.

    The modes themselves are shared, not copied.
    """

    def __init__(self) -> None:
        self._records = frozen(read().active())

    def __repr__(self) -> str:
        return f"Snapshot({', '.join(repr(record.value) for record in self._records)})"

    def restore(self) -> AbstractContextManager[None]:
        """A scope with exactly this stack. Afterwards the thread has exactly what it had before.

        No mode's `__enter__` or `__exit__` is run.
        """
        return Restore(self._records)

    def wrap(self, function: _F) -> _F:
        """`function` under this stack, be it plain, a generator, a coroutine or both."""
        return scoped(function, self.restore())


def frozen(records: Iterable[Record]) -> tuple[Record, ...]:
    """Copies that keep their modes alive, and that no scope owns."""
    return tuple(_copy(record, ()) for record in records)


def _copy(record: Record, inside: tuple[Record, ...]) -> Record:
    return Record(record.kind, record.value, None, record.site, inside, NOTHING, record.enabled)


class Restore:
    def __init__(self, records: tuple[Record, ...]) -> None:
        self._records = records

    def __repr__(self) -> str:
        return "Snapshot.restore()"

    @skip_frame
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            break_graph()
        state = read()
        restore = Record("restore", None, self, caller(), state.suspensions, state.away)
        inside = (*state.suspensions, restore)
        write(state, [*state.records, restore, *[_copy(r, inside) for r in self._records]])

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        close_scope(self, error)


@skip_frame
def snapshot() -> Snapshot:
    """This thread's stack as it is now: the device, our modes and other people's."""
    if is_dynamo_compiling():
        break_graph()
    return Snapshot()
