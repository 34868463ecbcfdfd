"""The mode that applies a device: factories get it, and backward runs with it still on."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from modestack._callsite import Site, where
from modestack._devices.factories import RULES, Rule, apply_device
from modestack._dispatch import under_compile
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_bodies import body
from modestack._torch.function_modes import (
    DeviceContext,
    depth,
    entries,
    pop,
    push,
    replace,
    scope_passed,
)

BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class DeviceMode(DeviceContext):
    """A `DeviceContext`, so that torch's getter, checkpoints and compiler recognise it."""

    site: Site | None = None
    prev_mode = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __repr__(self) -> str:
        return f"DeviceContext({str(self.device)!r})"

    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            return apply_device_traced(self, func, args, kwargs or {})
        if func not in WATCHED:
            return func(*args, **kwargs) if kwargs else func(*args)
        rule = WATCHED[func]
        if rule is None:
            return _backward(self, func, types, args, kwargs or {})
        try:
            if rule is apply_device and not kwargs:
                return func(*args, device=self.device)
            return rule(func, self.device, args, kwargs or {})
        except Exception as error:
            if not kwargs or kwargs.get("device") is None:
                _blame(error, self)
            raise


# The functions that a placer does anything about; None marks the ways into backward.
WATCHED: dict[Any, Rule | None] = {**RULES, **dict.fromkeys(BACKWARD)}


def pass_on(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """Makes a call. If only the pin is left, and would just pass it on, that hop is saved."""
    if depth() == 1 and func not in WATCHED:
        last = pop()  # faster than looking first
        if isinstance(last, DeviceMode):
            try:
                return func(*args, **kwargs) if kwargs else func(*args)
            finally:
                push(last)
        push(last)
    return func(*args, **kwargs) if kwargs else func(*args)


def apply_device_traced(
    device_mode: DeviceContext,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if func in RULES:
        return RULES[func](func, device_mode.device, args, kwargs)
    return under_compile.forward(device_mode, func, args, kwargs)


def _blame(error: Exception, device_mode: DeviceContext) -> None:
    if any(note.startswith("modestack: the default") for note in getattr(error, "__notes__", ())):
        return
    site = where(getattr(device_mode, "site", None))
    origin = f"set at {site}" if site else "set through torch"
    error.add_note(f"modestack: the default device here is '{device_mode.device}', {origin}.")


def _backward(
    device_mode: DeviceContext,
    func: Callable[..., Any],
    types: Iterable[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Autograd runs hooks under the stack that it starts with, so put the device back on."""
    stack = entries()
    try:
        if stack:  # we are a scope above the pin: take its place, and meet the call again there
            replace(pinned_to(device_mode.device, stack))
            return func(*args, **kwargs)
        scope = scope_passed(func, DeviceMode.__torch_function__)
        device_mode = device_mode if scope is None else DeviceMode(scope.device)
        replace([device_mode])
        return enter(func, types, args, kwargs, [device_mode])
    finally:
        replace(stack)


def pinned_to(device: torch.device, stack: list[TorchFunctionMode]) -> list[TorchFunctionMode]:
    """`stack` with `device` at the bottom, and no other."""
    return [DeviceMode(device), *[entry for entry in stack if not isinstance(entry, DeviceContext)]]


def enter(
    func: Callable[..., Any],
    types: Iterable[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inner: list[TorchFunctionMode],
) -> Any:
    """Runs the body of the Python function `func` under the stack `inner`.

    Tensor subclasses come first. They run under the present stack, whose top mode must call this
    again when they pass the call on.
    """
    subclasses = [cls for cls in types if cls is not torch.Tensor]
    for cls in subclasses:
        result = cls.__torch_function__(func, types, args, kwargs)
        if result is not NotImplemented:
            return result
    opened = None if subclasses else body(func)
    stack = entries()
    replace([] if opened is None else inner)
    try:
        return (opened or func)(*args, **kwargs)
    finally:
        replace(stack)
