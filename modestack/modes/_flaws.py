"""Whether values hold a NaN or an infinity."""

import cmath
import enum
import numbers
from typing import Any

import torch
from torch import Tensor

from modestack._torch.disable import no_torch_dispatch, no_torch_function
from modestack._torch.reading import no_transforms, readable
from modestack._torch.subclasses import is_dtensor
from modestack._torch.trees import leaves


class Flaw(enum.IntEnum):
    NONE = 0
    INF = 1
    NAN = 2

    @property
    def word(self) -> str:
        return "NaN" if self is Flaw.NAN else "inf"


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def worst(values: object, all_shards: bool = False) -> Flaw:
    """The worst among the tensors and numbers in `values`. This waits for their devices.

    With `all_shards`, the ranks that share a DTensor agree on it, so all of them have to ask.
    """
    found = Flaw.NONE
    with no_torch_function(), no_transforms():
        for value in leaves(values, (Tensor, numbers.Complex)):
            if not isinstance(value, Tensor):
                found = max(found, _of_number(value))
            elif is_float(value) and (local := readable(value)) is not None:
                with no_torch_dispatch():
                    flaw = _of_tensor(local)
                    if all_shards and is_dtensor(value):
                        flaw = _of_all_shards(value, flaw)
                found = max(found, flaw)
    return found


def largest(tensors: object) -> float:
    """The greatest magnitude among the values that this process holds."""
    with no_torch_function(), no_transforms():
        parts = [part for part in map(readable, leaves(tensors)) if part is not None]
        with no_torch_dispatch():
            return max((float(part.abs().max()) for part in parts if part.numel()), default=0)


def _of_number(number: Any) -> Flaw:
    if isinstance(number, numbers.Integral) or cmath.isfinite(number):
        return Flaw.NONE
    return Flaw.NAN if cmath.isnan(number) else Flaw.INF


def _of_tensor(tensor: Tensor) -> Flaw:
    if tensor.element_size() == 1:  # Few functions take 8-bit floats.
        tensor = tensor.float()
    if cmath.isfinite(tensor.sum().item()):  # This is quick, but the sum itself may overflow.
        return Flaw.NONE
    return Flaw.NAN if tensor.isnan().any() else Flaw.INF if tensor.isinf().any() else Flaw.NONE


def _of_all_shards(dtensor: Any, flaw: Flaw) -> Flaw:
    """A rank that raised alone would leave the others waiting in their next collective."""
    mesh = dtensor.device_mesh
    if mesh.get_coordinate() is None:
        return flaw
    # The shards may have been moved to the cpu, for which NCCL's groups have no backend.
    agreed = torch.full((1,), int(flaw), dtype=torch.int32, device=mesh.device_type)
    for dim, placement in enumerate(dtensor.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(
                agreed, torch.distributed.ReduceOp.MAX, mesh.get_group(dim)
            )
    return Flaw(int(agreed))
