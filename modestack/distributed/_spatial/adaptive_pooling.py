"""Adaptive pooling that leaves more than one output along a sharded dim."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack.distributed._base.layout import Layout
from modestack.distributed._spatial.geometry import planned, sample
from modestack.distributed._spatial.resampling import Resampling, bins


def adaptive_average(call: ms.Call, size: Sequence[int]) -> DTensor:
    """`size` is the output size, with a positive number for each spatial dim."""
    x = call["input"]
    return planned(_plan, call, Layout.of(x).simple, [x], "avg", tuple(size)).combine(x)


def adaptive_max(call: ms.Call, size: Sequence[int]) -> tuple[DTensor, DTensor]:
    """The maxima and their indices."""
    x = call["input"]
    return planned(_plan, call, Layout.of(x).simple, [x], "max", tuple(size)).greatest(x)


def _plan(call: ms.Call, layout: Layout, kind: str, size: tuple[int, ...]) -> Resampling:
    count = len(size)
    pool = getattr(F, f"adaptive_{kind}_pool{count}d")
    like = pool(sample(call["input"], layout, count), 2)
    taps = [bins(*sizes, like.dtype) for sizes in zip(layout.shape[-count:], size, strict=True)]
    return Resampling(layout, (*layout.shape[:-count], *size), taps, like)
