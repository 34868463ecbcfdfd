"""Lets calls pass by someone else's mode whose scope has ended where we cannot take it off.

The garbage collector may close a generator's scope on another thread, or while torch holds the
entry, which torch then puts back. Our own entries ignore a closed record. Any other mode gets an
instance attribute that hides its `__torch_function__`, until the thread drops the record.
"""

import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from torch.overrides import TorchFunctionMode

from modestack._records import StackRecord, StandaloneMode
from modestack._stack.state import EMPTY, State, hidden
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import entries, storage

_NAME = "__torch_function__"


def close_in_place(record: StackRecord) -> None:
    """Closes a record whose entry this thread cannot remove now."""
    record.closed = True
    if type(record) is StandaloneMode and record.mode is not None:
        bypass = getattr(vars(record.mode).get(_NAME), "__func__", None)
        if not isinstance(bypass, _Bypass):
            bypass = _Bypass(record.mode)
        bypass.records.append(weakref.ref(record, bypass.forget))


class _Bypass:
    def __init__(self, mode: TorchFunctionMode) -> None:
        self.attributes = vars(mode)
        self.had_own = _NAME in self.attributes
        self.original: Callable[..., Any] = mode.__torch_function__
        self.records: list[weakref.ref[StackRecord]] = []
        self.__name__ = _NAME  # A bound method is pickled by name.
        self.attributes[_NAME] = MethodType(self, mode)  # Torch wants a method of the mode.

    def forget(self, record: "weakref.ref[StackRecord]") -> None:
        self.records.remove(record)
        if self.records:
            return
        if self.had_own:
            self.attributes[_NAME] = self.original
        else:
            del self.attributes[_NAME]

    @skip_frame
    def __call__(
        self,
        mode: TorchFunctionMode,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_dynamo_compiling():
            break_graph()
        if _has_ended(mode):
            return func(*args, **(kwargs or {}))
        return self.original(func, types, args, kwargs)


def _has_ended(mode: TorchFunctionMode) -> bool:
    """Whether the entry that torch has just popped is one too many. `mode` may be on elsewhere."""
    state: State = storage().get("modestack_state") or EMPTY
    suspended = hidden(state.records)
    closed = [
        record.closed
        for record in state.records
        if isinstance(record, StandaloneMode) and record.mode is mode and record not in suspended
    ]
    beneath = sum(entry is mode for entry in entries())
    return closed.count(False) <= beneath < len(closed)
