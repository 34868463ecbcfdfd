"""`halo`: the exchange, for a stencil of the user's own."""

import operator
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.autograd import next_node_number
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import compiler_disable
from modestack.distributed._base.backward_pass import watch_backward_passes
from modestack.distributed._base.layout import Layout, to_local
from modestack.distributed._base.origin import Origin, attributed_to, label_nodes
from modestack.distributed._base.rank_checks import check_distributed
from modestack.distributed._ops.mesh_mode import MeshMode
from modestack.distributed._shard import wrap_dim
from modestack.distributed._spatial.halo_exchange import Exchange, fetch, mirrored

_MODES = ("constant", "circular", "reflect", "replicate")


@compiler_disable
@without_torch_function
def halo(dtensor: DTensor, dim: int, before: int, after: int, mode: str = "constant") -> Tensor:
    """This rank's shard as a regular tensor, widened along `dim` by its neighbours' edges.

    The result is always `before + after` longer than the shard. Beyond the ends of the whole
    tensor it holds what `F.pad` gives in this `mode`: zeros, or for "circular" the other end, for
    "reflect" a mirror image and for "replicate" the last element again. A halo may be wider than a
    shard. Gradients, of any order, return to the ranks that own the elements. Every rank must make
    the same call, and use its result.
    """
    if not isinstance(dtensor, DTensor):
        raise TypeError(f"halo takes a DTensor, not {type(dtensor).__name__}")
    before, after = operator.index(before), operator.index(after)
    if before < 0 or after < 0:
        raise ValueError(f"a halo's widths cannot be negative: got {before} and {after}")
    if mode not in _MODES:
        raise ValueError(f"a halo's mode is one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if (block := ms.find(MeshMode)) is not None and block.check:
        check_distributed(dtensor, "The DTensor given to halo")
    layout = Layout.of(dtensor).simple
    dim = wrap_dim(dim, len(layout.shape))
    size, width = layout.shape[dim], max(before, after)
    least = {"constant": 0, "circular": width, "reflect": width + 1, "replicate": 1}[mode]
    if width and size < least:
        raise ValueError(f"a {mode} halo of width {width} is too wide for a dim of size {size}")
    watch_backward_passes()
    exchange, fetched = _plan(layout, dim, before, after, mode)
    first_node = next_node_number()
    with attributed_to(origin := Origin("halo")):
        values = fetch(to_local(dtensor, layout), exchange, fetched)
    label_nodes([values], first_node, origin)
    if mode in ("constant", "circular"):
        return values
    span = layout.spans[dim]
    # Made on the device, since a copy to it would wait for it.
    index = torch.arange(span.start - before, span.stop + after, device=values.device)
    nearest = index.clamp(0, size - 1)
    sources = 2 * nearest - index if mode == "reflect" else nearest
    return values.index_select(dim, sources - fetched.start)


@lru_cache(maxsize=1024)
def _plan(layout: Layout, dim: int, before: int, after: int, mode: str) -> tuple[Exchange, range]:
    axis = layout.axis(dim)
    windows = [range(span.start - before, span.stop + after) for span in axis.spans]
    if mode in ("reflect", "replicate"):
        windows = [mirrored(window, layout.shape[dim], mode == "reflect") for window in windows]
    return Exchange(dim, axis, windows, wraps=mode == "circular"), windows[axis.me]
