"""The node that stands for a call in Dynamo's graph.

It runs up to three times: on fake tensors while Dynamo traces, where NotImplementedError breaks the
graph; under AOTAutograd; or on real tensors, with a backend that runs the graph as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import autograd
from modestack._torch.disable import without_torch_function
from modestack._torch.dynamo import constant
from modestack._torch.graph_nodes import in_fake_run, is_real, opaque
from modestack._torch.graph_outputs import make_views_after_graphs
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.origin import (
    Mark,
    Origin,
    attributed_to,
    label_nodes,
    new_mark,
    operator_name,
)
from modestack.distributed._compile import convolution, local_calls, views
from modestack.distributed._compile.operands import Call, require

_functions: list[Callable[..., Any]] = []
# The results of earlier nodes, by id. No gathered view can be waiting for a write to one of these.
_made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

_VIEWS = ("T", "mT", "H", "mH", "real", "imag")

_RULES: dict[str, Callable[[Call], Any]] = {
    "along": local_calls.along,
    "attention": local_calls.attention,
    "batch norm": local_calls.batch_norm,
    "convolution": convolution.convolve,
    "pieces": views.pieces,
    "pointwise": local_calls.pointwise,
    "product": local_calls.product,
    "reduction": local_calls.reduction,
    "view": views.view,
}


@constant
def name_for(func: Callable[..., Any]) -> str:
    """A function cannot be an argument of a node, so it goes by a name."""
    make_views_after_graphs(_may_be_view)
    if func not in _functions:
        _functions.append(func)
    return f"{operator_name(func)} {_functions.index(func)}"


@opaque
def node(
    name: str, kind: str, options: Any, may_send: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    return _run(_functions[int(name.split()[-1])], kind, options, may_send, args, kwargs)


def _may_be_view(made: torch.fx.Node) -> bool:
    if made.target is getattr:  # Dynamo records `x.mT` and its like without asking any mode.
        return isinstance(made.meta.get("example_value"), DTensor) and made.args[1] in _VIEWS
    return made.target is node and made.args[1] in ("view", "pieces")


@without_torch_function
def _run(
    func: Callable[..., Any],
    kind: str,
    options: Any,
    may_send: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    require(kind in _RULES, "it has no rule for these arguments")
    # Which rank holds what depends on the sizes, so a graph is good for one set of them.
    args, kwargs, options = replaced((args, kwargs, options), int, torch.SymInt)
    call = Call(func, args, kwargs, options, may_send)
    if in_fake_run() and (written := call.written) is not None:
        require(kind == "pointwise" and id(written) in _made, "it writes to an input or a view")
    origin, first_node = Origin(operator_name(func)), autograd.next_node_number()
    with attributed_to(origin):
        result = _RULES[kind](call)
    if in_fake_run():
        _standing_mark()
        if kind not in ("view", "pieces"):
            _made[id(result)] = result
    elif all(map(is_real, call.tensors)):
        label_nodes(leaves(result, DTensor), first_node, origin)
    return result


@functools.cache
def _standing_mark() -> Mark:
    """A compiled graph runs none of our code, and so cannot mark its own node."""
    return new_mark()
