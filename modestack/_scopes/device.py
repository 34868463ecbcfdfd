"""The default device, and scopes that override it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from typing_extensions import override

from modestack._callsite import caller
from modestack._carry.decorators import Decorator
from modestack._devices.resolve import DeviceLike, resolve, resolve_default, with_current_index
from modestack._dispatch import under_compile
from modestack._dispatch.device_mode import device_of, pinned_to
from modestack._errors import StackError
from modestack._records import DeviceScope
from modestack._stack.enter_exit import Scope, open_scope, set_default
from modestack._stack.state import MaskedDeviceContext
from modestack._stack.sync import read
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.dynamo_overridable import update_overridable
from modestack._torch.function_modes import (
    DeviceContext,
    bare_device,
    call_under,
    entries,
    in_backward,
    in_handler,
    push,
)


def _resolve(device: DeviceLike) -> torch.device:
    update_overridable()  # Compiled code may turn the scope on without running its `__enter__`.
    return resolve(device)


_resolve_name = functools.lru_cache(maxsize=256)(without_torch_function(_resolve))


@skip_frame
def set_default_device(device: DeviceLike | None) -> torch.device | None:
    """Sets where this thread's factories put tensors, and returns the previous default.

    An open device scope wins until it ends. `None` removes the default. "auto" is this process's
    accelerator if it has one, and otherwise cpu.
    """
    if is_dynamo_compiling():
        break_graph()
    if read().held is not None and in_handler() and not in_backward():
        raise StackError(
            "The default device cannot be set from inside a torch call that it is applying to, "
            "such as a tensor subclass's handler. Use `with modestack.device(...)` there."
        )
    update_overridable()
    return set_default(None if device is None else resolve_default(device), caller())


@skip_frame
def get_default_device() -> torch.device:
    """Where a factory would put a tensor now. Unlike torch's getter, it starts no backend."""
    for entry in reversed(entries()):
        if isinstance(entry, MaskedDeviceContext) and entry.applies:
            entry = entry.scope
        if isinstance(entry, DeviceContext) and (found := device_of(entry)) is not None:
            return found if is_dynamo_compiling() else with_current_index(found)
    return torch.device("cpu") if is_dynamo_compiling() else bare_device()


class device(Scope, Decorator, DeviceContext):
    """A scope in which factories use `device`. It is also a decorator.

    The innermost scope wins, be it this or `with torch.device(...)`. Scopes may be left in any
    order. One instance may be entered many times, by many threads, and each sees only its own.
    """

    prev_mode = None

    @skip_frame
    def __init__(self, device: DeviceLike) -> None:
        cached = type(device) is str and not is_dynamo_compiling()
        self.device = _resolve_name(device) if cached else _resolve(device)

    @override
    def __repr__(self) -> str:
        return f"modestack.device({str(self.device)!r})"

    @override
    @skip_frame
    def __enter__(self) -> torch.device:
        if is_dynamo_compiling():
            push(self)
        else:
            open_scope((DeviceScope(self, caller(), self.device),))
        return self.device

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Compiled code pushes a scope on top without entering it. Move to slot 0 for each call, so
        # that the layers below see what they would see in eager mode.
        stack = pinned_to(self.device, entries())
        return call_under(stack, under_compile.call, func, args, kwargs or {})
