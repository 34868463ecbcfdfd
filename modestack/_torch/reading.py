"""Reading a tensor's values from inside a handler, without the program noticing."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from modestack._torch import private_names
from modestack._torch.disable import no_torch_dispatch
from modestack._torch.dispatch_modes import dispatch_depth
from modestack._torch.has_values import has_values, jit_tracing
from modestack._torch.subclasses import is_dtensor, is_wrapper

with private_names():
    from torch._C import _are_functorch_transforms_active
    from torch._C import _DisableFuncTorch as no_transforms
    from torch._C._functorch import is_functorch_wrapped_tensor

__all__ = ["is_plain", "no_transforms", "readable", "unwrapped"]


def is_plain(tensor: Tensor) -> bool:
    """Whether `no_torch_function` is all that it takes to read this dense tensor unnoticed."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not (dispatch_depth() or _are_functorch_transforms_active() or jit_tracing())
    )


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor behind the wrappers of `torch.func`. Under `vmap`, that is the whole batch."""
    return torch.func.debug_unwrap(tensor) if is_functorch_wrapped_tensor(tensor) else tensor


def readable(tensor: Tensor) -> Tensor | None:
    """The values that this process holds, as a detached, dense and plain tensor, if there are any.

    Call it under `no_torch_function` and `no_transforms`. Compute with the result under
    `no_torch_dispatch` too: selective checkpointing counts the operators that it sees, and expects
    as many in the recompute.
    """
    tensor = unwrapped(tensor)
    if not has_values(tensor):
        return None
    if type(tensor) is not Tensor:
        if is_lazy(tensor):
            return None
        if is_dtensor(tensor):
            return readable(tensor._local_tensor)  # type: ignore[attr-defined]
        if is_wrapper(tensor):
            return _inside_wrapper(tensor.detach())
    with no_torch_dispatch():
        tensor = tensor.detach()
        if tensor.is_quantized:
            return tensor.dequantize()
        if tensor.layout is torch.strided and not tensor.is_nested:
            return tensor
        if tensor.is_mkldnn:
            return tensor.to_dense()
        return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _inside_wrapper(tensor: Tensor) -> Tensor | None:
    """Computing with a subclass gives a plain tensor, or else one that wraps the plain result."""
    try:
        tensor = tensor.values() if tensor.is_nested else tensor * 1
    except (RuntimeError, TypeError):  # A subclass need not implement any given operator.
        return None
    if not is_wrapper(tensor):
        return readable(tensor)
    inner = [part for part in vars(tensor).values() if isinstance(part, Tensor)]
    alike = (part for part in inner if (part.shape, part.dtype) == (tensor.shape, tensor.dtype))
    return next(map(readable, alike), None)
