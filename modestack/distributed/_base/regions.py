"""Copying a region of one DTensor to a region of another, however each is placed."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from modestack.distributed._base.transfer import Block, Box, Transfer, shifted

if TYPE_CHECKING:
    from modestack.distributed._base.layout import Layout


def everything(layout: Layout) -> Box:
    return tuple(map(range, layout.shape))


@lru_cache(maxsize=4096)
def between(
    source: Layout, target: Layout, read: Box | None = None, written: Box | None = None
) -> Transfer:
    """The transfer for `target[written] = source[read]`. Either may have steps, or be left out.

    Replicas of the source send nothing to each other.
    """
    read, written = read or everything(source), written or everything(target)
    # A dim that both sides divide alike needs no message, which on a mesh of several dims often
    # leaves the ranks of one group.
    crossing = [
        dim
        for dim in source.sharded_dims
        if (source.shape[dim], source.mesh_dims(dim), read[dim])
        != (target.shape[dim], target.mesh_dims(dim), written[dim])
    ]
    peers, coordinates = source.peers(source.mesh_dims(*crossing))
    held = [[block_of(read, source.spans_at(at))] for at in coordinates]
    wanted = [[block_of(written, target.spans_at(at))] for at in coordinates]
    return Transfer(peers, held, wanted, (source.local_shape, target.local_shape))


def block_of(region: Box, spans: Box) -> Block:
    """What a rank with these `spans` has of a region, numbered from the region's own start."""
    box, at = [], []
    for indices, span in zip(region, spans, strict=True):
        first, stop = (
            len(range(indices.start, min(end, indices.stop), indices.step))
            for end in (span.start, span.stop)
        )
        box.append(range(first, stop))
        at.append(shifted(indices[first:stop], -span.start))
    return Block(tuple(box), tuple(at))
