"""Activation checkpointing that recomputes under the forward's stack."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint

from ._snapshot import snapshot
from ._torch.dynamo import eager_frame, tracing
from ._torch.stack import entries, replace

_T = TypeVar("_T")


@eager_frame
def checkpoint(
    function: Callable[..., _T], /, *args: Any, use_reentrant: bool = False, **kwargs: Any
) -> _T:
    """`torch.utils.checkpoint.checkpoint`, with the recompute under the stack that is on now.

    Torch recomputes with no modes, which gives wrong gradients if one of them changes results.
    """
    carried = _traced(function) if tracing() else for_recompute(function, first_call_too=False)
    result: _T = torch.utils.checkpoint.checkpoint(
        carried, *args, use_reentrant=use_reentrant, **kwargs
    )
    return result


def for_recompute(function: Callable[..., _T], first_call_too: bool) -> Callable[..., _T]:
    """`function` under the present stack. The forward, which comes first, is under it already."""
    stack = snapshot()
    restores = first_call_too

    @eager_frame
    def carried(*args: Any, **kwargs: Any) -> _T:
        nonlocal restores
        if not restores:
            restores = True
            return function(*args, **kwargs)
        with stack.restore():
            return function(*args, **kwargs)

    return carried


def _traced(function: Callable[..., _T]) -> Callable[..., _T]:
    """Dynamo traces the body once, for forward and recompute alike, after popping every mode."""
    stack = entries()
    replace(stack)  # the body may change the stack only if this frame already has

    def carried(*args: Any, **kwargs: Any) -> _T:
        found = entries()
        replace(stack)
        try:
            return function(*args, **kwargs)
        finally:
            replace(found)

    return carried
