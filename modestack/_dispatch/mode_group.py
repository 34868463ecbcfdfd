"""Fused dispatch: a run of adjacent `Mode`s as one entry on torch's stack.

A run is a linked list from its top layer down, so every lower part of it is an entry too. While a
handler runs, the part below it is pushed, which is exactly what it would see if the layers were
stacked one by one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from modestack._dispatch import under_compile
from modestack._dispatch.call import Call
from modestack._dispatch.device_mode import pass_on
from modestack._dispatch.handlers import Handler, handler_for, traced_route
from modestack._dispatch.under_compile import graphs
from modestack._records import Record
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import depth, entries, pop, push, replace

# The topmost layer of a run that takes a function: its handler, the function whose argument names
# that uses, the rest of the run, and the layer. A plain tuple, which unpacks fastest.
_Step = tuple[Handler, Callable[..., Any], "ModeGroup | None", Record]


class ModeGroup(TorchFunctionMode):
    def __init__(self, record: Record, below: "ModeGroup | None") -> None:
        self.record = record
        self.below = below
        self.records: tuple[Record, ...] = (*below.records, record) if below else (record,)
        self.modes: tuple[Any, ...] = (*below.modes, record.value) if below else (record.value,)
        self.steps: dict[Callable[..., Any], _Step | None] = {}

    def __repr__(self) -> str:
        return f"ModeGroup({', '.join(map(repr, self.modes))})"

    def chain(self) -> Iterator["ModeGroup"]:
        node: ModeGroup | None = self
        while node is not None:
            yield node
            node = node.below

    def _plan(self, func: Callable[..., Any]) -> _Step | None:
        step = None
        for node in self.chain():
            if func in node.steps:
                step = node.steps[func]
                break
            if (found := handler_for(node.record.value, func)) is not None:
                step = (*found, node.below, node.record)
                break
        self.steps[func] = step
        return step

    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            return self._trace(func, types, args, kwargs or {})
        if self.steps.get(func, True) is None or (graphs.exist and graphs.made(sys._getframe(1))):
            return pass_on(func, args, kwargs)
        return self.dispatch(func, args, kwargs, True)

    def dispatch(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        from_torch: bool = False,
    ) -> Any:
        """Runs a call through this run, which the caller has taken off the stack."""
        step = self.steps.get(func) or self._plan(func)
        if step is None:
            return pass_on(func, args, kwargs)
        handler, handled, below, record = step
        call = Call(func, args, {**kwargs} if kwargs else {}, handled, below)
        if below is None:
            result = handler(call)
        else:
            push(below)
            try:
                result = handler(call)
            finally:
                top = pop() if depth() else None
                if top is not below:
                    _withdraw(below, top)
        if result is NotImplemented and not (from_torch and record is self.record):
            return _decline(record, below, func, args, kwargs or {})
        return result

    def _trace(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Unfuses the run, so that Dynamo guards on the modes alone, not on our tables."""
        modes = self.modes
        for index in reversed(range(len(modes))):
            if traced_route(type(modes[index]), func, modes[index].descend):
                for mode in modes[: index + 1]:
                    push(mode)
                try:
                    return under_compile.call(func, args, kwargs)
                finally:
                    for _ in range(index + 1):
                        pop()
        return under_compile.forward(self, func, args, kwargs)


def ungrouped() -> list[TorchFunctionMode]:
    """The stack, bottom first, with each run taken apart."""
    modes: list[TorchFunctionMode] = []
    for entry in entries():
        modes.extend(entry.modes if isinstance(entry, ModeGroup) else [entry])
    return modes


def _withdraw(below: ModeGroup, top: TorchFunctionMode | None) -> None:
    """Takes `below` off a stack that a handler has changed, say by enabling a mode."""
    stack: list[TorchFunctionMode] = []
    for entry in [*entries(), top] if top is not None else []:
        if not isinstance(entry, ModeGroup):
            stack.append(entry)
            continue
        run = None
        for record in entry.records:
            if record not in below.records:
                run = ModeGroup(record, run)
        if run is not None:
            stack.append(run)
    replace(stack)


class _Declining(ModeGroup):
    """Answers its first call with NotImplemented, so that torch goes on to tensor subclasses."""

    asked = False

    def dispatch(self, func: Any, args: Any, kwargs: Any, from_torch: bool = False) -> Any:
        if self.asked:
            return super().dispatch(func, args, kwargs, from_torch)
        self.asked = True
        return NotImplemented


def _decline(record: Record, below: ModeGroup | None, func: Any, args: Any, kwargs: Any) -> Any:
    """Does what torch would have done had this layer, stacked by itself, declined the call."""
    push(_Declining(record, below))
    try:
        return func(*args, **kwargs)
    finally:
        pop()
