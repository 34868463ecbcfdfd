"""A few numbers for a tensor, from which its distance to another can be estimated.

The values are dealt into 32 sums, each value with a fixed pseudo-random weight: a count sketch. It
is linear and roughly keeps the norm, so the distance between two sketches estimates the distance
between their tensors. Unlike a mean or a norm, it changes when values swap places or signs. Unlike
a hash, it allows a tolerance.

An accelerator computes it in float64, where neither autocast nor TF32 applies, and is not waited
for until the numbers are read.
"""

import array
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modestack._torch.disable import modes_disabled
from modestack._torch.reading import no_transforms

PIECE = 2**22
"""This many values at most are copied at once, which takes 32 MiB."""
_SUMS = 32
_SMALL = 2**12  # Up to this size, float64 costs the cpu next to nothing.
_BLOCK = 128  # This many summaries share an allocation on an accelerator.


class Summary(NamedTuple):
    min: float
    max: float
    sketch: Sequence[float]
    """A NaN, an infinity or a mask's value counts as a small number here."""
    device_type: str
    dtype: torch.dtype
    """Where and in what the sketch was computed."""

    def distance(
        self, other: "Summary", size: int, rtol: float, atol: float, dtypes: Sequence[torch.dtype]
    ) -> float | None:
        """About the root mean square of the difference, or None if it is within the tolerance.

        `dtypes` are those of the two tensors.
        """
        scale = math.sqrt(size)
        distance = math.dist(self.sketch, other.sketch) / scale
        ours, theirs = map(_masked_up_to, dtypes)
        ends = []
        for a, b in (self.min, other.min), (self.max, other.max):
            # Each dtype has its own value for a mask, and a score added to it may make it -inf.
            if not (a <= ours and b <= theirs):
                ends.append((a, b))
            elif ours == theirs and math.isinf(a) != math.isinf(b):
                return distance
        # One wild value moves an end, though it may be lost in the mean of a million.
        largest = max((abs(b) for _, b in ends if math.isfinite(b)), default=0)
        ends_agree = all(
            a == b or (math.isnan(a) and math.isnan(b)) or abs(a - b) <= atol + rtol * largest
            for a, b in ends
        )
        # The sums are rounded too. Equal values give equal sums only if they are added alike.
        is_alike = (self.device_type, self.dtype) == (other.device_type, other.dtype)
        if rtol or atol or not is_alike or self.dtype == torch.float64:
            epsilon = max(torch.finfo(summary.dtype).eps for summary in (self, other))
            rtol += epsilon * (2 + math.sqrt(min(size, PIECE) / _SUMS) / 2)
        # A float64 near its limit makes the sums overflow, and then only the ends are compared.
        is_far = distance > atol + rtol * math.hypot(*other.sketch) / scale
        return distance if is_far or not ends_agree else None


class Pending(NamedTuple):
    """A summary on an accelerator, which may have yet to compute it."""

    block: Tensor
    row: int


class Summaries:
    def __init__(self) -> None:
        self._free: dict[torch.device, tuple[Tensor, Iterator[int]]] = {}

    def add(self, values: Tensor, size: int) -> Summary | Pending:
        """`values` is what `readable` gave, has elements, and is read under the same guards."""
        is_cpu = values.is_cpu
        # On the cpu, the copy to float64 would take longer than the rest. There we can also look
        # at the values, to see whether their sums fit in float32.
        if is_cpu and values.dtype is torch.float32 and _SMALL < size <= PIECE and _is_mv_exact():
            values = values.contiguous()
            low, high = values.aminmax()
            least, most = low.item(), high.item()
            if least > -1e30 and most < 1e30 and max(most, -least) > 1e-30:
                sums = array.array("d", _sketch(values, size).tolist())
                return Summary(least, most, sums, "cpu", torch.float32)
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        low, high, sketch = _summarise(values)
        if is_cpu:
            sums = array.array("d", sketch.tolist())
            return Summary(low.item(), high.item(), sums, "cpu", sketch.dtype)
        pending = self._next_on(values.device)
        torch.cat([low[None], high[None], sketch], out=pending.block[pending.row])
        return pending

    def _next_on(self, device: torch.device) -> Pending:
        if device in self._free:
            block, rows = self._free[device]
            if (row := next(rows, None)) is not None:
                return Pending(block, row)
        with torch.inference_mode(False):  # It may be written after that mode has ended.
            block = torch.empty(_BLOCK, 2 + _SUMS, dtype=_widest(device), device=device)
        self._free[device] = block, iter(range(1, _BLOCK))
        return Pending(block, 0)


def read(pending: Sequence[Pending]) -> list[Summary]:
    """This waits for each device, on all its streams, since a call may have run on any."""
    blocks = {id(block): block for block, _ in pending}
    found = []
    with modes_disabled(), no_transforms():
        for device in {block.device for block in blocks.values()}:
            torch.accelerator.synchronize(device)
        numbers = {key: block.tolist() for key, block in blocks.items()}
        for block, row in pending:
            low, high, *sums = numbers[id(block)][row]
            found.append(Summary(low, high, array.array("d", sums), block.device.type, block.dtype))
    return found


def _summarise(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The minimum, the maximum and the sketch."""
    size, dtype = values.numel(), _widest(values.device)
    if size > PIECE:
        parts = zip(*map(_summarise, _pieces(values)), strict=True)
        lows, highs, sketches = (torch.stack(part) for part in parts)
        # Each piece has the same weights, so a plain sum would miss two that swap places.
        return lows.amin(), highs.amax(), _weights(values.device, dtype, len(sketches)) @ sketches
    wide = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
    low, high = wide.aminmax()
    limit = _masked_up_to(values.dtype)
    if values.is_cpu and limit < low.item() and high.item() < math.inf:  # Looking is free here.
        return low, high, _sketch(wide, size)
    # A mask must hide neither the values beside it nor its own shape.
    wide.nan_to_num_(nan=math.pi, posinf=math.e, neginf=-math.e)
    if limit > -math.inf:
        torch.threshold_(wide, limit, -math.e)
    return low, high, _sketch(wide, size)


@functools.cache
def _masked_up_to(dtype: torch.dtype) -> float:
    """Transformers mask with a dtype's least value, and then add scores to it."""
    return (
        0.99 * torch.finfo(dtype).min
        if dtype.is_floating_point and dtype.itemsize > 1
        else -math.inf
    )


def _is_mv_exact() -> bool:
    """`set_float32_matmul_precision` lets the cpu multiply in fewer bits too."""
    backend: Any = torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _sketch(values: Tensor, size: int) -> Tensor:
    """`values` must be contiguous."""
    rows, rest = divmod(size, _SUMS)
    weights = _weights(values.device, values.dtype, rows)
    sums = values.as_strided((_SUMS, rows), (1, _SUMS)).mv(weights)
    if rest:
        sums[:rest] += values.view(-1)[-rest:]
    return sums


def _pieces(values: Tensor) -> Iterator[Tensor]:
    """Views of at most `PIECE` values, which depend on the shape and not on the strides."""
    if values.numel() <= PIECE:
        yield values
    else:
        rows = PIECE // (values.numel() // len(values))
        for part in values.split(rows) if rows else values.unbind():
            yield from _pieces(part)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@functools.lru_cache(maxsize=256)
def _weights(device: torch.device, dtype: torch.dtype, count: int) -> Tensor:
    return _all_weights(device, dtype)[:count]


@functools.cache
def _all_weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Of either sign, and 0.5 to 1.5 in size. Integer arithmetic gives each device the same."""
    with torch.inference_mode(False):
        hashed = torch.arange(PIECE // _SUMS, device=device)
        for factor in (48271, 69621, 16807):
            hashed = (hashed * hashed + hashed * factor + factor) % (2**31 - 1)
        return ((hashed // 2 % 2**16).to(dtype) / 2**16 + 0.5) * (hashed % 2 * 2 - 1)
