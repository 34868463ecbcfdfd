"""`nn.MultiheadAttention`, which reaches a mode as one call that hides all the others."""

from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from typing_extensions import override

import modestack as ms
from modestack._torch.attention import is_padded_on_the_right
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import compiler_disable
from modestack.distributed._attention.kernel import not_empty
from modestack.distributed._attention.parts import divided, division_of, layouts_of, part
from modestack.distributed._base.gathers import allowing_gathers
from modestack.distributed._base.grad_sync import replicated
from modestack.distributed._base.layout import (
    Layout,
    as_regular,
    from_local,
    layout_on,
    placed_as,
)
from modestack.distributed._fallback.rng import common_stream
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import is_replicated

_BATCH = -2  # in (sequence, batch, features), and in the padding mask's (batch, sequence)
_BATCHED = ("query", "key", "value", "key_padding_mask")
_SHARED = (
    *("in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias", "attn_mask"),
    *("q_proj_weight", "k_proj_weight", "v_proj_weight", "bias_k", "bias_v"),
)


class MultiHeadAttention(MeshMode):
    @handles_shards(F.multi_head_attention_forward)
    def multi_head_attention(self, call: ms.Call) -> Any:
        if (work := _divided_by_batch(call)) is not None:
            return _on_samples(call, work)
        with _Inside(self):
            out, weights = call.proceed()
        # The body merges the sequence with the batch, and parting them may shard the other one.
        query = call["query"]
        if isinstance(query, DTensor) and isinstance(out, DTensor):
            given = Layout.of(out)
            wanted = given.placed(Layout.of(query).simple.placements)
            if wanted is not given and wanted.dividing == given.dividing:
                out = placed_as(out, wanted)
        return out, weights

    @handles_shards(is_padded_on_the_right)
    def check_padding(self, call: ms.Call) -> Any:
        """`nn.TransformerEncoder` asks this in eval mode. Of its input, only the shape is read."""
        source, mask = call["t"], call["mask"]
        with allowing_gathers():
            mask = as_regular(mask)
        return call.func(mask.new_empty(()).expand(source.shape), mask)


class _Inside(ms.Mode):
    """Shows a block the calls in the function's body."""

    descend = True

    def __init__(self, block: MeshMode) -> None:
        super().__init__()
        self.block = block

    @override
    @compiler_disable
    def fallback(self, call: ms.Call) -> Any:
        is_outer = call.func is F.multi_head_attention_forward
        with nullcontext() if is_outer else self.block._on_again():
            return call.proceed()


def _divided_by_batch(call: ms.Call) -> Layout | None:
    """The query's layout, if only the batch is sharded and every operand can follow it.

    The body folds the batch into the sequence, for which the shards would have to move.
    """
    batched = [call[name] for name in _BATCHED if call[name] is not None]
    mask = call["attn_mask"]
    if call["static_k"] is not None or call["static_v"] is not None:
        return None
    if not is_replicated(*(call[name] for name in _SHARED)) or is_replicated(call["query"]):
        return None
    if (layouts := layouts_of(batched)) is None or (mask is not None and mask.ndim != 2):
        return None
    query = layouts[0]
    fits = all(
        len(layout.shape) == ndim
        and layout.shape[_BATCH] == query.shape[_BATCH]
        and all(
            dim in (None, own)
            for dim, own in zip(division_of(layout), division_of(query), strict=True)
        )
        for layout, ndim in zip(layouts, (3, 3, 3, 2), strict=False)
    )
    return query if fits and query.sharded_dims == (1,) else None


def _on_samples(call: ms.Call, work: Layout) -> tuple[Tensor, Tensor | None]:
    batched = {name: call[name] for name in _BATCHED if call[name] is not None}
    # torch projects in one product if the query, key and value are the same tensor.
    tensors = list({id(tensor): tensor for tensor in batched.values()}.values())
    with no_torch_function():
        parts = {
            id(t): not_empty(
                part(t, divided(layout_on(work.mesh, t), division_of(work)), work, t.dtype)
            )
            for t in tensors
        }
    changes = {name: parts[id(tensor)] for name, tensor in batched.items()}
    shared = replicated(work.all_groups, *(call[name] for name in _SHARED))
    draws = common_stream(work.mesh, work.placements, changes["query"].device, None)
    with draws if call["training"] and call["dropout_p"] else nullcontext():
        out, weights = call.proceed(**changes, **dict(zip(_SHARED, shared, strict=True)))
    samples, batch = len(work.spans[1]), work.shape[1]
    result = work.resized((len(out), batch, out.shape[2]), range(3))
    out = from_local(out[:, :samples], result)
    if weights is None:
        return out, None
    division = [dim and -weights.ndim for dim in division_of(work)]
    layout = divided(work.resized((batch, *weights.shape[1:]), range(weights.ndim)), division)
    return out, from_local(weights[:samples], layout)
