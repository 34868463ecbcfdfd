"""The mode that applies a device: factories get it, and backward runs with it still on."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import Site
from modestack._devices.error_notes import note_default, note_mismatch
from modestack._devices.factories import RULES, apply_device
from modestack._devices.resolve import NOT_ACCELERATORS
from modestack._dispatch import under_compile
from modestack._records import DeviceRecord
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_bodies import body
from modestack._torch.function_modes import (
    DeviceContext,
    bare_device,
    call_under,
    depth,
    entries,
    global_device_context,
    pops,
    push,
    scope_passed,
    set_global_device_context,
)

BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class DeviceMode(DeviceContext):
    """A `DeviceContext`, so that torch's getter, checkpoints and compiler recognise it."""

    site: Site | None = None
    prev_mode = None
    # Only the pinned DeviceContext has records.
    records: tuple[DeviceRecord, ...] = ()
    innermost: DeviceRecord | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @override
    def __repr__(self) -> str:
        return f"DeviceContext({str(self.device)!r})"

    @override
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
        try:
            rule = WATCHED.get(func)
        except TypeError:  # `handle_torch_function` accepts an unhashable function.
            rule = None
        # After `install()`, torch's own `DeviceContext` has this method too, but no records.
        if rule is None or (
            (innermost := getattr(self, "innermost", None)) is not None
            and innermost.closed
            and device_of(self) is None
        ):
            try:
                return func(*args, **kwargs) if kwargs else func(*args)
            except Exception as error:
                note_mismatch(error, self)
                raise
        device = self.device
        try:
            # With no keywords, the rule has more to decide only for an accelerator.
            if rule is apply_device and not kwargs and device in NOT_ACCELERATORS:
                return func(*args, device=device)
            if rule is not _backward:
                return rule(func, device, args, kwargs or {})
        except Exception as error:
            if not kwargs or kwargs.get("device") is None:
                note_default(error, self)
            raise
        return _backward(self, func, types, args, kwargs or {})


def device_of(context: DeviceContext) -> torch.device | None:
    """The device that an entry of the stack applies, or None if all its scopes have ended.

    A scope can end while torch holds its entry, which torch then puts back as it was.
    """
    innermost = getattr(context, "innermost", None)  # After `install()` it may be torch's own.
    if is_dynamo_compiling() or innermost is None or not innermost.closed:
        return context.device
    assert isinstance(context, DeviceMode)
    device = next((r.device for r in reversed(context.records) if not r.closed), None)
    context.device = device or bare_device()
    return device


def pass_on(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """Makes a call. If only the device is left, and would just pass the call on, it is skipped."""
    try:
        skip = depth() == 1 and func not in WATCHED
    except TypeError:
        skip = False
    if skip:
        for last in pops:
            try:
                if isinstance(last, DeviceMode):
                    return func(*args, **kwargs) if kwargs else func(*args)
            except Exception as error:
                note_mismatch(error, cast(DeviceMode, last))
                raise
            finally:
                push(last)
            break
    return func(*args, **kwargs) if kwargs else func(*args)


def apply_device_traced(
    device_mode: DeviceContext,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if func in RULES:
        return RULES[func](func, device_mode.device, args, kwargs)
    return under_compile.forward(func, args, kwargs)


def _backward(
    device_mode: DeviceContext,
    func: Callable[..., Any],
    types: Iterable[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Autograd runs hooks under the stack that it starts with, so put the device back on."""
    if depth():  # This is a scope above slot 0. Move there, and meet the call again.
        return call_under(pinned_to(device_mode.device, entries()), func, *args, **kwargs)
    scope = scope_passed(func, DeviceMode.__torch_function__)
    inner: list[TorchFunctionMode] = [device_mode if scope is None else DeviceMode(scope.device)]
    context = global_device_context()
    try:
        if not types and (opened := body(func)) is not None:
            return call_under(inner, opened, *args, **kwargs)
        return call_under(inner, enter, func, types, args, kwargs, inner)
    finally:
        # Autograd puts the stack back after a hook that calls torch's setter, but not this.
        set_global_device_context(context)
        device_of(device_mode)


# The functions that a `DeviceMode` does anything about.
WATCHED: dict[Any, Callable[..., Any]] = dict.fromkeys(BACKWARD, _backward)
WATCHED.update(RULES)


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
    return call_under([] if opened is None else inner, opened or func, *args, **kwargs)
