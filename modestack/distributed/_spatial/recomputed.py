"""A cheap stencil that keeps only the shard and its halos for backward, and is run again there.

torch's pooling saves its input. That would be the window, a copy of a shard that the operator
before has often saved already.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor
from typing_extensions import override

from modestack._torch.autograd import Function
from modestack._torch.disable import without_torch_function
from modestack.distributed._base.recompute import recording
from modestack.distributed._spatial.halo_exchange import Exchange, fetch, give_back
from modestack.distributed._spatial.stencil import Stencil

_Op = Callable[[Tensor], Tensor]


@without_torch_function
def run_twice(stencil: Stencil, op: _Op, local: Tensor) -> DTensor:
    """As `stencil.run`, for an `op` that has no other operands and draws no random numbers."""
    last = stencil.cuts[-1] if stencil.cuts else None
    # The window of an empty shard of the channels has other dims. Its peers' shards are empty too.
    if last is None or last.exchange is None or not local.shape[stencil.leading - 1]:
        return stencil.run(op, local)
    # Autocast does not reach a backward of ours.
    local = stencil.window(local.to(stencil.dtype), stencil.cuts[:-1])
    return stencil.crop(_Recomputed.apply(local, op, last.exchange, last.window), stencil.cuts)


class _Recomputed(Function):
    @staticmethod
    @override
    def forward(ctx: Any, local: Tensor, op: _Op, exchange: Exchange, window: range) -> Tensor:
        halos = exchange.start(local)()
        ctx.op, ctx.exchange, ctx.window = op, exchange, window
        ctx.save_for_backward(local, *halos)
        return op(exchange.assemble(window, local, halos))

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local, *halos = ctx.saved_tensors
        if recorded := torch.is_grad_enabled():  # Saved halos have no history.
            x = fetch(local, ctx.exchange, ctx.window)
        else:
            x = ctx.exchange.assemble(ctx.window, local, halos).requires_grad_()
        with recording(local.device):
            out = get_gradient_edge(ctx.op(x))
        (grad,) = torch.autograd.grad([out], x, [grad], create_graph=recorded)
        del x, out
        return give_back(grad, ctx.exchange, ctx.window), None, None, None
