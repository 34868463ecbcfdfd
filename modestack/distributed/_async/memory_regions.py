"""The memory that a tensor covers, and whether two tensors share any of it."""

from collections import Counter
from collections.abc import Hashable, Iterable
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from modestack._torch.data_access import identity, inner_tensors, is_wrapper

# Past this many steps we say that two regions overlap, since a needless wait is harmless.
_EFFORT = 1000
_EVERYTHING = 1 << 62


class Region(NamedTuple):
    """The bytes `first + sum(stride * i)`, where each `i` runs from 0 to its `steps`."""

    space: Hashable
    first: int
    last: int
    dims: tuple[tuple[int, int], ...]  # (stride, steps)

    def overlaps(self, other: "Region") -> bool:
        if self.last < other.first or other.last < self.first or self.space != other.space:
            return False
        # Walking up from our first byte and down from its last, can the two meet?
        steps: Counter[int] = Counter()
        for stride, count in self.dims + other.dims:
            steps[stride] += count
        return _can_sum(sorted(steps.items(), reverse=True), other.last - self.first)


def _can_sum(dims: list[tuple[int, int]], total: int) -> bool:
    """Whether some number of steps along each of `dims`, the longest first, adds up to `total`."""
    reach = [sum(stride * steps for stride, steps in dims[i:]) for i in range(len(dims) + 1)]
    unit = [gcd(*(stride for stride, _ in dims[i:])) for i in range(len(dims))]
    todo, effort = [(0, total)], 0
    while todo:
        index, left = todo.pop()
        if left == 0:
            return True
        if index < len(dims) and left % unit[index] == 0:
            stride, steps = dims[index]
            fewest = max(0, -((reach[index + 1] - left) // stride))
            choices = range(fewest, min(steps, left // stride) + 1)
            effort += len(choices)
            if effort > _EFFORT:
                return True
            todo += [(index + 1, left - stride * count) for count in choices]
    return False


def _span(space: Hashable, first: int, size: int) -> Region:
    return Region(space, first, first + size - 1, ((1, size - 1),))


def regions(tensors: Iterable[Tensor], whole_storage: bool = False) -> list[Region]:
    """What the tensors cover. Call it with torch functions off, or modes will see it asking."""
    found = []
    for tensor in tensors:
        inner = inner_tensors(tensor)
        found += regions(inner, whole_storage)
        if tensor.layout is not torch.strided:  # a sparse result replaces the parts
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
    dims = [(1, size - 1)]
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if dims[-1][0] * (dims[-1][1] + 1) == stride * size:  # it carries on from the last one
            dims[-1] = dims[-1][0], (dims[-1][1] + 1) * length - 1
        elif stride and length > 1:
            dims.append((stride * size, length - 1))
    first = start + int(offset) * size
    return Region(space, first, first + sum(s * n for s, n in dims), tuple(dims))
