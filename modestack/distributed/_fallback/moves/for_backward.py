"""What a call on tensors that have been moved must arrange for its backward."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor

from modestack._torch import autograd, dtensor
from modestack._torch.disable import without_torch_function
from modestack._torch.saved_tensors import saves_without_hooks
from modestack._torch.tensor_state import write_count
from modestack.distributed._base.layout import Layout, placed_as
from modestack.distributed._fallback.gathered_views import is_copied_view

Grads = Sequence[Tensor | None]


def sparing_sources(operands: Sequence[DTensor]) -> AbstractContextManager[None]:
    """A block in which autograd saves views without their bases, if any operand is really a copy.

    A view keeps its base alive, which in one process costs nothing, and here as much again.
    """
    if torch.is_grad_enabled() and any(map(is_copied_view, operands)) and saves_without_hooks():
        return saved_tensors_hooks(_pack, _unpack)
    return nullcontext()


@without_torch_function
def _pack(tensor: Tensor) -> tuple[Tensor, int | None]:
    return tensor.detach(), write_count(tensor)


@without_torch_function
def _unpack(packed: tuple[Tensor, int | None]) -> Tensor:
    tensor, version = packed
    if write_count(tensor) != version:  # Autograd leaves this check to the hooks.
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an "
            f"inplace operation: it was saved at version {version}, and is at {write_count(tensor)}"
        )
    return tensor


@without_torch_function
def place_gradients(
    results: Iterable[Tensor], operands: Sequence[DTensor], first_node: int
) -> None:
    """Sends the gradients of operands that were sharded in different ways back to their shards.

    Autograd adds up a tensor's gradients out of the fallback's sight, and where they are sharded
    differently, DTensor would gather them on cpu.
    """
    sharded = [t for t in operands if Layout.of(t).dividing] if len(operands) > 1 else []
    if len({dtensor.spec_of(tensor).placements for tensor in sharded}) < 2:
        return
    layouts: dict[object, Layout] = {
        (t.grad_fn, t.output_nr): Layout.of(t) for t in sharded if not t.is_leaf
    }
    for node in autograd.nodes_since(results, first_node):
        if any(wanted := [layouts.get(edge) for edge in node.next_functions]):
            node.register_hook(partial(_placed, wanted))


def _placed(layouts: Sequence[Layout | None], grads: Grads, _: Grads) -> Grads:
    def place(grad: Tensor | None, layout: Layout | None) -> Tensor | None:
        if layout is None or not isinstance(grad, DTensor):
            return grad
        given = Layout.of(grad)
        if given.placements == layout.placements or not layout.can_reshard(given):
            return grad
        return placed_as(grad, layout)

    return tuple(map(place, grads, layouts))
