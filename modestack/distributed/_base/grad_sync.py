"""Tensors that are the same on every rank, used in work that differs from rank to rank.

Each rank then finds one term of such a tensor's gradient, and the terms must be summed. One
message per parameter would cost more than a small layer does, so each use adds two identity nodes
to the graph. The one next to the work deposits the gradients; the one next to the parameters is
made to run after everything else, sums all that has been deposited, and hands its share on. To
the rest of autograd (hooks, accumulation, `autograd.grad`) these are ordinary gradients.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor
from typing_extensions import override

from modestack._torch import autograd, dtensor
from modestack._torch.disable import without_torch_function
from modestack.distributed._base.backward_pass import watch_backward_passes
from modestack.distributed._base.gathers import allowing_gathers, is_parameter
from modestack.distributed._base.groups import all_reduce
from modestack.distributed._base.layout import as_regular
from modestack.distributed._base.node_order import run_last
from modestack.distributed._base.origin import Origin, attributed_to
from modestack.distributed._base.transfer import packed

Groups = tuple[dist.ProcessGroup, ...]

# Deposits are summed early once they reach this size, which bounds the memory that they hold.
_BATCH_BYTES = 25 * 2**20
# One message serves the parameters of many calls.
_SUMMING = Origin("parameters' gradients", site="-", backward=True)


@without_torch_function
def replicated(groups: Groups, *tensors: Tensor | None) -> tuple[Any, ...]:
    """`tensors`, ready for work that the ranks of `groups` divide among themselves.

    The results are regular tensors with the same values, and sum their gradients over `groups`. A
    DTensor is gathered first, and None stays None. Every rank must go on to use at least one
    result, even if its shard is empty, or the others will wait for it in backward.
    """
    results = [_whole(t) if isinstance(t, DTensor) else t for t in tensors]
    if groups and torch.is_grad_enabled():
        learned = {i: t for i, t in enumerate(results) if t is not None and t.requires_grad}
        if learned:
            for i, result in zip(learned, _share(groups, list(learned.values())), strict=True):
                results[i] = result
    return tuple(results)


def summed(groups: Groups, tensor: Tensor) -> Tensor:
    """The sum of every rank's `tensor`, as a replicated tensor.

    To use the sum in rank-local work again, pass it through `replicated`.
    """
    return cast(Tensor, _Sum.apply(groups, tensor)[0]) if groups else tensor


def _whole(tensor: DTensor) -> Tensor:
    with allowing_gathers() if is_parameter(tensor) else nullcontext():
        return as_regular(tensor)


def _share(groups: Groups, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    use = _Use(groups, tensors)
    # What lies behind a computed tensor may send messages of its own, in an order that must be
    # the same on every rank. So only the gradients of leaves can be put off, and not under
    # FSDP2, which takes a module's gradients as soon as backward has passed it.
    if all(tensor.is_leaf for tensor in tensors) and not dtensor.inside_fsdp():
        tensors = _Collect.apply(use, *tensors)
        watch_backward_passes()
        run_last(cast(Node, tensors[0].grad_fn))
        use.deferred = True
    return cast(tuple[Tensor, ...], _Deposit.apply(use, *tensors))


class _Use:
    """One call of `replicated`, shared by its two nodes."""

    def __init__(self, groups: Groups, tensors: Sequence[Tensor]) -> None:
        self.groups = groups
        self.kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        self.deferred = False
        self.batches: dict[int, _Batch] = {}  # for each backward pass that is between the nodes


class _Batch:
    """The gradients that one backward pass has deposited."""

    def __init__(self) -> None:
        self.terms: dict[_Use, Sequence[Tensor | None]] = {}
        self.sums: dict[_Use, list[Tensor | None]] = {}
        self.size = 0

    def add(self, use: _Use, grads: Sequence[Tensor | None]) -> None:
        self.terms[use] = grads
        self.size += sum(shape.numel() * dtype.itemsize for shape, dtype, _ in use.kinds)
        if self.size >= _BATCH_BYTES:
            self._reduce()

    def take(self, use: _Use) -> list[Tensor | None]:
        if use in self.terms:
            self._reduce()
        return self.sums.pop(use)

    @without_torch_function
    def _reduce(self) -> None:
        messages: dict[tuple[Groups, torch.dtype, torch.device], list[tuple[_Use, int]]] = {}
        for use, grads in self.terms.items():
            self.sums[use] = list(grads)
            for i, (_, dtype, device) in enumerate(use.kinds):
                messages.setdefault((use.groups, dtype, device), []).append((use, i))
        for (groups, dtype, device), slots in messages.items():
            terms = [self.terms[use][i] for use, i in slots]
            filled = [
                torch.zeros(use.kinds[i][0], dtype=dtype, device=device) if term is None else term
                for (use, i), term in zip(slots, terms, strict=True)
            ]
            # torch's formulas may give None for an empty shard. A gradient stays None only if it
            # is None on every rank, so the ranks count. The flags are made on the device, and read
            # only by a rank that lacks a gradient, since a copy either way waits for the device.
            present = torch.ones(len(terms), dtype=dtype, device=device)
            missing = [n for n, term in enumerate(terms) if term is None]
            for n in missing:
                present[n].zero_()
            with attributed_to(_SUMMING) if len(self.terms) > 1 else nullcontext():
                *sums, counts = _Sum.apply(groups, *filled, present)
            found = counts.tolist() if missing else [1] * len(terms)
            for (use, i), total, count in zip(slots, sums, found, strict=True):
                self.sums[use][i] = total if count else None
        self.terms, self.size = {}, 0


# Only the graph keeps a batch alive, so a backward pass that fails leaves nothing behind.
_batches: WeakValueDictionary[int, _Batch] = WeakValueDictionary()


class _Deposit(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, use: _Use, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.use = use
        return tensors

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        use, backward = ctx.use, autograd.current_backward()
        # Passes may nest, as in a reentrant checkpoint, so each has a batch of its own.
        batch = _batches.setdefault(backward, _Batch()) if use.deferred else _Batch()
        batch.add(use, grads)
        if not use.deferred:
            return None, *batch.take(use)
        use.batches[backward] = batch
        # `_Collect` runs even though it is given nothing, and hands on the sums.
        return (None,) * (1 + len(grads))


class _Collect(_Deposit):
    @staticmethod
    @override
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.use.batches.pop(autograd.current_backward()).take(ctx.use)


class _Sum(autograd.Function):
    """Sums tensors of one dtype over the ranks. The small ones share a message."""

    @staticmethod
    @override
    def forward(ctx: Any, groups: Groups, *terms: Tensor) -> tuple[Tensor, ...]:
        ctx.groups = groups
        small = [term for term in terms if term.nbytes < _BATCH_BYTES]
        sums = _sum_together(groups, small)
        # Joined to the rest, a language model's head would be in memory three times, not twice.
        return tuple(
            next(sums) if term.nbytes < _BATCH_BYTES else all_reduce(packed(term), groups)
            for term in terms
        )

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *replicated(ctx.groups, *grads)


def _sum_together(groups: Groups, terms: Sequence[Tensor]) -> Iterator[Tensor]:
    flat = torch.cat([term.reshape(-1) for term in terms])
    parts = all_reduce(flat, groups).split([term.numel() for term in terms])
    # Copies, so that no gradient shares its storage or its version counter with another.
    for term, part in zip(terms, parts, strict=True):
        yield torch.empty_like(term).copy_(part.view(term.shape))
