"""Makes the views that a compiled graph returns after it, from their bases.

AOTAutograd rebuilds such a view with `as_strided`, so that autograd knows of the shared memory.
DTensor has no `as_strided`, and its strides do not tell which view it was.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from modestack._torch import dtensor, private_names
from modestack._torch.trees import leaves

with private_names():
    from torch._dynamo.output_graph import OutputGraph


@functools.cache
def make_views_after_graphs(may_be_view: Callable[[Node], bool]) -> None:
    """`may_be_view` tells the nodes that are functions of one DTensor, and have no side effect."""
    with private_names():
        original = OutputGraph.call_user_compiler

    @functools.wraps(original)
    def call_compiler(output: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        views = [] if output.export else _returned_views(module, may_be_view)
        if not views:
            return original(output, module, *args, **kwargs)
        last = module.graph.output_node()
        results = last.args[0]
        used = (source for node in (*views, last) for source in node.all_input_nodes)
        bases = [node for node in dict.fromkeys(used) if node not in views]
        last.args = (tuple(bases),)
        module.recompile()
        # The graph may end in another grad mode than a view was made in.
        steps = [(node, any(t.grad_fn for t in _examples(node))) for node in views]
        graph = original(output, module, *args, **kwargs)

        def run(*inputs: Any) -> Any:
            values = dict(zip(bases, graph(*inputs), strict=True))
            for node, has_grad in steps:
                function: Any = node.target
                with torch.set_grad_enabled(has_grad):
                    values[node] = function(*map_arg(node.args, values.__getitem__))
            return map_arg(results, values.__getitem__)

        return run

    OutputGraph.call_user_compiler = call_compiler  # type: ignore[method-assign, assignment]


def _returned_views(module: GraphModule, may_be_view: Callable[[Node], bool]) -> list[Node]:
    """Those among the results, and those that they are made from, in the order of the graph."""

    def is_view(node: Node) -> bool:
        if node.target is operator.getitem:  # It may pick one of the pieces of a `split`.
            return is_view(node.all_input_nodes[0])
        return may_be_view(node) and not _memory([node]).isdisjoint(_memory(node.all_input_nodes))

    found, pending = set(), module.graph.output_node().all_input_nodes
    for node in pending:
        if node not in found and is_view(node):
            found.add(node)
            pending += node.all_input_nodes
    return [node for node in module.graph.nodes if node in found]


def _examples(node: Node) -> list[Tensor]:
    return leaves(node.meta.get("example_value"))


def _memory(nodes: list[Node]) -> set[torch.UntypedStorage]:
    tensors: list[Any] = [tensor for node in nodes for tensor in _examples(node)]
    return {dtensor.unwrap(tensor).untyped_storage() for tensor in tensors}
