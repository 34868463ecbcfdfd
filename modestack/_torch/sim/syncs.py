"""`set_sync_debug_mode`: finds the calls for which the host would wait on a real device."""

import sys
import traceback
import warnings
from types import FrameType
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_MODES = ("default", "warn", "error")
_mode = 0  # One for the process, as CUDA's is, so that it holds on autograd's device thread.


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Says what a synchronizing call does: "default" or 0, "warn" or 1, "error" or 2."""
    global _mode
    if debug_mode not in (*_MODES, 0, 1, 2):
        raise RuntimeError(
            f"invalid value of debug_mode, {debug_mode!r}: expected 'default', 'warn' or 'error', "
            "or 0, 1 or 2"
        )
    _mode = _MODES.index(debug_mode) if isinstance(debug_mode, str) else int(debug_mode)


def get_sync_debug_mode() -> int:
    """The current mode, as 0, 1 or 2."""
    return _mode


def check(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Warns or raises, as the mode says, if CUDA would wait for this call."""
    names = (parameter.name for parameter in op._schema.arguments)
    if _synchronizes(op, dict(zip(names, args, strict=False)) | kwargs):
        message = f"called a synchronizing sim operation: {op}"
        if _MODES[_mode] == "error":
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=_level_of_caller())


def _level_of_caller() -> int:
    """The `stacklevel` of the nearest frame outside modestack, counted from `check`."""
    frames = enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe(1))), 1)
    outside = (n for n, frame in frames if not _is_ours(frame))
    return next(outside, 1)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("modestack.")


def _synchronizes(op: Any, given: dict[str, Any]) -> bool:
    match op.overloadpacket:
        case aten.copy_:
            return _copy_blocks(given["src"], given["self"].device, given)
        case aten._to_copy:
            return _copy_blocks(given["self"], given.get("device") or given["self"].device, given)
        case aten.index:
            return any(map(_index_blocks, given["indices"]))
        case aten._index_put_impl_:
            return not _is_masked_fill(given) and any(map(_index_blocks, given["indices"]))
        case aten.repeat_interleave if given.get("output_size") is not None:
            return False
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _copy_blocks(source: object, target: torch.device, given: dict[str, Any]) -> bool:
    if given.get("non_blocking") or not isinstance(source, Tensor) or source.numel() == 0:
        return False
    return {source.device.type, target.type} == {"cpu", "sim"}


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _index_blocks(index: Tensor | None) -> bool:
    """The host counts a mask that is on the device, and copies integers that are not."""
    return index is not None and _is_mask(index) != index.is_cpu


def _is_masked_fill(given: dict[str, Any]) -> bool:
    """`x[mask] = 0` needs no count of the mask."""
    indices = [index for index in given["indices"] if index is not None]
    is_one_value = not isinstance(given["values"], Tensor) or given["values"].numel() == 1
    return (
        len(indices) == 1 and _is_mask(indices[0]) and is_one_value and not given.get("accumulate")
    )
