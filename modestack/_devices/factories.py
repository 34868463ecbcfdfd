"""Where a call's result goes under a default device: one rule for each function that needs one.

A rule runs inside the device's mode, so its own torch calls get no default. Dynamo traces rules.
"""

from collections.abc import Callable
from typing import Any

import torch

from modestack._devices.generators import SAMPLING_RULES, refuses, sample, sample_new
from modestack._devices.numpy_arrays import from_ufunc, to_array
from modestack._devices.resolve import CPU, is_accelerator
from modestack._torch.cpu_only import called_by_cpu_only_module, pack_padded_sequence
from modestack._torch.dynamo import is_dynamo_compiling
from modestack._torch.trees import leaves

Rule = Callable[[Callable[..., Any], torch.device, tuple[Any, ...], dict[str, Any]], Any]


def keywords_for(device: torch.device, kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
    """A factory's keywords under `device`, or None if `out` or a generator has a say as well."""
    if kwargs:
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return kwargs
        if kwargs.get("out") is not None:
            return None
        if "generator" in kwargs:
            generator = kwargs["generator"]
            if isinstance(generator, torch.Generator) and refuses(device, generator):
                return None
        if "device" in kwargs:
            return {**kwargs, "device": device}
    # Cheapest first: reading `device.type` takes as long as looking for the caller.
    if (
        device is not CPU
        and device != CPU
        and not is_dynamo_compiling()
        and called_by_cpu_only_module()
        and is_accelerator(device)
    ):
        device = CPU
    return {**kwargs, "device": device} if kwargs else {"device": device}


def apply_device(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The result goes to the default device, unless the call says where it lives."""
    if (keywords := keywords_for(device, kwargs)) is not None:
        return func(*args, **keywords)
    return (sample_new if kwargs.get("out") is None else sample)(func, device, args, kwargs)


def _apply_to_data(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """As `apply_device`, for functions that are given their data. Some data cannot be moved."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor) and value.is_meta:
            return func(*args, **kwargs)
    if kwargs.get("copy") is False:
        return func(*args, **kwargs)
    if torch.compiler.is_compiling() and device.type == "meta" and _is_python_data(args, kwargs):
        # Asked for meta, these return a real tensor even to a tracer, which then refuses it.
        return func(*args, **{**kwargs, "device": CPU}).to(device)
    return apply_device(func, device, args, kwargs)


def _is_python_data(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call is given no tensor and no device, and need not make a leaf."""
    options = (kwargs.get("device"), kwargs.get("pin_memory"), kwargs.get("requires_grad"))
    return options[0] is None and not any(options[1:]) and not leaves((args, kwargs))


def _apply_to_normal(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Only the form with a size is a factory. The others follow their tensors."""
    if len(args) == 3 or "size" in kwargs:
        return apply_device(func, device, args, kwargs)
    return sample(func, device, args, kwargs)


def _fetch_sizes(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For functions that read sizes from a tensor, and refuse one that is not on the host."""

    def fetch(value: Any) -> Any:
        on_default = isinstance(value, torch.Tensor) and value.device.type == device.type
        return value.cpu() if on_default and is_accelerator(device) else value

    args = (*args[:1], *map(fetch, args[1:]))
    return func(*args, **{k: v if k == "input" else fetch(v) for k, v in kwargs.items()})


def _pin_if_on_cpu(
    func: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Returns a tensor that is on the default accelerator as it is: only cpu ones can be pinned."""
    if is_accelerator(device) and args[0].device.type == device.type:
        return args[0]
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
    **dict.fromkeys(_FROM_NOTHING, apply_device),
    **dict.fromkeys(_FROM_DATA, _apply_to_data),
    torch.normal: _apply_to_normal,
    **SAMPLING_RULES,
    pack_padded_sequence: _fetch_sizes,
    torch.tensor_split: _fetch_sizes,
    torch.Tensor.tensor_split: _fetch_sizes,
    torch.Tensor.pin_memory: _pin_if_on_cpu,
    torch.Tensor.numpy: to_array,
    torch.Tensor.__array__: to_array,
    torch.Tensor.__array_wrap__: from_ufunc,
}
