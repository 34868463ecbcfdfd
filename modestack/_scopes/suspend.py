"""Turning layers off for a block."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from modestack._carry.decorators import scoped
from modestack._dispatch.device_mode import DeviceMode
from modestack._dispatch.mode_group import ungrouped
from modestack._records import Record
from modestack._scopes.matching import Selector, matches, require_selectors
from modestack._scopes.under_compile import begin, end
from modestack._stack.enter_exit import close_scope, open_scope
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame

_F = TypeVar("_F", bound=Callable[..., Any])


class _Suspension:
    def __init__(self) -> None:
        self._found: Any = None  # used only while Dynamo traces

    def _hides_mode(self, mode: object) -> bool:
        raise NotImplementedError

    def _hides(self, record: Record) -> bool:
        if record.is_pinned:
            return self._hides_mode(record.owner) or self._hides_mode(DeviceMode(record.value))
        return self._hides_mode(record.value)

    @skip_frame
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            begin(self, [mode for mode in ungrouped() if not self._hides_mode(mode)])
        else:
            open_scope("suspension", self._hides, self)

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_dynamo_compiling():
            end(self)
        else:
            close_scope(self, error)

    def __call__(self, function: _F) -> _F:
        return scoped(function, self)


class suspend(_Suspension):
    """A scope in which these modes, given as instances or classes, are off. Also a decorator.

    They come back in their places, without their `__exit__` or `__enter__` being run. A mode that
    is turned on inside the block is on. Other threads are not affected.
    """

    @skip_frame
    def __init__(self, *modes: Selector) -> None:
        super().__init__()
        # The pin is rebuilt all the time, so any pin stands for the device.
        selectors = [DeviceMode if isinstance(mode, DeviceMode) else mode for mode in modes]
        self._selectors = require_selectors(tuple(selectors))

    def __repr__(self) -> str:
        return f"modestack.suspend({', '.join(map(repr, self._selectors))})"

    def _hides_mode(self, mode: object) -> bool:
        return matches(mode, self._selectors)


class suspend_all(_Suspension):
    """As `suspend`, for every layer and the device too, so that torch runs at its bare speed."""

    def __repr__(self) -> str:
        return "modestack.suspend_all()"

    def _hides_mode(self, mode: object) -> bool:
        return True
