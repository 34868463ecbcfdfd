"""Running a call on stand-ins for its tensors, to learn its shapes or errors with no message."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack.distributed._base.trees import replaced


def run_on_meta(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with without_dispatch_modes():
        args, kwargs = replaced((args, kwargs), _on_meta)
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return func(*args, **kwargs)


def run_on_zeros(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def zeros(tensor: Tensor) -> Tensor:
        size = _on_meta(tensor).untyped_storage().nbytes() // tensor.itemsize
        memory = torch.zeros(size, dtype=tensor.dtype, device=tensor.device)
        return memory.as_strided(tensor.shape, tensor.stride())

    with without_dispatch_modes():
        args, kwargs = replaced((args, kwargs), zeros)
        return func(*args, **kwargs)


def check_arguments(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raises what `func` would for these shapes. Returns its results on meta, if it has any."""
    try:
        return run_on_meta(func, args, kwargs)
    except Exception as error:
        # There may be no meta kernel, or the results' shapes may depend on the values.
        if isinstance(error, NotImplementedError) or re.search("(?i)meta|fake", str(error)):
            return None
    # Meta kernels have faults of their own, and their own messages. The real one has the last say.
    run_on_zeros(func, args, kwargs)
    return None


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
