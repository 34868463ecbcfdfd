"""Letting a mode see the calls inside one of torch's Python functions.

The layers below must see the outer call first, and nothing of the inside. So a descending mode puts
a `Descent` at the bottom, just above the pin, and passes the call on. If the call gets that far,
the `Descent` runs the function's body under the pin and the descending modes alone.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch.overrides import TorchFunctionMode

from . import _traced
from ._call import Call
from ._placer import BACKWARD, enter
from ._torch.bodies import body
from ._torch.dynamo import eager
from ._torch.stack import DeviceContext, entries, replace


def can_descend(func: object) -> bool:
    return func not in BACKWARD and body(func) is not None


class Descent(TorchFunctionMode):
    def __init__(self, func: Callable[..., Any], modes: list[TorchFunctionMode]) -> None:
        self.func = func
        self.modes = modes

    @eager
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is not self.func:  # a call that a handler makes on the way
            return _traced.call(func, args, kwargs or {})
        stack = entries()
        devices = [entry for entry in stack if isinstance(entry, DeviceContext)]
        replace([*stack, self])
        try:
            return enter(func, types, args, kwargs or {}, [*devices, *self.modes])
        finally:
            replace(stack)


def descend(mode: Any, call: Call) -> Any:
    """Passes `call` on, through `mode`'s fallback, so that `mode` will see what is inside it."""
    stack = entries()
    slot = 1 if stack and isinstance(stack[0], DeviceContext) else 0
    upper = stack[slot] if slot < len(stack) else None
    if isinstance(upper, Descent) and upper.func is call.func:
        ours = Descent(call.func, [mode, *upper.modes])
        replace([*stack[:slot], ours, *stack[slot + 1 :]])
        displaced = [upper]
    else:
        ours = Descent(call.func, [mode])
        replace([*stack[:slot], ours, *stack[slot:]])
        displaced = []
    try:
        return mode.fallback(call)
    finally:
        replace([e for entry in entries() for e in (displaced if entry is ours else [entry])])
