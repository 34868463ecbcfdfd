"""Adjacent `Mode`s as one entry on torch's stack, so that a call enters Python once for them all.

While a handler runs, a group of the modes below it is pushed. That is exactly what the handler
would see if the modes were stacked one by one.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import (
    BuiltinFunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any, Self

from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._dispatch import handler_tables, under_compile
from modestack._dispatch.call import Call
from modestack._dispatch.device_mode import DeviceMode, device_of, pass_on
from modestack._dispatch.handlers import Handler, handler_for, traced_route
from modestack._dispatch.under_compile import graphs
from modestack._records import GroupedMode
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_bodies import definition
from modestack._torch.function_modes import entries, pop, push, replace

# The topmost mode of a group that takes a function: its handler, the function whose argument names
# that uses, the rest of the group, and the mode's record. A plain tuple, which unpacks fastest.
_Step = tuple[Handler, Callable[..., Any], "ModeGroup | None", GroupedMode]

_INDEX = Tensor.__index__
_new = object.__new__

after_interrupt: Callable[[GroupedMode], None] = lambda record: None  # noqa: E731
"""Closes the scopes that a mode's handler had open. `_stack`, which lies above us, sets it."""


class ModeGroup(TorchFunctionMode):
    __slots__ = ("unwanted",)  # The gates read this slot at each call.

    def __init__(self, records: Sequence[GroupedMode], base: "ModeGroup | None") -> None:
        """The modes of `base`, whose lookups this group shares, and then those of `records`."""
        self.base = base
        self.records: tuple[GroupedMode, ...] = (*base.records, *records) if base else (*records,)
        self.modes: list[Any] = [*base.modes] if base else []
        for record in records:
            self.modes.append(record.mode)
        self.steps: dict[Callable[..., Any], _Step | None] = {}
        # The functions that a gate may take past this group.
        self.unwanted: set[Callable[..., Any]] = set()
        self._lower: dict[int, ModeGroup] = {}

    @override
    def __repr__(self) -> str:
        return ", ".join(map(repr, self.modes))

    @override
    def __enter__(self) -> Self:
        # Other code has saved torch's stack to enter it later, when our scopes may have ended.
        push(ModeGroup([record.copy() for record in self.records], None))
        return self

    def open_modes(self) -> list[Any]:
        return [self.modes[i] for i, record in enumerate(self.records) if not record.closed]

    def forget_handlers(self) -> None:
        self.steps.clear()
        self.unwanted = set()  # A gate remembers the set in which it found its function.

    def _plan(self, func: Callable[..., Any]) -> _Step | None:
        if not _lives_on(func):
            return self._find(func, 0)
        step = None
        group: ModeGroup | None = self
        unplanned = []
        while group is not None and step is None:
            if func in group.steps:
                step = group.steps[func]
                break
            unplanned.append(group)
            step = group._find(func, len(group.base.records) if group.base else 0)
            group = group.base
        # To parse `x.view(n)`, torch may call `n.__index__` with the stack on, which a gate hides.
        unwanted = step is None and (func is _INDEX or self._plan(_INDEX) is None)
        for group in unplanned:
            if not group.steps:
                handler_tables.dependents.add(group)
            group.steps[func] = step
            if unwanted:
                group.unwanted.add(func)
        return step

    def _find(self, func: Callable[..., Any], start: int) -> _Step | None:
        for index in reversed(range(start, len(self.records))):
            if (found := handler_for(self.modes[index], func)) is not None:
                return *found, self._below(index), self.records[index]
        return None

    def _below(self, index: int) -> "ModeGroup | None":
        """The group of the first `index` modes."""
        base = self.base if self.base and len(self.base.records) <= index else None
        start = len(base.records) if base else 0
        if index == start:
            return base
        if index not in self._lower:
            # Slices spare each of many stacked modes a loop over those below it.
            lower = ModeGroup((), base)
            lower.records, lower.modes = self.records[:index], self.modes[:index]
            self._lower[index] = lower
        return self._lower[index]

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type] | None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """`proceed` calls this too, with this group taken off the stack and None for `types`."""
        if is_dynamo_compiling():
            return self._trace(func, args, kwargs or {})
        try:
            step = self.steps[func]
        except (KeyError, TypeError):  # `handle_torch_function` accepts an unhashable function.
            step = self._plan(func)
        if step is None or (graphs.exist and types is not None and graphs.made(sys._getframe(1))):
            return pass_on(func, args, kwargs)
        handler, handled, below, record = step
        if record.closed:
            if below is None:
                return pass_on(func, args, kwargs)
            return below.__torch_function__(func, None, args, kwargs)
        # This is `Call(...)`, written out. To enter `__init__` would add a tenth to a small call.
        call = _new(Call)
        call.func, call.args, call.kwargs = func, args, {**kwargs} if kwargs else {}
        call._handled, call._below, call._record = handled, below, record
        call._run = False
        if below is None:
            try:
                result = handler(call)
            except BaseException:  # A signal handler may raise anything.
                after_interrupt(record)
                raise
        else:
            try:
                push(below)
                result = handler(call)
            except BaseException:  # A signal handler may raise anything.
                after_interrupt(record)
                raise
            finally:
                # The pop comes first, since an interrupt can end this block after any call.
                try:
                    top = pop()
                except RuntimeError:  # The handler has left the stack empty.
                    top = below
                if top is not below:
                    _withdraw(below, top)
        if result is NotImplemented and (types is None or record is not self.records[-1]):
            return _decline(record, below, func, args, kwargs or {})
        return result

    def _trace(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Takes the group apart, so that Dynamo guards on the modes alone, not on our tables."""
        modes = self.open_modes()
        for index in reversed(range(len(modes))):
            if traced_route(type(modes[index]), func, modes[index].descend):
                for mode in modes[: index + 1]:
                    push(mode)
                try:
                    return under_compile.call(func, args, kwargs)
                finally:
                    for _ in range(index + 1):
                        pop()
        return under_compile.forward(func, args, kwargs)


def _lives_on(func: object) -> bool:
    """Whether `func` is one of torch's own, and so may be a key of a table.

    Anyone may pass a closure to `handle_torch_function`. A table would keep its tensors alive.
    """
    if isinstance(func, (MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)):
        return True
    # `torch.__and__` names no module, and `F.max_pool2d` is a closure that torch keeps.
    if (type(func) is BuiltinFunctionType and func.__self__ is None) or definition(
        func
    ) is not func:
        return True
    module = getattr(func, "__module__", None) or ""
    return (
        module.partition(".")[0] == "torch"
        and type(func).__hash__ is not None
        and not isinstance(func, MethodType)
        and "<" not in getattr(func, "__qualname__", "<")
    )


def ungrouped() -> list[TorchFunctionMode]:
    """The stack, bottom first, with each group taken apart, and without what has been closed."""
    modes: list[TorchFunctionMode] = []
    for entry in entries():
        if isinstance(entry, ModeGroup):
            modes.extend(entry.open_modes())
        elif not isinstance(entry, DeviceMode) or device_of(entry) is not None:
            modes.append(entry)
    return modes


def _withdraw(below: ModeGroup, top: TorchFunctionMode) -> None:
    """Takes `below` off a stack that a handler has changed, say by enabling a mode."""
    unwanted = set(below.records)
    stack: list[TorchFunctionMode] = []
    for entry in [*entries(), top]:
        if not isinstance(entry, ModeGroup) or unwanted.isdisjoint(entry.records):
            stack.append(entry)
        elif rest := [record for record in entry.records if record not in unwanted]:
            stack.append(ModeGroup(rest, None))
    replace(stack)


class _Declining(ModeGroup):
    """Answers its first call with NotImplemented, so that torch goes on to tensor subclasses."""

    asked = False

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type] | None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.asked:
            return super().__torch_function__(func, types, args, kwargs)
        self.asked = True
        return NotImplemented


def _decline(
    record: GroupedMode,
    below: ModeGroup | None,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Does what torch would have done had this mode, stacked by itself, declined the call."""
    declining = _Declining([record], below)
    try:
        push(declining)
        return func(*args, **kwargs)
    finally:
        pop()
