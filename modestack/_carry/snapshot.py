"""Taking the whole stack elsewhere: to another thread, to later, or to a checkpoint's recompute."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from typing_extensions import override

from modestack._callsite import caller
from modestack._carry.decorators import scoped
from modestack._pickles import Retired
from modestack._records import (
    DefaultDevice,
    DeviceScope,
    ExternalMode,
    GroupedMode,
    Restoration,
    StackRecord,
    StandaloneMode,
)
from modestack._stack.enter_exit import Scope, open_scope
from modestack._stack.state import EVERYTHING
from modestack._stack.sync import read
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame

_F = TypeVar("_F", bound=Callable[..., Any])

_KINDS_IN_FORMAT_1: dict[str, Callable[..., StackRecord]] = {
    "default": DefaultDevice,
    "device": DeviceScope,
    "fused": GroupedMode,
    "foreign": StandaloneMode,
}


class _Frozen:
    _records: tuple[StackRecord, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._records = tuple(
            _KINDS_IN_FORMAT_1[r.kind](None, r.site, r.value).copy(enabled=r.enabled)
            if isinstance(r, Retired)
            else r
            for r in state["_records"]
        )


class Snapshot(_Frozen):
    """A thread's stack at one moment. It never changes, so many threads may use it at once.

    The modes themselves are shared, not copied.
    """

    def __init__(self) -> None:
        self._records = frozen(read().active())

    @override
    def __repr__(self) -> str:
        return f"Snapshot({', '.join(record.describe() for record in self._records)})"

    def restore(self) -> AbstractContextManager[None]:
        """A scope with exactly this stack. Afterwards the thread has exactly what it had before.

        No mode's `__enter__` or `__exit__` is run.
        """
        return Restore(self._records)

    def wrap(self, function: _F) -> _F:
        """`function` under this stack, be it plain, a generator, a coroutine or both."""
        return scoped(function, self.restore())


def frozen(records: Iterable[StackRecord]) -> tuple[StackRecord, ...]:
    """Copies that no scope owns. As none can be left, only the innermost device scope matters."""
    records = list(records)
    outer_scopes = set([record for record in records if type(record) is DeviceScope][:-1])
    return tuple(
        StandaloneMode(None, None, record.mode)
        if isinstance(record, ExternalMode)
        else record.copy(owner=None, thread_wide=False, original=None, inside=frozenset())
        for record in records
        if record not in outer_scopes
    )


class Restore(_Frozen, Scope):
    def __init__(self, records: tuple[StackRecord, ...]) -> None:
        self._records = records

    @override
    def __repr__(self) -> str:
        return "Snapshot.restore()"

    @skip_frame
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            break_graph()
        copies = [record.copy(owner=self) for record in self._records]
        open_scope((Restoration(self, caller(), EVERYTHING), *copies))

    @override
    def _exit_traced(self) -> None:
        break_graph()


@skip_frame
def snapshot() -> Snapshot:
    """This thread's stack as it is now: the device, our modes and other people's."""
    if is_dynamo_compiling():
        break_graph()
    return Snapshot()
