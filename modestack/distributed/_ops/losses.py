"""Losses over classes, and the commonest elementwise ones. The fallback does the rest."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.trees import leaves
from modestack.distributed._base.grad_sync import replicated, summed
from modestack.distributed._base.layout import Layout, from_local, to_local
from modestack.distributed._ops.mesh_mode import MeshMode, handles_shards
from modestack.distributed._ops.operands import refuse, simple_layout, total


class Losses(MeshMode):
    @handles_shards(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)
    def elementwise_loss(self, call: ms.Call) -> Any:
        """The fallback would decompose these, and pass over the data several times."""
        x, target, reduction = call["input"], call["target"], call["reduction"]
        layout = simple_layout(x)
        if layout is None or not x.is_floating_point():
            return NotImplemented
        if len(leaves((call.args, call.kwargs))) != 2 or x.shape != target.shape:
            return NotImplemented
        is_legacy = call["size_average"] is not None or call["reduce"] is not None
        if reduction not in ("mean", "sum") or is_legacy:
            return NotImplemented
        parts = {"input": to_local(x, layout), "target": to_local(target, layout)}
        dims = range(x.ndim)
        result = total(
            call.proceed(**parts, reduction="none"), layout, dims, False, reduction == "mean"
        )
        return from_local(result, layout.after_reducing(dims, keepdim=False))

    @handles_shards(F.cross_entropy)
    def cross_entropy(self, call: ms.Call) -> Any:
        like_input = call["target"].is_floating_point()
        options = ("weight", "ignore_index", "label_smoothing")
        return _over_classes(call, F.cross_entropy, options, like_input, by_label=not like_input)

    @handles_shards(F.nll_loss)
    def nll_loss(self, call: ms.Call) -> Any:
        options = ("weight", "ignore_index")
        return _over_classes(call, F.nll_loss, options, like_input=False, by_label=True)

    @handles_shards(F.multi_margin_loss)
    def multi_margin_loss(self, call: ms.Call) -> Any:
        options = ("weight", "p", "margin")
        return _over_classes(call, F.multi_margin_loss, options, like_input=False, by_label=False)

    @handles_shards(F.multilabel_margin_loss)
    def multilabel_margin_loss(self, call: ms.Call) -> Any:
        return _over_classes(call, F.multilabel_margin_loss, (), like_input=True, by_label=False)


def _over_classes(
    call: ms.Call,
    loss: Callable[..., Tensor],
    names: tuple[str, ...],
    like_input: bool,
    by_label: bool,
) -> Any:
    """`like_input`: the target has a class dim. `by_label`: a mean divides by their weight."""
    x, target, reduction = call["input"], call["target"], _reduction(call)
    layout = simple_layout(x)
    if layout is None or x.ndim < 2:
        return NotImplemented
    # A row's loss needs all of its classes, so if those are sharded the rows are sharded instead.
    if (layout := layout.sharded_apart_from(1)) is None:
        return NotImplemented
    rows = layout.after_reducing([1], keepdim=False)
    target_layout = layout if like_input else rows
    if target.shape != target_layout.shape or reduction not in ("none", "mean", "sum"):
        return refuse(call)
    options = {name: call[name] for name in names}
    weight = options.get("weight")
    if weight is not None:
        if weight.shape != x.shape[1:2]:
            return refuse(call)
        weight = options["weight"] = replicated(layout.all_groups, weight)[0]
    local, labels = to_local(x, layout), to_local(target, target_layout)
    if not like_input:
        _check_labels(target, labels, target_layout, x.shape[1], options.get("ignore_index"))
    losses = loss(local, labels, reduction="none", **options)
    if reduction == "none":
        return from_local(losses, rows)

    loss_sum = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if by_label:
        kept = labels != options["ignore_index"]
        count = kept if weight is None else weight.detach()[labels.where(kept, 0).long()] * kept
    else:
        count = torch.ones_like(losses)
    # Ranks hold different numbers of labels, so the mean of their means would be wrong.
    terms = torch.stack([loss_sum, count.sum(dtype=loss_sum.dtype)])
    loss_sum, count = summed(layout.all_groups, terms)
    result = loss_sum / count if reduction == "mean" else loss_sum.clone()
    return from_local(
        result.to(losses.dtype), Layout.get(rows.mesh, rows.replicated.placements, ())
    )


def _reduction(call: ms.Call) -> Any:
    """`size_average` and `reduce` are deprecated, but still override `reduction`."""
    average, reduce = call["size_average"], call["reduce"]
    if average is None and reduce is None:
        return call["reduction"]
    if reduce is not None and not reduce:
        return "none"
    return "mean" if average is None or average else "sum"


def _check_labels(
    target: Tensor, labels: Tensor, layout: Layout, classes: int, ignored: int | None
) -> None:
    """A bad label would fail on the one rank that holds it, and the others would wait for it."""
    if labels.device.type != "cpu" or labels.is_floating_point():
        return  # An accelerator checks later, and ends the process.
    is_sharded = isinstance(target, DTensor)
    known = (labels if is_sharded else target).long()
    wrong = (known < 0) | (known >= classes)
    count = (wrong if ignored is None else wrong & (known != ignored)).sum()
    if summed(layout.all_groups if is_sharded else (), count):
        raise IndexError(f"a target is out of bounds for {classes} classes")
