"""Nodes of a sharded graph that `on_mesh` never saw made, and that DTensor alone gets wrong."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._callsite import users_line
from modestack._torch import autograd, dtensor
from modestack._torch.trees import leaves
from modestack.distributed._base.origin import Origin, is_labelled, label
from modestack.distributed._base.warn_at import warn_at
from modestack.distributed._fallback.backward import claim_function, is_unhooked_function, settled
from modestack.distributed._fallback.dispatch_mode import FallbackMode, replace_fallback
from modestack.distributed._fallback.plan_costs import is_spread
from modestack.distributed._fallback.redistribute import has_partials
from modestack.distributed._ops.mesh_mode import MeshMode

Grads = Sequence[Tensor | None]


def hook_late_nodes(
    open_block: Callable[[DeviceMesh], MeshMode], nodes: list[Node], roots: Sequence[object]
) -> None:
    means = set(filter(_is_unseen_mean, nodes))
    if not means and any(map(_is_unfinished, roots)) and any(map(is_labelled, nodes)):
        message = (
            "This loss was reduced outside on_mesh, so its item() is one rank's part. "
            "Its gradient is right. Compute the loss inside the on_mesh block."
        )
        warn_at(users_line(), message, UserWarning)
    for node in nodes:
        if node in means:
            _hook_loss(node)
        elif autograd.is_compiled(node) or is_labelled(node):
            for earlier, _ in node.next_functions:
                if earlier is not None and is_unhooked_function(earlier):
                    _hook_function(earlier, open_block)


def _is_unseen_mean(node: Node) -> bool:
    # DTensor has a rule for `nll_loss`, and `loss_parallel` its own.
    is_mean = autograd.takes_a_mean(node) and not node.name().startswith("NllLoss")
    return is_mean and not is_labelled(node)


def _is_unfinished(root: object) -> bool:
    if not isinstance(root, DTensor):
        return False
    spec = dtensor.spec_of(root)
    return not spec.shape and has_partials(spec) and spec.mesh.size() > 1


def _hook_function(node: Node, open_block: Callable[[DeviceMesh], MeshMode]) -> None:
    """A user's function whose result went to a compiled graph, where no call of ours looked at it.

    Only the gradient can say which mesh it is on, if it is on any.
    """
    opened: list[MeshMode] = []

    def before(grads: Grads) -> None:
        if distributed := leaves(grads, DTensor):
            opened[:] = [ms.Mode.__enter__(open_block(dtensor.spec_of(distributed[0]).mesh))]

    def after(grads: Grads, _: Grads) -> Grads:
        if not opened:
            return grads
        ms.Mode.__exit__(opened.pop(), None, None, None)
        return settled(variables, (), grads)

    variables = [autograd.variable_of(earlier) for earlier, _ in node.next_functions]
    claim_function(node, strict=False)
    node.register_prehook(before)
    node.register_hook(after)


def _hook_loss(node: Node) -> None:
    """DTensor runs such a formula on each part, so that it divides by the part's size."""
    name = node.name().partition("Backward")[0]
    site = users_line()
    label([node], Origin(name, site=site, backward=True, may_gather=True))

    def before(grads: Grads) -> None:
        if distributed := leaves(grads, DTensor):
            replace_fallback(FallbackMode(dtensor.spec_of(distributed[0]).mesh))

    def after(grads: Grads, _: Grads) -> None:
        if any(is_spread(dtensor.spec_of(grad)) for grad in leaves(grads, DTensor)):
            message = (
                f"{name} was given a sharded tensor outside on_mesh, so its value may be that of "
                "one rank's part. Its gradient is right. Compute the loss inside the on_mesh block."
            )
            warn_at(site, message, UserWarning)

    node.register_prehook(before)
    node.register_hook(after)
