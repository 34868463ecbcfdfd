"""Turning layers off for a block."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import caller
from modestack._carry.attached import attachments
from modestack._carry.decorators import Decorator
from modestack._dispatch import under_compile
from modestack._dispatch.device_mode import DeviceMode
from modestack._dispatch.mode_group import ungrouped
from modestack._records import ModeRecord, Restoration, Suspension, UseRecord
from modestack._scopes.matching import Selector, matches, require_selectors
from modestack._scopes.under_compile import Rearranging
from modestack._stack.enter_exit import open_scope
from modestack._stack.state import EVERYTHING
from modestack._stack.sync import read
from modestack._torch.dynamo import constant, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import thread_state

_ever_suspended = False
"""Until the first suspension, no graph need guard on a thread's records."""


class _TracedSuspension(TorchFunctionMode):
    """Traced code has no records. This stands for a `Suspension` there, and passes calls on."""

    def __init__(self, selectors: tuple[Selector, ...]) -> None:
        self.selectors = selectors

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return under_compile.forward(func, args, kwargs or {})


@constant
def _any_attached() -> bool:
    return bool(attachments())


def is_on_or_suspended(mode: TorchFunctionMode) -> bool:
    """Whether `mode` has an open scope, or would be hidden if it had been turned on long ago."""
    if is_dynamo_compiling():
        return _is_on_or_suspended_in_trace(mode)
    for record in reversed(read().records):
        if isinstance(record, ModeRecord):
            if record.mode is mode:
                return True
        elif type(record) is Restoration:
            break
        elif _hides(record, mode) or (
            type(record) is UseRecord and matches(mode, (*record.modes,))
        ):
            return True
    return False


def _hides(record: Any, mode: TorchFunctionMode) -> bool:
    return type(record) in (Suspension, _TracedSuspension) and matches(mode, record.selectors)


def _is_on_or_suspended_in_trace(mode: TorchFunctionMode) -> bool:
    for entry in ungrouped():
        if entry is mode or _hides(entry, mode):
            return True
    state = thread_state() if _ever_suspended else None
    for record in reversed(() if state is None else state.records):
        if type(record) is Restoration:
            break
        if _hides(record, mode):
            return True
    return False


class _Suspending(Rearranging, Decorator):
    _selectors: tuple[Selector, ...] = EVERYTHING

    def _hides(self, mode: object) -> bool:
        return matches(mode, self._selectors)

    @skip_frame
    def __enter__(self) -> None:
        global _ever_suspended
        if is_dynamo_compiling():
            stack = [mode for mode in ungrouped() if not self._hides(mode)]
            note = [_TracedSuspension(self._selectors)] if _any_attached() else []
            self._enter_traced([*stack, *note])
        else:
            _ever_suspended = True
            open_scope((Suspension(self, caller(), self._selectors),))


class suspend(_Suspending):
    """A scope in which these modes, given as instances or classes, are off. Also a decorator.

    They come back in their places, without their `__exit__` or `__enter__` being run. A mode that
    is turned on inside the block is on, but an attached one stays off. Other threads are not
    affected.
    """

    @skip_frame
    def __init__(self, *modes: Selector) -> None:
        super().__init__()
        # The pinned DeviceContext is rebuilt all the time, so any of them stands for the device.
        selectors = [DeviceMode if isinstance(mode, DeviceMode) else mode for mode in modes]
        self._selectors = require_selectors(tuple(selectors))

    @override
    def __repr__(self) -> str:
        names = ["the device" if s is DeviceMode else repr(s) for s in self._selectors]
        return f"modestack.suspend({', '.join(names)})"


class suspend_all(_Suspending):
    """As `suspend`, for every layer and the device too, so that torch runs at its bare speed."""

    @skip_frame
    def __init__(self) -> None:
        super().__init__()  # Python's error for an unwanted argument names this method's class.

    @override
    def __repr__(self) -> str:
        return "modestack.suspend_all()"
