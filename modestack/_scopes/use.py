"""Turning on any mode, ours or not: for a block with `use`, or until further notice with `enable`.

Most modes' `__enter__` only puts them on top, so a record is all that they need. Any other is run,
and we then manage the records that it added, wherever they belong. To leave, we hand those back on
top, where the mode's own `__exit__` expects them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, overload

from torch.overrides import TorchFunctionMode
from typing_extensions import TypeVar, override

from modestack._callsite import Site, caller
from modestack._carry.decorators import Decorator
from modestack._dispatch.mode_group import ungrouped
from modestack._records import (
    DefaultDevice,
    ExternalMode,
    Marker,
    ModeRecord,
    StackRecord,
    StandaloneMode,
    UseRecord,
)
from modestack._scopes.device import device
from modestack._scopes.matching import Selector, matches, require_selectors
from modestack._scopes.mode import Mode, record_of
from modestack._scopes.under_compile import Rearranging
from modestack._stack.enter_exit import leave, open_scope, report
from modestack._stack.state import EVERYTHING, State, floor, inserted
from modestack._stack.sync import change, read
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import DeviceContext, in_backward

_Exception = tuple[type[BaseException] | None, BaseException | None, TracebackType | None]
# Gives the state with a scope's records in their place.
_Place = Callable[[State, tuple[StackRecord, ...]], State]

_M = TypeVar("_M", bound=TorchFunctionMode, default=Any)

_ONLY_PUSH = (Mode.__enter__, TorchFunctionMode.__enter__)
_ONLY_POP = (Mode.__exit__, TorchFunctionMode.__exit__)


def require_mode(mode: object) -> TorchFunctionMode:
    if isinstance(mode, TorchFunctionMode):
        # Torch's own context would push the pinned one aside.
        return device(mode.device) if type(mode) is DeviceContext else mode
    if isinstance(mode, type) and issubclass(mode, TorchFunctionMode):
        raise TypeError(f"{mode.__name__} is a class of modes: pass an instance, {mode.__name__}()")
    raise TypeError(
        f"{mode!r} is not a mode: pass an instance of modestack.Mode or of "
        "torch.overrides.TorchFunctionMode. For a device, use modestack.device(...)."
    )


def only_pushes(mode: TorchFunctionMode) -> bool:
    """Whether the mode's `__enter__` and `__exit__` do nothing but turn it on and off."""
    return type(mode).__enter__ in _ONLY_PUSH and type(mode).__exit__ in _ONLY_POP


def turn_on(owner: object, modes: Sequence[TorchFunctionMode], site: Site, place: _Place) -> None:
    records: tuple[StackRecord, ...] = ()
    for mode in modes:
        if not only_pushes(mode):
            _enter_modes(UseRecord(owner, site, modes, []), place)
            return
        records += (record_of(mode, owner, site),)
    open_scope(records or (Marker(owner, site),), place)


def _enter_modes(use: UseRecord, place: _Place) -> None:
    """Runs each mode's own `__enter__`, and makes what they added one scope of `use.owner`'s."""
    # Each marker fixes which records were there before it. Without one, those of the modes that
    # other code has pushed are made anew at each read.
    marked: dict[Marker, set[StackRecord]] = {}
    entered = 0

    def mark(marker: Marker, state: State) -> State:
        marked[marker] = set(state.records)
        return state.with_opened((marker,))

    try:
        change(partial(mark, first := Marker(None, None)))
        for mode in use.modes:
            mode.__enter__()
            entered += 1
            change(partial(mark, Marker(None, None)))
        added = _added_since(read(), first, marked[first])
        use.originals += [record for record in added if record not in marked]
        managed = [_managed(record, use) for record in use.originals]
        open_scope(
            (*managed, use), lambda state, new: place(state.with_records(state.without(added)), new)
        )
    except BaseException as error:
        if use not in read().records:  # Otherwise the scope was wholly open when this came.
            with ExitStack() as undo:
                for index, (marker, before) in enumerate(marked.items()):
                    undo.callback(_drop_since, marker, before)
                    if index < entered:
                        exit_mode = use.modes[index].__exit__
                        undo.callback(exit_mode, type(error), error, error.__traceback__)
        raise


def _added_since(state: State, marker: Marker, before: set[StackRecord]) -> list[StackRecord]:
    if marker not in state.records:
        return []
    return [record for record in state.records if record not in before and not record.thread_wide]


def _drop_since(marker: Marker, before: set[StackRecord]) -> None:
    change(lambda state: state.with_records(state.without(_added_since(state, marker, before))))


def _managed(record: StackRecord, use: UseRecord) -> StackRecord:
    if isinstance(record, ExternalMode):
        record = StandaloneMode(None, None, record.mode)
    return record.copy(owner=use.owner, site=use.site)


def _exit_modes(use: UseRecord, exception: _Exception) -> bool:
    """Runs the modes' own `__exit__`, last first. Returns whether one swallowed the exception."""
    marker = Marker(None, None)
    returned = [record.copy() for record in use.originals]
    exits = ExitStack()
    for mode in use.modes:
        exits.push(mode.__exit__)
    try:
        try:
            change(lambda state: state.with_records([*state.records, *returned, marker]))
            return bool(exits.__exit__(*exception))
        finally:
            _drop([*returned, marker])
    except BaseException:
        _drop([*returned, marker])  # The exception may be an interrupt that came in the line above.
        raise


def _drop(records: list[StackRecord]) -> None:
    change(lambda state: state.with_records(state.without(records)))


def turn_off(owner: object, exception: _Exception) -> bool:
    scope, error_message = leave(owner, exception[1])
    use = scope[-1] if scope else None
    swallowed = type(use) is UseRecord and _exit_modes(use, exception)
    if error_message is not None:
        report(error_message, None if swallowed else exception[1])
    return swallowed


class use(Rearranging, Decorator, Generic[_M]):
    """A scope in which `modes` are on, the last one on top. `as` gives that one. Also a decorator.

    With `below`, a mode or a class of modes, they go under the lowest layer that matches, or on top
    if none does. Scopes may be left in any order, and other threads do not see them.
    """

    @overload
    def __init__(self, mode: _M, /, *, below: Selector | None = None) -> None: ...
    @overload
    def __init__(self, *modes: TorchFunctionMode, below: Selector | None = None) -> None: ...
    @skip_frame
    def __init__(self, *modes: TorchFunctionMode, below: Selector | None = None) -> None:
        super().__init__()
        self._modes = list(map(require_mode, modes))
        self._below = () if below is None else require_selectors((below,))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_loans" in state:  # Pickles of format 1 have an object around each mode.
            self._modes = [wrapper.mode for wrapper in vars(self).pop("_loans")]

    @override
    def __repr__(self) -> str:
        return f"modestack.use({', '.join(map(repr, self._modes))})"

    def _place(self, state: State, records: tuple[StackRecord, ...]) -> State:
        for record in state.active() if self._below else ():
            if isinstance(record, ModeRecord) and matches(record.mode, self._below):
                index = state.records.index(record)
                return state.with_records(inserted(state.records, index, records))
        return state.with_opened(records)

    @skip_frame
    def __enter__(self) -> _M:
        if is_dynamo_compiling():
            stack = ungrouped()
            matching = [i for i, mode in enumerate(stack) if matches(mode, self._below)]
            index = matching[0] if matching else len(stack)
            self._enter_traced([*stack[:index], *self._modes, *stack[index:]])
        else:
            turn_on(self, self._modes, caller(), self._place)
        return self._modes[-1] if self._modes else None  # type: ignore[return-value]

    @override
    @skip_frame
    def __exit__(  # type: ignore[override]
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if is_dynamo_compiling():
            self._exit_traced()
            return None
        return turn_off(self, (kind, error, traceback))


class Handle:
    """What `enable` returns. As a context manager, it removes the mode when the block ends."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        self._name = f"modestack.enable({type(mode).__name__})"
        self._mode: TorchFunctionMode | None = mode
        self._record: StackRecord | None = None
        self._made_in_backward = in_backward()

    @override
    def __repr__(self) -> str:
        return self._name

    def _place(self, state: State, records: tuple[StackRecord, ...]) -> State:
        index = start = floor(state.records)
        for after, record in enumerate(state.records[start:], start + 1):
            if record.enabled or isinstance(record, DefaultDevice):
                index = after
        for record in records:
            record.enabled, record.thread_wide = True, start == 0
        self._record = records[-1]
        return state.with_records(inserted(state.records, index, records))

    def remove(self) -> None:
        """Turns the mode off, on the thread that enabled it. A second call does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if is_dynamo_compiling():
            break_graph()
        record, exception = self._record, (kind, error, traceback)
        if record is None or record.closed:
            return None
        if self._made_in_backward and not read().scope_of(self):
            # It ended with its hook, all but the mode's own `__exit__`.
            self._record = self._mode = None
            return isinstance(record, UseRecord) and _exit_modes(record, exception)
        try:
            return turn_off(self, exception)
        finally:
            if record.closed:
                self._record = self._mode = None


@skip_frame
def enable(mode: TorchFunctionMode) -> Handle:
    """Turns `mode` on for this thread, until the handle's `remove()`.

    It goes above the device and the modes enabled earlier, and below every scope.
    """
    if is_dynamo_compiling():
        break_graph()
    handle = Handle(mode)
    turn_on(handle, [require_mode(mode)], caller(), handle._place)
    return handle


@skip_frame
def disable(*modes: Selector) -> None:
    """Removes the modes that this thread has enabled: these instances or classes, or else all.

    It does what their handles' `remove()` would. Modes of `with` blocks stay on.
    """
    if is_dynamo_compiling():
        break_graph()
    selectors = require_selectors(modes) or EVERYTHING
    records = read().records
    handles = {record.owner: None for record in records[floor(records) :] if record.enabled}
    with ExitStack() as removals:  # The last one goes first, and a failure stops no other.
        for handle in handles:
            if isinstance(handle, Handle) and matches(handle._mode, selectors):
                removals.callback(handle.remove)
