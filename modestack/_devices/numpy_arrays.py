"""NumPy under an accelerator default: code written for the cpu may read its tensors as arrays.

torch refuses these calls on an accelerator, so the rules change no call that works without them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modestack._devices.resolve import is_accelerator, with_current_index
from modestack._torch.dynamo import is_dynamo_compiling


def _is_on_default_accelerator(tensor: Tensor, device: torch.device) -> bool:
    # Dynamo turns NumPy calls into torch calls, which work on any device.
    if is_dynamo_compiling() or tensor.is_cpu or not is_accelerator(device):
        return False
    return tensor.device == with_current_index(device)


def to_array(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A copy on the host. It is read-only, because on the cpu a write would reach the tensor."""
    tensor, *rest = args
    if kwargs.get("force") or not _is_on_default_accelerator(tensor, device):
        return func(*args, **kwargs)
    host = tensor.cpu()
    array = func(host, *rest, **kwargs)
    # An array of another dtype is a copy on the cpu too, and so may be written.
    if isinstance(array.base, Tensor):
        array.flags.writeable = False
    return array


def from_ufunc(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`np.sqrt(x)` and `x * array` give a tensor, which belongs on the device of `x`."""
    result = func(*args, **kwargs)
    return result.to(args[0].device) if _is_on_default_accelerator(args[0], device) else result
