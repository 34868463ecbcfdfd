"""What `check=True` asks of each call."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack._torch.trees import leaves
from modestack.distributed._base.rank_checks import (
    check_distributed,
    disagreeing,
    is_trusted,
    name_in_model,
)


def check_operands(func: str, arguments: dict[Any, Any], distributed: list[DTensor]) -> None:
    """Raises on every rank if the ranks' operands are not those of one process."""
    for tensor in distributed:
        if not is_trusted(tensor):
            check_distributed(tensor, _describe(tensor, func, arguments))
    regular = [t for t in leaves(arguments) if not isinstance(t, DTensor)]
    mesh = dtensor.spec_of(distributed[0]).mesh
    if regular and (culprit := disagreeing(mesh, regular)) is not None:
        raise RuntimeError(
            f"{_describe(culprit, func, arguments)} differs between ranks, but a regular tensor "
            "that meets a DTensor counts as replicated. Seed the ranks alike, or broadcast it."
        )


def _describe(tensor: Tensor, func: str, arguments: dict[Any, Any]) -> str:
    place = next(key for key, value in arguments.items() if any(t is tensor for t in leaves(value)))
    where = f"argument {place!r} of {func}, with shape {tuple(tensor.shape)}"
    if name := name_in_model(tensor):
        return f"{name} ({where})"
    return f"The {'DTensor' if isinstance(tensor, DTensor) else 'regular tensor'} that is {where},"
