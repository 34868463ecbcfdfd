"""The memory that a tensor covers, and which tensors share any of it."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import count
from math import gcd
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from modestack._torch.data_access import identity, inner_tensors
from modestack._torch.subclasses import is_wrapper

# Past this many steps we say that two regions overlap, since a needless wait is harmless.
_EFFORT = 1000
_EVERYTHING = 1 << 62

_T = TypeVar("_T")


class Region(NamedTuple):
    """The bytes `first + sum(stride * i)`, where each `i` runs from 0 to its `steps`."""

    space: Hashable
    first: int
    last: int
    dims: tuple[tuple[int, int], ...]  # (stride, steps), starting with a run of adjacent bytes
    period: int = 0  # the greatest common divisor of the other strides

    def overlaps(self, other: "Region") -> bool:
        if self.last < other.first or other.last < self.first or self.space != other.space:
            return False
        # The columns of a matrix lie among each other, each at its own place in the row.
        if period := gcd(self.period, other.period):
            ahead = (other.first - self.first) % period
            if self.dims[0][1] < ahead < period - other.dims[0][1]:
                return False
        # Walking up from our first byte and down from its last, can the two meet?
        steps: Counter[int] = Counter()
        for stride, number in self.dims + other.dims:
            steps[stride] += number
        return _can_sum(sorted(steps.items(), reverse=True), other.last - self.first)


class RegionIndex(Generic[_T]):
    """Values filed under regions, so that a search looks only at those nearby.

    Regions of about the same extent share a list that is sorted by their first byte. One that
    overlaps a given region starts at most that extent before it.
    """

    def __init__(self) -> None:
        self._lists: dict[tuple[Hashable, int], list[tuple[int, int, Region, _T]]] = {}
        self._places: dict[_T, list[tuple[tuple[Hashable, int], int, int]]] = {}
        self._numbers = count()  # They break ties, so that regions are never compared.

    def add(self, value: _T, found: Iterable[Region]) -> None:
        for region in found:
            key = region.space, 1 << (region.last - region.first).bit_length()
            number = next(self._numbers)
            insort(self._lists.setdefault(key, []), (region.first, number, region, value))
            self._places.setdefault(value, []).append((key, region.first, number))

    def remove(self, value: _T) -> None:
        for key, first, number in self._places.pop(value, ()):
            items = self._lists[key]
            del items[bisect_left(items, (first, number))]
            if not items:
                del self._lists[key]

    def overlapping(self, found: Iterable[Region]) -> Iterator[_T]:
        for region in found:
            for (space, extent), items in self._lists.items():
                if space == region.space:
                    start = bisect_left(items, (region.first - extent,))
                    nearby = items[start : bisect_left(items, (region.last + 1,))]
                    yield from (value for _, _, other, value in nearby if region.overlaps(other))


def _can_sum(dims: list[tuple[int, int]], total: int) -> bool:
    """Whether some number of steps along each of `dims`, the longest first, adds up to `total`."""
    furthest = [sum(stride * steps for stride, steps in dims[i:]) for i in range(len(dims) + 1)]
    unit = [gcd(*(stride for stride, _ in dims[i:])) for i in range(len(dims))]
    todo, effort = [(0, total)], 0
    while todo:
        index, left = todo.pop()
        if left == 0:
            return True
        if index < len(dims) and left % unit[index] == 0:
            stride, steps = dims[index]
            fewest = max(0, -((furthest[index + 1] - left) // stride))
            choices = range(fewest, min(steps, left // stride) + 1)
            effort += len(choices)
            if effort > _EFFORT:
                return True
            todo += [(index + 1, left - stride * number) for number in choices]
    return False


def _span(space: Hashable, first: int, size: int) -> Region:
    return Region(space, first, first + size - 1, ((1, size - 1),))


def regions(tensors: Iterable[Tensor], whole_storage: bool = False) -> list[Region]:
    """What the tensors cover. Call it with torch functions off, or modes will see it asking."""
    found: list[Region] = []
    for tensor in tensors:
        inner = inner_tensors(tensor)
        if inner:
            found += regions(inner, whole_storage)
        if tensor.layout is not torch.strided:  # A sparse result replaces the parts.
            found.append(_span(("tensor", identity(tensor)), 0, 1))
        elif not inner:
            found.append(_strided(tensor, whole_storage))
    return [region for region in found if region.first <= region.last]


def _strided(tensor: Tensor, whole_storage: bool) -> Region:
    storage = tensor.untyped_storage()
    # Real memory goes by address, because two storages may share it.
    real = not (is_wrapper(tensor) or tensor.is_meta)
    space = tensor.device if real else ("storage", identity(storage))
    start = storage.data_ptr() if real else 0
    if whole_storage or tensor.is_nested:
        return _span(space, start, storage.nbytes() if real else _EVERYTHING)
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    if not real and any(type(n) is not int for n in (*shape, *strides, offset)):  # symbolic
        return _span(space, 0, _EVERYTHING)
    if 0 in shape:
        return _span(space, 0, 0)
    size = tensor.element_size()
    first = start + int(offset) * size
    if tensor.is_contiguous():
        return _span(space, first, tensor.numel() * size)
    dims = [(1, size - 1)]
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if dims[-1][0] * (dims[-1][1] + 1) == stride * size:  # It carries on from the last.
            dims[-1] = dims[-1][0], (dims[-1][1] + 1) * length - 1
        elif stride and length > 1:
            dims.append((stride * size, length - 1))
    last = first + sum(stride * steps for stride, steps in dims)
    return Region(space, first, last, tuple(dims), gcd(*(stride for stride, _ in dims[1:])))
