"""Turning layers off for a block."""

from typing_extensions import override

from modestack._callsite import caller
from modestack._carry.decorators import Decorator
from modestack._dispatch.device_mode import DeviceMode
from modestack._dispatch.mode_group import ungrouped
from modestack._records import Suspension
from modestack._scopes.matching import Selector, matches, require_selectors
from modestack._scopes.under_compile import Rearranging
from modestack._stack.enter_exit import open_scope
from modestack._stack.state import EVERYTHING
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame


class _Suspending(Rearranging, Decorator):
    _selectors: tuple[Selector, ...] = EVERYTHING

    def _hides(self, mode: object) -> bool:
        return matches(mode, self._selectors)

    @skip_frame
    def __enter__(self) -> None:
        if is_dynamo_compiling():
            self._enter_traced([mode for mode in ungrouped() if not self._hides(mode)])
        else:
            open_scope((Suspension(self, caller(), self._selectors),))


class suspend(_Suspending):
    """A scope in which these modes, given as instances or classes, are off. Also a decorator.

    They come back in their places, without their `__exit__` or `__enter__` being run. A mode that
    is turned on inside the block is on. Other threads are not affected.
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
