"""Makes autograd run the nodes of a sharded graph in the same order on every rank.

NCCL pairs messages by their order alone, and a node cannot finish before its message has come. So
two ranks that run two nodes in opposite orders swap their halos, or wait for ever. Of the nodes
that are ready, autograd runs the one with the highest sequence number. That gives one order on
every rank while one thread numbers the nodes and one thread runs them. Two things break it:

- Backward with `create_graph=True` makes its nodes on the device's thread, which has a counter of
  its own. Ranks make different numbers of nodes, so the two series interleave differently on
  each. After such a pass, its nodes get numbers above those of any thread.
- A graph that spans the cpu and an accelerator is run by two threads at once, in an order that
  depends on timing. Such a pass runs on the calling thread alone.

The nodes that hand on summed gradients run after all others, so that one message serves many
parameters. They keep their order among themselves, since a parameter's hook may send messages too.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from modestack._torch import autograd
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import skip_own_frame
from modestack._torch.trees import leaves
from modestack.distributed._base.origin import Mark, new_mark

_high_numbers = itertools.count(2**62)

_RUNS_LAST = "modestack: runs last"


def run_last(node: Node) -> None:
    autograd.metadata_of(node).update({_RUNS_LAST: True, Mark: new_mark()})


@skip_own_frame
def run_in_order(
    run: Callable[[], Any], nodes: list[Node], create_graph: bool, inputs: object
) -> Any:
    """`run` is a backward pass over `nodes`."""
    # `backward` adds to the `.grad` of these, which may have a graph from an earlier pass.
    targets = leaves([inputs, *map(autograd.variable_of, nodes)]) if create_graph else []
    earlier = {*nodes, *autograd.nodes_behind(_grads_of(targets))}
    one_thread = torch.accelerator.current_accelerator() and len(autograd.devices_of(nodes)) > 1
    threads = torch.autograd.is_multithreading_enabled() and not one_thread
    with torch.autograd.set_multithreading_enabled(threads), _collecting_last(nodes):
        results = run()
    if create_graph:
        made = set(autograd.nodes_behind([*leaves(results), *_grads_of(targets)])) - earlier
        for node in sorted(made, key=autograd.node_number):
            if autograd.variable_of(node) is None:  # Accumulation has the highest number already.
                autograd.set_node_number(node, next(_high_numbers))
    return results


@contextmanager
def _collecting_last(nodes: list[Node]) -> Iterator[None]:
    """Gives the lowest numbers to the nodes that hand on sums, for one pass."""
    last = [node for node in nodes if _RUNS_LAST in autograd.metadata_of(node)]
    last.sort(key=autograd.node_number)
    numbers = {
        node: autograd.node_number(node)
        for node in (nodes if last else ())
        if autograd.variable_of(node) is None
    }
    # Early in a process other nodes have the lowest numbers, so all move up to make room.
    for node, number in numbers.items():
        autograd.set_node_number(node, number + len(last))
    for number, node in enumerate(last):
        autograd.set_node_number(node, number)
    try:
        yield
    finally:
        for node, number in numbers.items():
            autograd.set_node_number(node, number)


@without_torch_function
def _grads_of(tensors: list[Tensor]) -> list[Tensor | None]:
    return [tensor.grad for tensor in tensors if tensor.is_leaf or tensor.retains_grad]
