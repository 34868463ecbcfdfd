"""Stepping in before a backward pass over a sharded graph.

Backward may be called outside `on_mesh`, where no mode sees it, so this wraps torch's entry to the
engine. To know that a graph is sharded one must walk it. That is skipped, and the pass left as it
is, unless it starts from a DTensor or some sharded graph is still waiting for its own pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor

from modestack._torch import autograd
from modestack._torch.autograd import BackwardPass
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import skip_own_frame
from modestack.distributed._base.checkpoints import explain_recompute
from modestack.distributed._base.layout import Layout, placed_as
from modestack.distributed._base.node_order import run_in_order
from modestack.distributed._base.origin import Mark, marks

# Each is given a sharded graph's nodes and roots before it runs. The folders above add them.
preparations: list[Callable[[list[Node], Sequence[object]], None]] = []


@functools.cache
def watch_backward_passes() -> None:
    """From the first call on, for every thread."""
    autograd.wrap_engine(_run)


@skip_own_frame
def _run(backward: BackwardPass) -> Any:
    from_dtensor = any(isinstance(root, DTensor) for root in backward.roots)
    if not (marks or from_dtensor):
        return backward.run()
    nodes = autograd.nodes_behind([*backward.roots, *backward.grads])
    is_ours = any(map(_is_ours, nodes))
    if not (from_dtensor or is_ours):
        return backward.run()
    grads = tuple(map(_distributed, backward.roots, backward.grads)) if is_ours else backward.grads
    for prepare in preparations:
        prepare(nodes, backward.roots)
    try:
        run = backward._replace(grads=grads).run
        results = run_in_order(run, nodes, backward.create_graph, backward.inputs)
    except Exception as error:
        explain_recompute(error)
        raise
    # A loss that is kept for the log keeps its nodes, long after they have run.
    if not (backward.retain_graph or backward.inputs):
        for node in nodes:
            autograd.metadata_of(node).pop(Mark, None)
    return results


def _is_ours(node: Node) -> bool:
    return Mark in autograd.metadata_of(node) or autograd.is_compiled(node)


@without_torch_function
def _distributed(root: object, grad: Tensor) -> Tensor:
    """Autograd cannot add a regular gradient to a DTensor, and a compiled graph refuses one."""
    if not isinstance(root, DTensor) or type(grad) is not Tensor:
        return grad
    layout = Layout.of(root).simple
    fits = (grad.shape, grad.device, grad.layout) == (root.shape, root.device, root.layout)
    if not fits or layout.mesh.get_coordinate() is None:
        return grad
    return placed_as(grad, layout)
