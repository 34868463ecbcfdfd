"""The fallback in backward, which passes no function mode and may run after the block has ended.

Each autograd node made under a `FallbackMode` gets a hook that pushes another. Autograd resets the
thread's modes after every node, even one that raises, so nothing has to pop it. The node of a
user's `autograd.Function` has `on_mesh` itself on as well.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch import autograd
from modestack._torch.tensor_state import is_zero_tensor
from modestack._torch.trees import leaves
from modestack.distributed._base.layout import (
    Layout,
    as_regular,
    as_replicated,
    from_local,
    placed_as,
    to_local,
)
from modestack.distributed._base.origin import Origin, Strict, current_origin, for_backward, label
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
            label(nodes, origin._replace(may_gather=True) if whole else origin)
            for node in nodes:
                note_source(node)
                # Our own functions work on local tensors, and need no fallback.
                if not _written_in(node).startswith("modestack."):
                    self.hook(node)

    def hook_operands(self, tensors: Sequence[Tensor], block: ms.Mode) -> None:
        """Hooks the nodes that are made where no mode can see it."""
        if not torch.is_grad_enabled():
            if autograd.in_function_forward():  # One `Function` may be given what another returned.
                self.hook_functions([t for t in tensors if not autograd.is_view(t)], block)
            return
        # A view whose base has been written gets a new node when asked, by being taken again.
        if any(map(autograd.is_view, tensors)):
            with only_fallback(FallbackMode(self.mesh)):
                self.hook_nodes(filter(autograd.is_view, tensors), autograd.next_node_number())
        self.hook_functions(tensors, block)

    def hook_functions(self, tensors: Iterable[Tensor], block: ms.Mode) -> None:
        """Hooks the nodes of users' `autograd.Function`s, whose `apply` reaches no mode."""
        for tensor in tensors:
            try:
                node = tensor.grad_fn
            except RuntimeError:  # It is a view, made without grad mode and written since.
                continue
            if isinstance(node, BackwardCFunction) and is_unhooked_function(node):
                self.hook_function(node, block)

    def hook_function(self, node: Node, block: ms.Mode) -> None:
        """Its backward is the user's Python, and needs the handlers as much as forward does."""
        claim_function(node, self.strict)

        # `Mode`'s own methods leave out the block's default device, which backward never had.
        def enter(_: Grads) -> None:
            ms.Mode.__enter__(block)

        def leave(*_: Grads) -> None:
            ms.Mode.__exit__(block, None, None, None)

        node.register_prehook(enter)
        node.register_hook(leave)
        self.hook(node)

    def place_leaves_gradients(self, node: Node) -> None:
        """For a node that needs no fallback."""
        variables = [autograd.variable_of(earlier) for earlier, _ in node.next_functions]
        node.register_hook(partial(settled, variables, ()))

    def hook(self, node: Node) -> None:
        node.register_prehook(self._before)
        self._hook_after(node)

    def hook_running_node(self, operator: str) -> None:
        """For a pre-hook that finds that its node needs the fallback after all."""
        node = autograd.current_node()
        assert node is not None
        if _NodeFallbackMode not in autograd.metadata_of(node):  # A retained graph may run again.
            autograd.metadata_of(node)[_NodeFallbackMode] = True
            label([node], Origin(operator, strict=self.strict, backward=True))
            self._hook_after(node)
        self._before(())

    def _hook_after(self, node: Node) -> None:
        variables = [autograd.variable_of(earlier) for earlier, _ in node.next_functions]
        node.register_hook(partial(self._after, variables, not _written_in(node)))

    def _before(self, _: Grads) -> None:
        replace_fallback(_NodeFallbackMode(self.mesh))

    def _after(self, variables: Grads, is_formula: bool, grads: Grads, incoming: Grads) -> Grads:
        if torch.is_grad_enabled() and isinstance(
            fallback := current_fallback(), _NodeFallbackMode
        ):
            self.hook_nodes(leaves(grads), fallback.first_node)  # A double backward will run these.
        return settled(variables, leaves(incoming, DTensor) if is_formula else (), grads)


def is_unhooked_function(node: Node) -> bool:
    """The same result may be passed to many calls, and its node is hooked once."""
    module = _written_in(node)
    is_users = bool(module) and not module.startswith(("torch.", "modestack."))
    return is_users and BackwardHooks not in autograd.metadata_of(node)


def claim_function(node: Node, strict: Strict) -> None:
    autograd.metadata_of(node)[BackwardHooks] = True
    label([node], Origin(node.name().removesuffix("Backward"), strict=strict, backward=True))


def in_users_backward() -> bool:
    node = autograd.current_node()
    return node is not None and BackwardHooks in autograd.metadata_of(node)


def settled(variables: Grads, like: Sequence[DTensor], grads: Grads, *_: Grads) -> Grads:
    """A node's `grads`, each as its leaf in `variables`, or else the next node, must have it."""

    def settle(grad: Tensor, variable: Tensor | None) -> Tensor:
        if variable is not None:
            return _placed_like(grad, variable)
        # A formula that starts from a factory, such as zeros, gives a regular tensor.
        if like and type(grad) is Tensor and grad.layout == torch.strided:
            layout = Layout.of(like[0])
            # These zeros have no memory yet, so only this rank's part need be given any.
            if is_zero_tensor(grad) and grad.shape == layout.shape:
                return placed_as(grad, layout.simple)
            return as_replicated(grad, layout.mesh)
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
