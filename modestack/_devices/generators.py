"""Calls with a `generator=` that lives elsewhere: sample where it lives, then move the result.

torch refuses such a call, so these rules change no call that works without them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, init

from modestack._torch.cpu_only import PRIVATE_SAMPLERS

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def refuses(device: torch.device, generator: torch.Generator) -> bool:
    """torch compares types only, and samples nothing for meta."""
    return device.type != generator.device.type and device.type != "meta"


def sample_new(func: Function, device: torch.device, args: Args, kwargs: Kwargs) -> Any:
    """For a function that takes `device=`, and whose result is due on `device`."""
    samples = func(*args, **{**kwargs, "device": kwargs["generator"].device})
    if samples.requires_grad:  # a factory's result is a leaf
        return samples.detach().to(device).requires_grad_()
    return samples.to(device)


def _find_refusal(args: Args, kwargs: Kwargs) -> tuple[torch.device, Tensor] | None:
    """The generator's device and the first tensor that would refuse it, if there is one."""
    generator = kwargs.get("generator", args[-1] if len(args) > 1 else None)  # it always comes last
    if generator is None or not isinstance(generator, torch.Generator):
        return None
    if kwargs.get("device") is None:
        for tensor in (*args, *kwargs.values()):
            if isinstance(tensor, Tensor) and refuses(tensor.device, generator):
                return generator.device, tensor
    return None


def _call_on(
    source: torch.device, func: Function, args: Args, kwargs: Kwargs, unread: int | str | None
) -> Any:
    """Calls `func` with its tensors on `source`. The argument `unread` needs no values there."""

    def move(key: int | str, value: object) -> Any:
        if not isinstance(value, Tensor):
            return value
        if key == unread:
            if type(value) not in (Tensor, Parameter):  # A DTensor must stay one, with its shards.
                return torch.empty_like(value, device=source)
            # The strides decide which number lands where, and `empty_like` keeps only dense ones.
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=source
            )
        return value.to(source)

    moved = [move(index, value) for index, value in enumerate(args)]
    return func(*moved, **{name: move(name, value) for name, value in kwargs.items()})


def sample(func: Function, device: torch.device, args: Args, kwargs: Kwargs) -> Any:
    """For a function whose result lives with its tensors, or in `out`."""
    refusal = _find_refusal(args, kwargs)
    if refusal is None:
        return func(*args, **kwargs)
    source, tensor = refusal
    out = kwargs.get("out")
    samples = _call_on(source, func, args, kwargs, unread="out")
    return samples.to(tensor.device) if out is None else out.resize_(samples.shape).copy_(samples)


def _sample_like(func: Function, device: torch.device, args: Args, kwargs: Kwargs) -> Any:
    refusal = _find_refusal(args, kwargs)
    if refusal is None:
        return func(*args, **kwargs)
    return sample_new(func, refusal[1].device, args, kwargs)


def _fill(func: Function, device: torch.device, args: Args, kwargs: Kwargs) -> Any:
    refusal = _find_refusal(args, kwargs)
    if refusal is None:
        return func(*args, **kwargs)
    target = args[0] if args else kwargs["tensor" if "tensor" in kwargs else "input"]
    unread = None if func is torch.rrelu_ else 0 if args else "tensor"
    samples = _call_on(refusal[0], func, args, kwargs, unread)
    with torch.set_grad_enabled(torch.is_grad_enabled() and func not in _INITIALISERS):
        return target.copy_(samples)


# These reach a mode themselves, and hide the fill inside them. The others do not.
_INITIALISERS = (init.kaiming_uniform_, init.normal_, init.uniform_)
_FILLS = (
    Tensor.bernoulli_,
    Tensor.cauchy_,
    Tensor.exponential_,
    Tensor.geometric_,
    Tensor.log_normal_,
    Tensor.normal_,
    Tensor.random_,
    Tensor.uniform_,
    torch.rrelu_,
    *_INITIALISERS,
)
_SAMPLERS = (
    Tensor.bernoulli,
    Tensor.multinomial,
    torch.bernoulli,
    torch.binomial,
    torch.multinomial,
    torch.poisson,
    torch.rrelu,
    *PRIVATE_SAMPLERS,
)

SAMPLING_RULES: dict[Any, Callable[[Function, torch.device, Args, Kwargs], Any]] = {
    **dict.fromkeys(_FILLS, _fill),
    **dict.fromkeys(_SAMPLERS, sample),
    **dict.fromkeys((torch.rand_like, torch.randint_like, torch.randn_like), _sample_like),
}
