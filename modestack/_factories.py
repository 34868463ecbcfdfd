"""Where a call's result goes under a default device: one rule for each function that needs one.

A rule runs in the pin's place, so torch calls that it makes get no default. Dynamo traces rules.
"""

from collections.abc import Callable
from typing import Any

import torch

Rule = Callable[[Callable[..., Any], torch.device, tuple[Any, ...], dict[str, Any]], Any]


def place(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The result goes to the default device, unless the call says where it lives."""
    if kwargs.get("device") is None and kwargs.get("out") is None and not kwargs.get("pin_memory"):
        kwargs = {**kwargs, "device": device}
    return func(*args, **kwargs)


def _place_data(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """As `place`, for functions that are given their data. Some data cannot be moved."""
    on_meta = any(isinstance(a, torch.Tensor) and a.is_meta for a in (*args, *kwargs.values()))
    if on_meta or kwargs.get("copy") is False:
        return func(*args, **kwargs)
    return place(func, device, args, kwargs)


def _place_normal(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Only the form with a size is a factory. The others follow their tensors."""
    if len(args) == 3 or "size" in kwargs:
        return place(func, device, args, kwargs)
    return func(*args, **kwargs)


_FROM_NOTHING = (
    torch.arange,
    torch.bartlett_window,
    torch.blackman_window,
    torch.empty,
    torch.empty_permuted,
    torch.empty_quantized,
    torch.empty_strided,
    torch.eye,
    torch.fft.fftfreq,
    torch.fft.rfftfreq,
    torch.full,
    torch.hamming_window,
    torch.hann_window,
    torch.kaiser_window,
    torch.linspace,
    torch.logspace,
    torch.ones,
    torch.rand,
    torch.randint,
    torch.randn,
    torch.randperm,
    torch.range,
    torch.scalar_tensor,
    torch.tril_indices,
    torch.triu_indices,
    torch.zeros,
)
_FROM_DATA = (
    torch.as_tensor,
    torch.asarray,
    torch.nested.nested_tensor,
    torch.sparse_bsc_tensor,
    torch.sparse_bsr_tensor,
    torch.sparse_compressed_tensor,
    torch.sparse_coo_tensor,
    torch.sparse_csc_tensor,
    torch.sparse_csr_tensor,
    torch.tensor,
)

RULES: dict[Callable[..., Any], Rule] = {
    **dict.fromkeys(_FROM_NOTHING, place),
    **dict.fromkeys(_FROM_DATA, _place_data),
    torch.normal: _place_normal,
}
