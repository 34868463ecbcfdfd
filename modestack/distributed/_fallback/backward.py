"""The fallback in backward, which passes no function mode and may run after the block has ended.

Each autograd node made under a `FallbackMode` gets a hook that pushes another. Autograd resets the
thread's modes after every node, even one that raises, so nothing has to pop it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from modestack._torch import autograd
from modestack._torch.trees import leaves
from modestack.distributed._base.layout import (
    Layout,
    as_regular,
    as_replicated,
    from_local,
    to_local,
)
from modestack.distributed._base.origin import Origin, Strict, current_origin, for_backward
from modestack.distributed._fallback.dispatch_mode import (
    FallbackMode,
    current_fallback,
    note_source,
    only_fallback,
    replace_fallback,
    source_of,
)

Grads = Sequence[Tensor | None]


class _NodeFallbackMode(FallbackMode):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self.first_node = autograd.next_node_number()
        self.source = source_of(autograd.current_node())


def in_fallback() -> bool:
    return type(current_fallback()) is FallbackMode


class BackwardHooks:
    """Puts the hooks on nodes. It holds no node, since each holds it."""

    def __init__(self, mesh: DeviceMesh, strict: Strict) -> None:
        self.mesh = mesh
        self.strict = strict

    def hook_nodes(self, tensors: Iterable[Tensor], first_node: int, whole: bool = False) -> None:
        """Hooks the nodes behind `tensors` that were made since number `first_node`.

        `whole` says that no operand was sharded, so that its gradient may be gathered in silence.
        """
        if nodes := autograd.nodes_since(tensors, first_node):
            origin = for_backward(current_origin() or Origin("view", strict=self.strict))
            origin = origin._replace(may_gather=True) if whole else origin
            for node in nodes:
                autograd.metadata_of(node)[Origin] = origin
                note_source(node)
                # Our own functions work on local tensors, and need no fallback.
                if not _written_in(node).startswith("modestack."):
                    self._hook(node)

    def hook_operands(self, tensors: Sequence[Tensor]) -> None:
        """Hooks the nodes that are made where no mode can see it."""
        # A view whose base has been written gets a new node when asked, by being taken again.
        if views := list(filter(autograd.is_view, tensors)):
            with only_fallback(FallbackMode(self.mesh)):
                self.hook_nodes(views, autograd.next_node_number())
        self.hook_functions(tensors)

    def hook_functions(self, tensors: Iterable[Tensor]) -> None:
        """Hooks the nodes of users' `autograd.Function`s, whose `apply` reaches no mode."""
        for tensor in tensors:
            try:
                node: Any = tensor.grad_fn
            except RuntimeError:  # It is a view, made without grad mode and written since.
                continue
            module = _written_in(node)
            is_users = module and not module.startswith(("torch.", "modestack."))
            # The same result may be passed to many calls, and its node is hooked once.
            if is_users and BackwardHooks not in node.metadata:
                node.metadata[BackwardHooks] = True
                name = node.name().removesuffix("Backward")
                node.metadata[Origin] = Origin(name, strict=self.strict, backward=True)
                self._hook(node)

    def _hook(self, node: Node) -> None:
        variables = [autograd.variable_of(earlier) for earlier, _ in node.next_functions]
        node.register_prehook(self._before)
        node.register_hook(partial(self._after, variables, not _written_in(node)))

    def _before(self, _: Grads) -> None:
        replace_fallback(_NodeFallbackMode(self.mesh))

    def _after(self, variables: Grads, is_formula: bool, grads: Grads, incoming: Grads) -> Grads:
        if torch.is_grad_enabled() and isinstance(
            fallback := current_fallback(), _NodeFallbackMode
        ):
            self.hook_nodes(leaves(grads), fallback.first_node)  # A double backward will run these.
        like = leaves(incoming, DTensor) if is_formula else []

        def settle(grad: Tensor, variable: Tensor | None) -> Tensor:
            if variable is not None:
                return _placed_like(grad, variable)
            # A formula that starts from a factory, such as zeros, gives a regular tensor.
            if like and type(grad) is Tensor and grad.layout == torch.strided:
                return as_replicated(grad, Layout.of(like[0]).mesh)
            return grad

        pairs = zip(grads, variables, strict=True)
        return tuple(None if grad is None else settle(grad, variable) for grad, variable in pairs)


def _written_in(node: Node | None) -> str:
    """The module of a node's `autograd.Function`, or "" for one of torch's formulas."""
    function = autograd.function_class(node)
    return function.__module__ if function else ""


def _placed_like(grad: Tensor, variable: Tensor) -> Tensor:
    """A leaf's gradient is regular if the leaf is, and otherwise sharded as the leaf is."""
    if not isinstance(variable, DTensor):
        return as_regular(grad)
    layout = Layout.of(variable)
    # Autograd copies a gradient of other strides, and on torch 2.11 the copy may be replicated.
    alike = isinstance(grad, DTensor) and Layout.of(grad).placements == layout.placements
    if alike and grad.stride() == variable.stride():
        return grad
    if layout.simple is not layout or grad.layout != torch.strided:
        return grad
    # A copy, or a slice of a gathered gradient would keep the whole of it alive.
    return from_local(to_local(grad, layout).clone(), layout)
