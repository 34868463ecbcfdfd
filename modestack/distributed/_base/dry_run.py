"""Running a call on dummy tensors, to learn its shapes or errors before any message is sent."""

import re
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack._torch.trees import replaced
from modestack.distributed._base.layout import Layout, dense_stride

_T = TypeVar("_T")


class Refused(Exception):
    """torch has no answer for a call. Its own error is the cause."""


def asking_torch(ask: Callable[..., _T], *args: Any) -> _T:
    """Marks torch's errors, which are of every type, so that a bug of ours is not taken for one."""
    try:
        return ask(*args)
    except Exception as error:
        raise Refused from error


def run_on_meta(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with without_dispatch_modes():
        args, kwargs = replaced((args, kwargs), _on_meta)
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        return func(*args, **kwargs)


def run_on_zeros(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def zeros(tensor: Tensor) -> Tensor:
        # Some kernels accept or refuse a tensor by its strides, so the zeros keep them.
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


def dry_run(call: ms.Call, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    """The call's first result when its input is regular zeros of this shape.

    torch then raises its own errors, alike on every rank, whatever the size of the rank's shard.
    """
    x = call["input"]

    def dummy(place: int | str, value: object) -> Any:
        if place in (0, "input", "self"):  # Identity would not do: `x` may be the weight too.
            return dummy_zeros(x, shape, order or range(len(shape)))
        if isinstance(value, DTensor):
            return dummy_zeros(value, value.shape, Layout.of(value).order)
        # Autocast would keep its copy of a parameter, made here with no gradient.
        return value.detach() if isinstance(value, Tensor) else value

    kwargs = {name: dummy(name, value) for name, value in call.kwargs.items()}
    result = call.func(*starmap(dummy, enumerate(call.args)), **kwargs)
    return cast(Tensor, result[0] if isinstance(result, tuple) else result)


def dummy_zeros(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    stride = dense_stride(shape, order)
    return torch.empty_strided(shape, stride, dtype=like.dtype, device=like.device).zero_()


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
