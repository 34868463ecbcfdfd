"""The default device, and scopes that override it."""

import functools
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, TypeVar

import torch

from modestack._callsite import caller
from modestack._carry.decorators import scoped
from modestack._devices.resolve import DeviceLike, resolve, resolve_default, with_current_index
from modestack._dispatch import under_compile
from modestack._dispatch.device_mode import pinned_to
from modestack._errors import StackError
from modestack._records import Record
from modestack._stack import device_shortcut
from modestack._stack.enter_exit import close_scope, open_scope
from modestack._stack.state import MaskedDeviceContext, read, set_default
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.dynamo_overridable import update_overridable
from modestack._torch.function_modes import (
    DeviceContext,
    bare_device,
    entries,
    in_handler,
    pop,
    push,
    replace,
)

_F = TypeVar("_F", bound=Callable[..., Any])

_named = functools.lru_cache(maxsize=256)(without_torch_function(resolve))


@skip_frame
def set_default_device(device: DeviceLike | None) -> torch.device | None:
    """Sets where this thread's factories put tensors, and returns the previous default.

    An open device scope wins until it ends. `None` removes the default. "auto" is this process's
    accelerator if it has one, and otherwise cpu.
    """
    if is_dynamo_compiling():
        break_graph()
    state = read()
    if state.lifted is not None and in_handler():
        raise StackError(
            "The default device cannot be set from inside a torch call that it is applying to, "
            "such as a tensor subclass's handler. Use `with modestack.device(...)` there."
        )
    update_overridable()
    record = None
    if device is not None:
        record = Record("default", resolve_default(device), None, caller(), state.suspensions)
    old = set_default(record, read())
    return None if old is None else old.value


@skip_frame
def get_default_device() -> torch.device:
    """Where a factory would put a tensor now. Unlike torch's getter, it starts no backend."""
    for entry in reversed(entries()):
        if isinstance(entry, MaskedDeviceContext) and entry.applies:
            entry = entry.scope
        if isinstance(entry, DeviceContext):
            return entry.device if is_dynamo_compiling() else with_current_index(entry.device)
    return torch.device("cpu") if is_dynamo_compiling() else bare_device()


class device(DeviceContext):
    """A scope in which factories use `device`. It is also a decorator.

    The innermost scope wins, be it this or `with torch.device(...)`. Scopes may be left in any
    order. One instance may be entered many times, by many threads, and each sees only its own.
    """

    prev_mode = None

    @skip_frame
    def __init__(self, device: DeviceLike) -> None:
        self.device = (
            resolve(device) if is_dynamo_compiling() or type(device) is not str else _named(device)
        )

    def __repr__(self) -> str:
        return f"modestack.device({str(self.device)!r})"

    @skip_frame
    def __enter__(self) -> torch.device:
        if is_dynamo_compiling():
            push(self)
        elif not device_shortcut.enter(self, self.device):
            open_scope("device", self.device, self)
        return self.device

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_dynamo_compiling():
            pop()
        elif not device_shortcut.leave(self):
            close_scope(self, error)

    def __call__(self, function: _F) -> _F:
        return scoped(function, self)

    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Compiled code pushes a scope on top without entering it. Take the pin's place for each
        # call, so that the layers below see what they would see in eager mode.
        stack = entries()
        replace(pinned_to(self.device, stack))
        try:
            return under_compile.call(func, args, kwargs or {})
        finally:
            replace(stack)
