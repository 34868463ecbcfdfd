"""Scopes that rearrange the stack, while Dynamo traces them.

Dynamo cannot trace a thread's records, but it does follow pushes and pops. It allows no graph break
inside such a scope, so the scope nests properly and can simply put back the stack that it found.
"""

from typing import Any

from torch.overrides import TorchFunctionMode

from modestack._torch.function_modes import entries, replace


def begin(scope: Any, stack: list[TorchFunctionMode]) -> None:
    scope._found = (entries(), scope._found)
    replace(stack)


def end(scope: Any) -> None:
    stack, scope._found = scope._found
    replace(stack)
