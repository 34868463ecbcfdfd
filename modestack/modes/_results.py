"""Which tensors a call writes into, and which it gives."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import modestack as ms
from modestack._torch.disable import no_torch_dispatch
from modestack._torch.has_values import has_values
from modestack._torch.names import is_in_place
from modestack._torch.reading import no_transforms, unwrapped
from modestack._torch.subclasses import is_wrapper
from modestack._torch.trees import leaves

ALLOCATING = frozenset(
    {torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted}
    | {Tensor.new_empty, Tensor.new_empty_strided}
)
"""The functions whose results hold whatever the memory held."""


def written(call: ms.Call) -> Any:
    """The argument that takes the call's result: a tensor, several, or None if there is none."""
    func, kwargs = call.func, call.kwargs
    # Torch's Python functions hand `inplace` on by keyword, however it was given to them.
    if is_in_place(getattr(func, "__name__", "")) or (
        kwargs.get("inplace") and inspect.isfunction(func)
    ):
        # The functions of `torch.nn.init` hand everything on by keyword.
        target = next(iter(call.args or kwargs.values()), None)
    else:
        target = kwargs.get("out")
    return target if target is not None and leaves(target) else None


def given_by(call: ms.Call, result: Any) -> Any:
    """The tensors that a call returned or, as `x[0] = 1` does, wrote into. None if there are none.

    A call has an address only if it gives some.
    """
    if result is None:
        return written(call)
    if isinstance(result, Tensor):
        # A checkpoint makes one of these, and a run is to look the same with and without it.
        return None if call.func is torch.empty and call.args == ((0,),) else result
    # `tolist` may return millions of numbers, and is not worth a search.
    is_container = isinstance(result, (tuple, list, dict)) and call.func is not Tensor.tolist
    return result if is_container and leaves(result) else None


def mapped(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`result` with each tensor changed. What `topk` and the like return keeps its field names."""
    if isinstance(result, dict):
        return {key: mapped(item, change) for key, item in result.items()}
    if isinstance(result, (list, tuple)):
        return shaped_like(result, [mapped(item, change) for item in result])
    return change(result) if isinstance(result, Tensor) else result


def shaped_like(result: Sequence[Any], items: Sequence[Any]) -> Any:
    make: Callable[[Sequence[Any]], Any] = getattr(result, "_make", type(result))
    return make(items)


def fill_fresh(tensor: Tensor, value: float) -> None:
    """Fills what one of `ALLOCATING` returned. Call it under `no_torch_function`."""
    tensor = unwrapped(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return
    if has_values(tensor) and 0 not in tensor.stride():
        hidden = contextlib.nullcontext if is_wrapper(tensor) else no_torch_dispatch
        # Torch cannot fill a uint4 and the like.
        with hidden(), no_transforms(), contextlib.suppress(NotImplementedError):
            tensor.detach().fill_(value)
