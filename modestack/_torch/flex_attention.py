"""Getting to see a call of `flex_attention` on DTensors, and torch's operator for it.

The function reaches no mode. It compiles its operator first, and Dynamo cannot trace that on
DTensors. But torch has a switch for debugging, with which it calls the operator directly.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.attention.flex_attention as public
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import private_names
from modestack._torch.dynamo import compiler_disable, skip_frame

with private_names():
    from torch._C import _is_torch_function_mode_enabled
    from torch._dynamo._trace_wrapped_higher_order_op import (
        TransformGetItemToIndex as indexing_by_tensors,
    )
    from torch._higher_order_ops.flex_attention import flex_attention as flex_operator

__all__ = ["Blocks", "blocks_of", "flex_operator", "indexing_by_tensors", "leave_uncompiled"]

_SWITCH = "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"


class _Switch:
    """It is on during a call that has a DTensor for an operand, if `is_wanted()`."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self.is_wanted = is_wanted

    @skip_frame
    def __bool__(self) -> bool:
        # The function's helpers read the switch too, and so do its pieces after a graph break.
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_globals is vars(public) and "query" in frame.f_locals:
                operands = [frame.f_locals.get(name) for name in ("query", "key", "value")]
                return any(isinstance(t, DTensor) for t in operands) and self.is_wanted()
            frame = frame.f_back
        return False


@compiler_disable
def _untraced_operator(*args: Any) -> Any:
    return flex_operator(*args)


def _operator(*args: Any) -> Any:
    """Breaks the graph if the caller is being compiled."""
    is_sharded = any(isinstance(tensor, DTensor) for tensor in args[:3])
    if is_sharded and _is_torch_function_mode_enabled():
        return _untraced_operator(*args)
    return flex_operator(*args)


def leave_uncompiled(is_wanted: Callable[[], bool]) -> None:
    """From now on, modes see the operator in calls on DTensors whenever `is_wanted()`."""
    with private_names():
        if getattr(public, _SWITCH) is False:
            setattr(public, _SWITCH, _Switch(is_wanted))
    vars(public)["flex_attention_hop"] = _operator


class Blocks(NamedTuple):
    """The parts of a `BlockMask` that say which keys a query sees."""

    size: tuple[int, int]
    partial: tuple[Tensor, Tensor]  # For each row of blocks: how many there are, and which.
    full: tuple[Tensor, Tensor] | None  # `mask_mod` is not asked about these.
    mask_mod: Callable[..., Tensor]


def blocks_of(block_mask: Sequence[Any]) -> Blocks:
    """Takes `BlockMask.as_tuple()`, whose middle differs between releases."""
    _, _, counts, indices, full_counts, full_indices, *_, rows, columns, mask_mod = block_mask
    full = None if full_counts is None else (full_counts, full_indices)
    return Blocks((rows, columns), (counts, indices), full, mask_mod)
