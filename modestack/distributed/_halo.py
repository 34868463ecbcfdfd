"""`halo`: the exchange, for a stencil of the user's own."""

import operator
from functools import lru_cache

from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import compiler_disable
from modestack.distributed._base.layout import Layout, to_local
from modestack.distributed._base.node_order import keep_ranks_in_order
from modestack.distributed._shard import wrap_dim
from modestack.distributed._spatial.halo_exchange import Exchange, fetch


@compiler_disable
@without_torch_function
def halo(dtensor: DTensor, dim: int, before: int, after: int) -> Tensor:
    """This rank's shard as a regular tensor, widened along `dim` by its neighbours' edges.

    The result is always `before + after` longer than the shard: beyond the ends of the whole
    tensor it holds zeros. A halo may be wider than a shard. Gradients, of any order, return to
    the ranks that own the elements. Every rank must make the same call, and use its result.
    """
    if not isinstance(dtensor, DTensor):
        raise TypeError(f"halo takes a DTensor, not {type(dtensor).__name__}")
    before, after = operator.index(before), operator.index(after)
    if before < 0 or after < 0:
        raise ValueError(f"a halo's widths cannot be negative: got {before} and {after}")
    keep_ranks_in_order()
    layout = Layout.of(dtensor).simple
    exchange, window = _plan(layout, wrap_dim(dim, len(layout.shape)), before, after)
    return fetch(to_local(dtensor, layout), exchange, window)


@lru_cache(maxsize=1024)
def _plan(layout: Layout, dim: int, before: int, after: int) -> tuple[Exchange, range]:
    axis = layout.axis(dim)
    windows = [range(span.start - before, span.stop + after) for span in axis.spans]
    return Exchange(dim, axis, windows), windows[axis.me]
