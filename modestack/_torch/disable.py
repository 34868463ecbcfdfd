"""Calls that are ours, not the user's, which no mode should see or change.

All of these are much cheaper than `suspend_all`, and tensor subclasses do not see the calls either.
On torch 2.11 some take effect when they are made, so make each in its own `with` statement.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from modestack._torch import private_names

with private_names():
    from torch._C import DisableTorchFunction as no_torch_function
    from torch._C import DisableTorchFunctionSubclass as no_subclass_function
    from torch._C import _DisableTorchDispatch as no_torch_dispatch
    from torch._C import _EnableTorchFunction as torch_function_again

__all__ = ["no_subclass_function", "no_torch_dispatch", "no_torch_function", "torch_function_again"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def without_torch_function(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`no_torch_function` as a decorator. Even `x.shape` would reach the modes otherwise."""

    @functools.wraps(function)
    def hidden(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with no_torch_function():
            return function(*args, **kwargs)

    return hidden


@contextmanager
def modes_disabled() -> Iterator[None]:
    """No mode, subclass, tracer or autograd graph sees what runs inside."""
    with no_torch_function(), no_torch_dispatch(), torch.no_grad():
        yield


@contextmanager
def writing_with_modes_disabled(tensors: Sequence[Tensor]) -> Iterator[None]:
    """`modes_disabled`, and allowed to write `tensors` even if inference mode has ended since."""
    with no_torch_function():
        inferring = any(tensor.is_inference() for tensor in tensors)
    with torch.inference_mode() if inferring else nullcontext(), modes_disabled():
        yield
