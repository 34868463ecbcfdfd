"""Messages that a compiler can trace, each with its backward."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from modestack._torch import autograd, graph_nodes
from modestack._torch.graph_nodes import is_real
from modestack.distributed._base import grad_sync
from modestack.distributed._base.grad_sync import Groups
from modestack.distributed._base.groups import group_for


def summing_gradients(groups: Groups, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`grad_sync.replicated`. A graph has no node that runs last, so each call sends its own."""
    if all(map(is_real, tensors)):
        return list(grad_sync.replicated(groups, *tensors))
    learned = [t for t in tensors if groups and t.requires_grad and torch.is_grad_enabled()]
    shared = iter(_SumGradients.apply(groups, *learned) if learned else ())
    return [next(shared) if any(t is each for each in learned) else t for t in tensors]


def summed(groups: Groups, term: Tensor) -> Tensor:
    if is_real(term) or not groups:
        return grad_sync.summed(groups, term)
    return cast(Tensor, _Sum.apply(groups, term))


def all_to_all(
    sent: Tensor, receives: list[int], sends: list[int], group: dist.ProcessGroup
) -> Tensor:
    """Sends and receives these numbers of rows, for each rank of the group in turn."""
    return cast(Tensor, _AllToAll.apply(sent, receives, sends, group))


def _all_reduce(groups: Groups, tensor: Tensor) -> Tensor:
    for group in groups:
        tensor = graph_nodes.all_reduce(tensor, group_for(tensor.device, group))
    return tensor


# AOTAutograd has no double backward, so the next two need none.
class _SumGradients(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, groups: Groups, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.groups = groups
        return tensors

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = _all_reduce(ctx.groups, torch.cat([grad.reshape(-1) for grad in grads]))
        sums = flat.split([grad.numel() for grad in grads])
        # Copies, so that no gradient shares its storage with another.
        return None, *(
            total.view(grad.shape).to(grad.dtype, copy=True)
            for total, grad in zip(sums, grads, strict=True)
        )


class _Sum(autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, groups: Groups, term: Tensor) -> Tensor:
        return _all_reduce(groups, term)

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _AllToAll(autograd.Function):
    @staticmethod
    @override
    def forward(
        ctx: Any, sent: Tensor, receives: list[int], sends: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.back = sends, receives, group
        return graph_nodes.all_to_all(sent, receives, sends, group_for(sent.device, group))

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, *ctx.back), None, None, None
