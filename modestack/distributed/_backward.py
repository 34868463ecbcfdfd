"""Routing backward, which passes no function mode and may run after the block has ended.

Each autograd node that a routed call makes gets a hook that pushes a router. Autograd resets the
thread's modes after every node, even one that raises, so nothing has to pop it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from modestack._torch import operators
from modestack.distributed._arguments import leaves
from modestack.distributed._layout import Layout, from_local, memory_order, to_local
from modestack.distributed._router import Router, current_router, replace_router

Grads = Sequence[Tensor | None]
_PLAIN = (Tensor, torch.nn.Parameter)


def as_replicated(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor as a DTensor. Its gradient comes back plain and summed."""
    whole = [Replicate()] * mesh.ndim
    return from_local(tensor, Layout.get(mesh, whole, tensor.shape, memory_order(tensor.stride())))


def as_plain(tensor: Tensor) -> Tensor:
    """The whole of a tensor, on every rank."""
    return to_local(tensor, Layout.of(tensor).whole) if isinstance(tensor, DTensor) else tensor


class _NodeRouter(Router):
    def __init__(self, mesh: DeviceMesh, strict: bool) -> None:
        super().__init__(mesh, strict)
        self.first_node = operators.next_node_number()


def in_routed_call() -> bool:
    return type(current_router()) is Router


class BackwardRoutes:
    """Puts the hooks on nodes. It holds no node, since each holds it."""

    def __init__(self, mesh: DeviceMesh, strict: bool) -> None:
        self.mesh = mesh
        self.strict = strict

    def cover(self, tensors: Iterable[Tensor], first_node: int) -> None:
        """Hooks the nodes behind `tensors` that were made since number `first_node`."""
        pending: list[Any] = [tensor.grad_fn for tensor in tensors]
        new = range(first_node, operators.next_node_number())
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and operators.node_number(node) in new:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
                function = operators.function_class(node)
                if function is None or not function.__module__.startswith("modestack."):
                    node.register_prehook(self._before)
                    node.register_hook(self._after if function else self._after_formula)

    def cover_function(self, tensor: Tensor) -> None:
        """Hooks the user's `autograd.Function` that made `tensor`: no mode sees one applied."""
        node: Any = tensor.grad_fn
        function = operators.function_class(node)
        if function is None or function.__module__.startswith(("torch.", "modestack.")):
            return
        if BackwardRoutes not in node.metadata:
            node.metadata[BackwardRoutes] = self
            plain = [type(getattr(n, "variable", None)) in _PLAIN for n, _ in node.next_functions]

            def after(grads: Grads, incoming: Grads) -> Grads:
                self._after(grads, incoming)
                pairs = zip(grads, plain, strict=True)
                return tuple(as_plain(g) if g is not None and p else g for g, p in pairs)

            node.register_prehook(self._before)
            node.register_hook(after)

    def _before(self, _: Grads) -> None:
        replace_router(_NodeRouter(self.mesh, self.strict))

    def _after_formula(self, grads: Grads, incoming: Grads) -> Grads | None:
        self._after(grads, incoming)
        # A formula that starts from a factory, such as zeros, gives a DTensor a plain gradient.
        if any(type(grad) is Tensor for grad in grads) and (like := leaves(incoming, DTensor)):
            mesh = Layout.of(like[0]).mesh
            return tuple(as_replicated(g, mesh) if type(g) is Tensor else g for g in grads)
        return None

    def _after(self, grads: Grads, _: Grads) -> None:
        """Covers the nodes that a backward with `create_graph` has made."""
        if torch.is_grad_enabled() and isinstance(router := current_router(), _NodeRouter):
            self.cover(leaves(grads), router.first_node)
