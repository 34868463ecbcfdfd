"""`flex_attention`, which the ranks divide as they do `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._callsite import warn
from modestack._torch.disable import no_torch_function
from modestack._torch.flex_attention import blocks_of, flex_operator, leave_uncompiled
from modestack.distributed._attention.kernel import not_empty
from modestack.distributed._attention.mods import (
    as_one_block,
    mask_mod_of,
    shifted_by,
    with_buffers,
)
from modestack.distributed._attention.parts import layouts_of, moved, part
from modestack.distributed._attention.plan import Plan, plan_for, result_shape
from modestack.distributed._base.gathers import announce_gather
from modestack.distributed._base.layout import from_local
from modestack.distributed._base.transfer import move
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards

_UNFUSED = (
    "flex_attention called without a fused kernel: on DTensors it is never compiled, so each rank "
    "holds its share of the scores. scaled_dot_product_attention does not."
)


class FlexAttention(MeshMode):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        leave_uncompiled(_is_on)

    @handles_shards(flex_operator)
    def flex_attention(self, call: ms.Call) -> Any:
        operands, (score_mod, block_mask, scale, options) = call.args[:3], call.args[3:7]
        with no_torch_function():
            layouts = layouts_of(operands)
            shape = layouts and result_shape([x.shape for x in layouts], grouped=True)
            if not layouts or not shape:
                raise ValueError(
                    "flex_attention needs a query, key and value that fit each other, on one mesh. "
                    f"Their shapes are {[tuple(t.shape) for t in operands]}"
                )
            plan = plan_for(layouts, layouts[0].replicated.resized(shape), False)
            q, k, v = map(not_empty, _parts(operands, plan))
        if not q.is_cpu:
            warn(_UNFUSED, UserWarning)
        # The functions are written for indices in the whole.
        starts = [span.start if span else 0 for span in plan.work.spans[:3]]
        indices = [q.new_zeros((), dtype=torch.int32) for _ in range(4)]
        groups = plan.work.all_groups
        score_mod, for_scores = with_buffers(score_mod, [q.new_zeros(()), *indices], groups)
        mask_mod = mask_mod_of(blocks_of(block_mask), k.shape[2])
        mask_mod, for_mask = with_buffers(mask_mod, indices, ())
        block_mask = as_one_block(shifted_by(mask_mod, starts, 0), q, k)
        score_mod = shifted_by(score_mod, starts, 1)
        results = flex_operator(
            q, k, v, score_mod, block_mask, scale, options, for_scores, for_mask
        )
        return tuple(_whole(result, plan) for result in results)


def _is_on() -> bool:
    return any(isinstance(layer.mode, FlexAttention) for layer in ms.stack())


def _parts(operands: tuple[Tensor, ...], plan: Plan) -> list[Tensor]:
    pairs = zip(operands, plan.operands, strict=True)
    query, *others = (part(tensor, layout, plan.work, tensor.dtype) for tensor, layout in pairs)
    others = [
        t if x is None else x.fetch(t) for t, x in zip(others, plan.shared_heads, strict=True)
    ]
    if plan.by_rows is not None:
        what = "flex_attention with heads and a batch that the ranks cannot divide evenly"
        announce_gather(sum(t.numel() * t.itemsize for t in operands[1:]), what)
        others = list(map(move, others, plan.by_rows.fetches))
    return [query, *others]


def _whole(local: Tensor, plan: Plan) -> DTensor:
    """For the output, and for the statistics that have one number for each query."""
    work, result = (x.resized(x.shape[: local.ndim]) for x in (plan.work, plan.result))
    return from_local(moved(local[tuple(map(slice, work.local_shape))], work, result), result)
