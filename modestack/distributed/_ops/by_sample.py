"""Functions that treat each sample alone, but whose insides DTensor cannot run on a sharded batch.

`stft` cuts its frames by address. A recurrent cell adds in place to the product of its state, which
is a regular tensor of zeros unless the user gave one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

import modestack as ms
from modestack._torch import dtensor
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.gathers import allowing_gathers, announce_gather, whole_bytes
from modestack.distributed._base.grad_sync import replicated
from modestack.distributed._base.layout import (
    Layout,
    as_regular,
    as_replicated,
    from_local,
    to_local,
)
from modestack.distributed._fallback.plan_costs import is_spread
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import is_replicated, simple_layout


class BySample(MeshMode):
    @handles_shards(torch.stft, torch.istft)
    def transform(self, call: ms.Call) -> Any:
        signal = call["input"]
        batched = signal.ndim == (2 if call.name == "stft" else 3)
        result = _by_sample(call, [(signal, 0)], [0]) if batched else NotImplemented
        return _gathered(call) if result is NotImplemented else result

    @handles_shards(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)
    def cell(self, call: ms.Call) -> Any:
        return _by_sample(call, [(t, 0) for t in leaves((call["input"], call["hx"]))], [0, 0])

    @handles_shards(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
    def recurrent(self, call: ms.Call) -> Any:
        # A packed sequence has no batch dim, and only the fallback seeds dropout.
        if call["input"] is None or (call["dropout"] and call["train"]):
            return NotImplemented
        dim = 0 if call["batch_first"] else 1
        states = [(state, 1) for state in leaves(call["hx"])]
        return _by_sample(call, [(call["input"], dim), *states], [dim, 1, 1])


def _by_sample(
    call: ms.Call, batches: Sequence[tuple[Tensor, int]], result_dims: Sequence[int]
) -> Any:
    """Each of `batches` has its samples along a dim. The other tensors are used whole."""
    sharded = [(simple_layout(t), dim) for t, dim in batches if not is_replicated(t)]
    if not sharded or any(layout is None or layout.sharded_dims != (d,) for layout, d in sharded):
        return NotImplemented
    leader, along = sharded[0]
    assert leader is not None
    dims, size = {id(tensor): dim for tensor, dim in batches}, leader.shape[along]
    shared = [t for t in leaves((call.args, call.kwargs)) if id(t) not in dims]
    if any(t.ndim <= dim or t.shape[dim] != size for t, dim in batches) or not size:
        return NotImplemented

    def layout_for(shape: Sequence[int], dim: int, order: Sequence[int] | None = None) -> Layout:
        placements = [Shard(dim) if p.is_shard() else Replicate() for p in leader.placements]
        return Layout.get(leader.mesh, placements, shape, order)

    # Kernels refuse an empty batch, so a rank with no sample computes on one of zeros.
    is_empty = not leader.local_shape[along]
    parameters = iter(replicated(leader.all_groups, *shared))

    def part(tensor: Tensor) -> Tensor:
        if (dim := dims.get(id(tensor))) is None:
            return next(parameters)  # type: ignore[no-any-return]
        local = to_local(tensor, layout_for(tensor.shape, dim))
        return torch.cat([local, local.sum(dim, keepdim=True)], dim) if is_empty else local

    def joined(local: Tensor, dim: int) -> DTensor:
        shape = [size if d == dim else n for d, n in enumerate(local.shape)]
        return from_local(local.narrow(dim, 0, 0) if is_empty else local, layout_for(shape, dim))

    call.args, call.kwargs = replaced((call.args, call.kwargs), part)
    remaining = iter(result_dims)
    return replaced(call.proceed(), lambda local: joined(local, next(remaining)))


def _gathered(call: ms.Call) -> Any:
    """The fallback cannot do this, since it sees only the operators inside."""
    tensors = leaves((call.args, call.kwargs), DTensor)
    if spread := list(filter(is_spread, map(dtensor.spec_of, tensors))):
        announce_gather(whole_bytes(*spread), has_rule=False)
    with allowing_gathers():
        call.args, call.kwargs = replaced((call.args, call.kwargs), as_regular)
    return as_replicated(call.proceed(), tensors[0].device_mesh)
