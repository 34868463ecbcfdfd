"""Scopes that rearrange the stack, while Dynamo traces them."""

from typing import Any

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._stack.enter_exit import Scope
from modestack._torch.function_modes import entries, replace


class Rearranging(Scope):
    """Dynamo cannot trace a thread's records, but it does follow pushes and pops.

    It allows no graph break inside such a scope, so the scope nests properly, and can simply put
    back the stack that it found.
    """

    def __init__(self) -> None:
        self._found: Any = None  # The stack that the scope found, paired with the value before.

    def _enter_traced(self, stack: list[TorchFunctionMode]) -> None:
        self._found = (entries(), self._found)
        replace(stack)

    @override
    def _exit_traced(self) -> None:
        stack, self._found = self._found
        replace(stack)
