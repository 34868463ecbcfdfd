"""torch's public attention on local tensors, which picks the device's fastest kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Options(NamedTuple):
    """The arguments of `scaled_dot_product_attention` that are not tensors."""

    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    """A rank with an empty shard attends to zeros, and so builds the same graph as the others."""
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    empty = {dim for t in operands for dim in range(-t.ndim, 0) if not t.shape[dim]}
    if empty:
        operands = list(map(not_empty, operands))
    out = F.scaled_dot_product_attention(*operands, **options._asdict())  # type: ignore[arg-type]
    for dim in empty:
        out = out.narrow(dim, 0, 0)
    return out


def not_empty(tensor: Tensor) -> Tensor:
    """Zeros in place of an empty tensor, with a size of 1 for each size of 0."""
    if tensor.numel():
        return tensor
    return F.pad(tensor, [n for size in reversed(tensor.shape) for n in (0, int(not size))])


def generator_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


@contextmanager
def drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    """Draws in the block start from `state`, and leave the device's generator as it was."""

    def restore(state: Tensor) -> None:
        if device.type in ("cpu", "meta"):
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)

    before = generator_state(device)
    try:
        restore(state)
        yield
    finally:
        restore(before)
