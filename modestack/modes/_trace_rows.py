"""The rows of a `Trace`: what they hold, how they are made, and how two compare."""

import inspect
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import modestack as ms
from modestack._torch.disable import no_torch_dispatch
from modestack._torch.has_values import jit_tracing
from modestack._torch.reading import is_plain, no_transforms, readable
from modestack._torch.subclasses import is_dtensor
from modestack._torch.tensor_state import write_count
from modestack.modes._results import written
from modestack.modes._summaries import PIECE, Pending, Summaries, Summary

# These keep the values and their order, if they keep the dtype.
_SAME_VALUES = frozenset(
    ("clone", "contiguous", "detach", "flatten", "reshape", "squeeze", "unsqueeze", "view")
)


class Row(NamedTuple):
    """One tensor that a call gave. A call that gave several has a row for each."""

    address: str
    site: str
    shape: tuple[int, ...] | None
    """It is None for a nested tensor, a lazy parameter, and where a tracer makes sizes symbolic."""
    dtype: torch.dtype
    part: Hashable
    """Which part of the tensor was read, such as a DTensor's shard. It is None for all of it."""
    size: int
    """How many values were read."""
    summary: Summary | Pending | None


class _Latest(NamedTuple):
    """A weak reference to the tensor itself would make `torch.utils.swap_tensors` refuse it."""

    id: int
    storage: "weakref.ref[torch.UntypedStorage]"
    writes: int | None
    row: Row


class RowMaker:
    """Use it under `no_torch_function`."""

    def __init__(self) -> None:
        self._summaries = Summaries()
        self._latest: _Latest | None = None

    def forget(self) -> None:
        """While the mode is off, anything may write into the latest result."""
        self._latest = None

    def row(self, call: ms.Call, address: str, site: str, tensor: Tensor) -> Row:
        latest, self._latest = self._latest, None
        if not is_plain(tensor):
            return self._unusual_row(address, site, tensor)
        size, dtype = tensor.numel(), tensor.dtype
        source = call.args[0] if call.args else None
        # A third of a transformer's calls only reshape the latest result, and share its summary.
        is_same = tensor is source or call.name in _SAME_VALUES
        if is_same and latest and latest.id == id(source) and _is_unchanged(call, tensor, latest):
            summary = latest.row.summary
        else:
            summary = self._summary(tensor.detach(), size)
        row = Row(address, site, tuple(tensor.shape), dtype, None, size, summary)
        # What a factory makes may next be filled by a kernel that no mode sees, such as Triton's.
        if isinstance(source, Tensor) and ":new" not in address and "_like[" not in address:
            storage = weakref.ref(tensor.untyped_storage())
            self._latest = _Latest(id(tensor), storage, write_count(tensor), row)
        return row

    def _unusual_row(self, address: str, site: str, tensor: Tensor) -> Row:
        size, part, summary = 0, None, None
        with no_transforms():
            if (values := readable(tensor)) is not None:
                size, part = values.numel(), _part(tensor, values)
                with no_torch_dispatch():
                    summary = self._summary(values, size)
        return Row(address, site, _shape(tensor), tensor.dtype, part, size, summary)

    def _summary(self, values: Tensor, size: int) -> Summary | Pending | None:
        try:
            return self._summaries.add(values, size) if size else None
        except NotImplementedError:  # Torch cannot convert a uint4 and the like.
            return None


def _is_unchanged(call: ms.Call, tensor: Tensor, latest: _Latest) -> bool:
    source = call.args[0]
    if type(source) is not Tensor or source.layout is not torch.strided:
        return False
    # An id may be reused. The sketch of a tensor in several pieces depends on its shape.
    if source.untyped_storage() is not latest.storage() or latest.row.size > PIECE:
        return False
    if write_count(source) != latest.writes:  # Backward, for one, writes unseen.
        return False
    if tensor is source:  # A library's operator may write, whatever its name is.
        return written(call) is None and inspect.isroutine(call.func)
    return tensor.dtype == latest.row.dtype


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    # `torch.jit.trace` would make the sizes tensors of its graph.
    if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) or jit_tracing():
        return None
    # A symbolic size does not pickle, and `int` would make the tracer specialise on it.
    shape = tuple(tensor.shape)
    return shape if all(type(size) is int for size in shape) else None


def _part(tensor: Any, values: Tensor) -> Hashable:
    """Gathering a DTensor would cost memory, and hang unless every rank had a `Trace`."""
    if is_dtensor(tensor) and not all(place.is_replicate() for place in tensor.placements):
        return str((tensor.placements, tensor.device_mesh.get_coordinate(), tuple(values.shape)))
    return None if tensor.layout is torch.strided else str(tensor.layout)


@dataclass(frozen=True)
class Difference:
    """The first call at which two runs part: its `address` and `site`, and the `reason`.

    `run` is how many times the address had come up before, as in each step of `generate`.
    """

    address: str
    site: str
    reason: str
    run: int

    @override
    def __str__(self) -> str:
        again = f" (run {self.run} of it)" if self.run else ""
        return f"{self.address}{again}, at {self.site}: {self.reason}"


def can_compare(ours: Row, theirs: Row) -> bool:
    """Whether the values of two rows can be compared, or there were none to compare."""
    if ours.summary is None or theirs.summary is None:
        return ours.summary is theirs.summary
    return ours.part == theirs.part


def contrast(ours: Row, theirs: Row, rtol: float, atol: float, dtypes: bool) -> str | None:
    """How two rows differ, if they do. Their summaries must have been read."""
    if ours.address != theirs.address:
        return f"the other run has {theirs.address} here, at {theirs.site}"
    if ours.shape != theirs.shape:
        return f"the shape is {ours.shape}, and in the other run {theirs.shape}"
    if dtypes and ours.dtype != theirs.dtype:
        return f"the dtype is {ours.dtype}, and in the other run {theirs.dtype}"
    a, b = ours.summary, theirs.summary
    if not (isinstance(a, Summary) and isinstance(b, Summary) and can_compare(ours, theirs)):
        return None
    if not any(row.dtype.is_floating_point or row.dtype.is_complex for row in (ours, theirs)):
        rtol = atol = 0  # Token 20001 is not close to token 20000.
    distance = a.distance(b, ours.size, rtol, atol, (ours.dtype, theirs.dtype))
    if distance is None:
        return None
    return (
        f"the values differ by about {distance:.2g} in root mean square. They run from "
        f"{a.min:.7g} to {a.max:.7g}, and in the other run from {b.min:.7g} to {b.max:.7g}"
    )
