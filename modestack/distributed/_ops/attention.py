"""`scaled_dot_product_attention`, with any dim of any operand sharded."""

import weakref
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.bias import CausalBias, CausalVariant

import modestack as ms
from modestack._torch.attention import enabled_backends
from modestack._torch.disable import without_torch_function
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack._torch.tensor_state import write_count
from modestack.distributed._attention.kernel import Options, attend, drawing_from, generator_state
from modestack.distributed._attention.parts import layouts_of, mask_part, moved, part
from modestack.distributed._attention.plan import HEADS, Plan, plan_for, result_shape
from modestack.distributed._base.layout import Layout, dense_stride, from_local
from modestack.distributed._fallback.rng import common_stream
from modestack.distributed._ops.flex_attention import FlexAttention
from modestack.distributed._ops.mesh_mode import handles_shards
from modestack.distributed._ops.operands import is_autocast, refuse
from modestack.distributed._spatial.geometry import order_of

_copies: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


class Attention(FlexAttention):
    @handles_shards(F.scaled_dot_product_attention)
    def attention(self, call: ms.Call) -> Any:
        options = Options(*(call[name] for name in Options._fields))
        operands = [call["query"], call["key"], call["value"]]
        if isinstance(mask := call["attn_mask"], CausalBias) and not options.is_causal:
            mask = _materialized(mask, operands[0].device)
            options = options._replace(is_causal=mask is None)
        result = _attention(operands if mask is None else [*operands, _unexpanded(mask)], options)
        return refuse(call) if result is None else result


@without_torch_function
def _attention(operands: list[Tensor], options: Options) -> DTensor | Any | None:
    """None for shapes that do not fit."""
    if (layouts := layouts_of(operands)) is None:
        return NotImplemented
    query = operands[0]
    kinds = tuple((t.dtype, t.requires_grad) for t in operands)
    autocast = is_autocast(query) and torch.get_autocast_dtype(query.device.type)
    found = _result_of(layouts, kinds, query.device, options, (autocast, enabled_backends()))
    if found is None:
        return None
    whole, dtype = found
    plan = plan_for(layouts, whole, options.is_causal)
    # Casting first halves the messages.
    q, k, v = (
        part(t, x, plan.work, dtype) for t, x in zip(operands[:3], plan.operands, strict=False)
    )
    k, v = (t if x is None else x.fetch(t) for t, x in zip((k, v), plan.shared_heads, strict=True))
    mask = None
    if len(operands) > 3:
        casts = autocast and operands[3].is_floating_point()
        mask = _own_mask(operands[3], plan, dtype if casts else operands[3].dtype)
    draws = common_stream(whole.mesh, plan.work.placements, q.device, None)
    with draws if options.dropout_p else nullcontext():
        out = (attend if plan.by_rows is None else plan.by_rows.attend)(q, k, v, mask, options)
    return from_local(moved(out, plan.work, plan.result), plan.result)


@lru_cache(maxsize=1024)
def _result_of(
    layouts: tuple[Layout, ...],
    kinds: Sequence[tuple[torch.dtype, bool]],
    device: torch.device,
    options: Options,
    settings: Hashable,  # Whatever else decides the kernel is part of the cache's key.
) -> tuple[Layout, torch.dtype] | None:
    """Tries a tiny call, for torch's errors and for the result's dtype and memory order."""
    if (shape := result_shape([x.shape for x in layouts], options.enable_gqa)) is None:
        return None
    with without_dispatch_modes(), drawing_from(generator_state(device), device), torch.no_grad():
        zeros = []
        for i, (layout, (dtype, learned)) in enumerate(zip(layouts, kinds, strict=True)):
            kept = (HEADS, -1) if i < 3 else (HEADS,)  # A mask's last dim is the keys'.
            sizes = enumerate(layout.shape, -len(layout.shape))
            small = [size if dim in kept else min(size, 2) for dim, size in sizes]
            stride = dense_stride(small, layout.order)
            tensor = torch.empty_strided(small, stride, dtype=dtype, device=device)
            zeros.append(tensor.zero_().requires_grad_(learned))
        out = F.scaled_dot_product_attention(*zeros, **options._asdict())  # type: ignore[arg-type]
    return layouts[0].replicated.resized(shape, order_of(out)), out.dtype


def _materialized(bias: CausalBias, device: torch.device) -> Tensor | None:
    """None if `is_causal` says the same."""
    rows, columns = bias.seq_len_q, bias.seq_len_kv
    if bias.variant == CausalVariant.UPPER_LEFT or rows == columns:
        return None
    return torch.ones(rows, columns, dtype=torch.bool, device=device).tril_(columns - rows)


def _unexpanded(mask: Tensor) -> Tensor:
    """A padding mask is often expanded to all queries, and is small without that."""
    if type(mask) is not Tensor or mask.requires_grad or 0 not in mask.stride():
        return mask
    return mask[tuple(slice(None) if step else slice(1) for step in mask.stride())]


def _own_mask(mask: Tensor, plan: Plan, dtype: torch.dtype) -> Tensor:
    local = mask_part(mask, plan.operands[3], plan.work, mask.dtype)
    is_slice = not isinstance(mask, DTensor) and local.shape != mask.shape
    if not is_slice or not torch.is_grad_enabled():
        return local.to(dtype)
    # Saving a slice would keep the whole mask alive.
    if local.requires_grad or local.is_inference() or dtype == torch.bool:
        return local.to(dtype, copy=True)
    # One process saves a float mask once for all its layers, so they share this copy too.
    memory = weakref.ref(local.untyped_storage()), local.storage_offset(), write_count(local)
    key = *memory, local.shape, local.stride(), local.dtype, dtype
    if (copy := _copies.get(key)) is None:
        with without_dispatch_modes():  # A checkpoint must count the same operators either way.
            copy = _copies[key] = local.to(dtype, copy=True)
    return copy
