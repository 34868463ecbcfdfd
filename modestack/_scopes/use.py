"""Turning on any mode, ours or not: for a block with `use`, or until further notice with `enable`.

A mode's own `__enter__` puts it on top. We then adopt what it added, and move that where it
belongs. To leave, we hand it back on top, where the mode's own `__exit__` expects it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from modestack._callsite import Site, caller
from modestack._carry.decorators import scoped
from modestack._dispatch.mode_group import ungrouped
from modestack._records import NOTHING, ExternalMode, Record
from modestack._scopes.device import device
from modestack._scopes.matching import Selector, matches, require_selectors
from modestack._scopes.under_compile import begin, end
from modestack._stack.enter_exit import leaving, report
from modestack._stack.state import State, read, write
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import DeviceContext

_F = TypeVar("_F", bound=Callable[..., Any])


def _require_mode(mode: object) -> TorchFunctionMode:
    if isinstance(mode, type) and issubclass(mode, TorchFunctionMode):
        raise TypeError(f"{mode.__name__} is a class of modes: pass an instance, {mode.__name__}()")
    if not isinstance(mode, TorchFunctionMode):
        raise TypeError(
            f"{mode!r} is not a mode: pass an instance of modestack.Mode or of "
            "torch.overrides.TorchFunctionMode. For a device, use modestack.device(...)."
        )
    # Torch's own context would push the pin aside.
    return device(mode.device) if type(mode) is DeviceContext else mode


class _Adopted(Record):
    """A record that a mode's own `__enter__` added, in the keeping of a loan."""

    __slots__ = ("original",)

    def __init__(self, original: Record, site: Site, enabled: bool) -> None:
        super().__init__(
            original.kind, original.value, None, site, original.inside, NOTHING, enabled
        )
        self.original = original

    def returned(self, state: State) -> Record:
        old = self.original
        if isinstance(old, ExternalMode):
            return ExternalMode(self.value, state.suspensions)
        return Record(old.kind, old.value, old.owner, old.site, state.suspensions, state.away)


class _Loan:
    """One mode of one `use` or `enable`. It holds no state, so it may be open many times."""

    def __init__(self, mode: TorchFunctionMode, enabled: bool = False) -> None:
        self.mode = mode
        self.enabled = enabled

    def __repr__(self) -> str:
        return f"modestack.{'enable' if self.enabled else 'use'}({self.mode!r})"

    def open(self, position: Callable[[State], int]) -> None:
        site = caller()
        before = read()
        successors = before.records[position(before) :]
        try:
            self.mode.__enter__()
        except BaseException:
            write(read(), before.records, before.away)
            raise
        state = read()
        added = [r for r in state.records if r not in before.records and not r.lasts]
        adopted = [_Adopted(record, site, self.enabled) for record in added]
        loan = Record("loan", adopted, self, site, before.suspensions, before.away, self.enabled)
        records = state.without(added)
        index = next((i for i, r in enumerate(records) if r in successors), len(records))
        write(state, [*records[:index], *adopted, loan, *records[index:]])

    def close(self, *exception: Any) -> bool:
        state, loan, complaint = leaving(self)
        suppressed = False
        if loan is not None:
            returned = [record.returned(state) for record in loan.value]
            write(state, [*state.without([loan, *loan.value]), *returned])
            try:
                suppressed = bool(self.mode.__exit__(*exception))
            finally:
                state = read()
                write(state, state.without(returned))
        report(complaint, None if suppressed else exception[1])
        return suppressed


class use:
    """A scope in which `modes` are on, the last one on top. It is also a decorator.

    With `below`, a mode or a class of modes, they go under the lowest layer that matches, or on top
    if none does. Scopes may be left in any order, and other threads do not see them.
    """

    @skip_frame
    def __init__(self, *modes: TorchFunctionMode, below: Selector | None = None) -> None:
        self._loans = [_Loan(_require_mode(mode)) for mode in modes]
        self._below = require_selectors(() if below is None else (below,))
        self._found: Any = None  # used only while Dynamo traces

    def _position(self, state: State) -> int:
        for record in state.active():
            if record.is_layer and matches(record.value, self._below):
                return state.records.index(record)
        return len(state.records)

    @skip_frame
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            stack = ungrouped()
            matching = [i for i, mode in enumerate(stack) if matches(mode, self._below)]
            index = matching[0] if matching else len(stack)
            begin(self, [*stack[:index], *[loan.mode for loan in self._loans], *stack[index:]])
            return
        with ExitStack() as opened:
            for loan in self._loans:
                loan.open(self._position)
                opened.push(loan.close)
            opened.pop_all()

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if is_dynamo_compiling():
            end(self)
            return None
        exits = ExitStack()
        for loan in self._loans:
            exits.push(loan.close)
        return exits.__exit__(kind, error, traceback)

    def __call__(self, function: _F) -> _F:
        return scoped(function, self)


class Handle:
    """What `enable` returns."""

    def __init__(self, loan: _Loan) -> None:
        self._loan: _Loan | None = loan

    @skip_frame
    def remove(self) -> None:
        """Turns the mode off, on the thread that enabled it. A second call does nothing."""
        if is_dynamo_compiling():
            break_graph()
        loan = self._loan
        if loan is None:
            return
        was_open = read().innermost(loan) is not None
        try:
            loan.close(None, None, None)
        finally:
            if was_open and read().innermost(loan) is None:
                self._loan = None


def _above_enabled(state: State) -> int:
    return max((i + 1 for i, record in enumerate(state.records) if record.enabled), default=0)


@skip_frame
def enable(mode: TorchFunctionMode) -> Handle:
    """Turns `mode` on for this thread, until the handle's `remove()`.

    It goes above the pin and the modes enabled earlier, and below every scope.
    """
    if is_dynamo_compiling():
        break_graph()
    loan = _Loan(_require_mode(mode), enabled=True)
    loan.open(_above_enabled)
    return Handle(loan)
