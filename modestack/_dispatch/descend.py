"""Letting a mode see the calls inside one of torch's Python functions.

The layers below must see the outer call first, and nothing of the inside. So a descending mode puts
a `Descent` at the bottom, just above the device, as it passes the call on. If the call gets that
far, the `Descent` runs the function's body under the device and the descending modes alone.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._dispatch import under_compile
from modestack._dispatch.call import Call
from modestack._dispatch.device_mode import BACKWARD, enter
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_bodies import body
from modestack._torch.function_modes import (
    DeviceContext,
    call_under,
    depth,
    entries,
    entry_at,
    replace,
)

keeping_settings: Callable[..., Any] = operator.call
"""Runs a body so that a mode that it enables stays on. `_stack`, which lies above us, sets it."""


def can_descend(func: object) -> bool:
    return func not in BACKWARD and body(func) is not None


class Descent(TorchFunctionMode):
    def __init__(self, func: Callable[..., Any], modes: list[TorchFunctionMode]) -> None:
        self.func = func
        self.modes = modes
        # An interrupt can leave torch's `_pop_mode_temporarily` paused. It then pushes this entry
        # back when the traceback is freed, long after the call.
        self.ended = False

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.ended or func is not self.func:  # Someone else's mode may make calls on the way.
            return under_compile.call(func, args, kwargs or {})
        stack = entries()
        devices = [entry for entry in stack if isinstance(entry, DeviceContext)]
        inner = [*devices, *self.modes]
        arguments = ([*stack, self], enter, func, types, args, kwargs or {}, inner)
        if is_dynamo_compiling():
            return call_under(*arguments)
        return keeping_settings(call_under, *arguments)


class _Descending(Call):
    """A call that puts a `Descent` in place as it proceeds, so that a handler's others miss it."""

    __slots__ = ("_modes",)
    _modes: list[TorchFunctionMode]

    @override
    def proceed(self, /, **changes: Any) -> Any:
        descent = Descent(self.func, self._modes)
        try:
            return _call_with(descent, None, Call.proceed, self, changes)
        finally:
            descent.ended = True


def _slot() -> int:
    return 1 if depth() and isinstance(entry_at(0), DeviceContext) else 0


def _swap(new: Descent | None, old: Descent | None) -> None:
    stack = [entry for entry in entries() if entry is not old and entry is not new]
    if new is not None:
        stack.insert(_slot(), new)
    replace(stack)


def _call_with(
    new: Descent | None,
    old: Descent | None,
    function: Callable[..., Any],
    call: Call,
    kwargs: dict[str, Any],
) -> Any:
    """Calls `function` with `new` in the place of `old`. What else it does to the stack lasts."""
    try:
        try:
            _swap(new, old)
            return function(call, **kwargs)
        finally:
            _swap(old, new)
    except BaseException:
        _swap(old, new)  # The exception may be an interrupt that came during the line above.
        raise


def handle(handler: Callable[[Call], Any], descending: list[TorchFunctionMode], call: Call) -> Any:
    """Runs `handler` for a call that `descending`, and any such modes above, will look into."""
    slot = _slot()
    entry = entry_at(slot) if slot < depth() else None
    above = entry if isinstance(entry, Descent) and entry.func is call.func else None
    if above is None and not descending:
        return handler(call)
    call = _Descending(call.func, call.args, call.kwargs, call._handled, call._below, call._record)
    call._modes = descending if above is None else [*descending, *above.modes]
    return handler(call) if above is None else _call_with(None, above, handler, call, {})
