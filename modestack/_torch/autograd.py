"""Autograd's nodes, the order in which it runs them, and what it is doing now."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, Node

from modestack._torch import private_names
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import skip_own_frame

with private_names():
    from torch._C import (
        _are_functorch_transforms_active,
        _current_autograd_node,
        _current_graph_task_id,
        _is_fwd_grad_enabled,
    )
    from torch._C._autograd import _get_sequence_nr


class Function(torch.autograd.Function):
    """torch's, with a type for `apply`."""

    apply: ClassVar[Callable[..., Any]]


def may_be_differentiated(tensor: Tensor) -> bool:
    """Forward mode and `torch.func` count too, though they leave `requires_grad` alone."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def current_backward() -> int:
    """A number for the backward pass that is running on this thread."""
    return _current_graph_task_id()


def current_node() -> Node | None:
    """The node that autograd is running on this thread, or whose hooks it is running."""
    return _current_autograd_node()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running. Unlike `no_grad`, it stops both ADs."""
    return not (
        torch.is_grad_enabled() or _is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def next_node_number() -> int:
    """The number that the next autograd node made on this thread will have."""
    return _get_sequence_nr()


def nodes_behind(outputs: Iterable[Tensor | GradientEdge | None]) -> list[Node]:
    """The whole graph that led to `outputs`."""
    with no_torch_function():
        pending = [
            o.node if isinstance(o, GradientEdge) else getattr(o, "grad_fn", None) for o in outputs
        ]
    found: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    return list(found)


def nodes_since(tensors: Iterable[Tensor], first: int) -> list[Node]:
    """The nodes behind `tensors` that this thread has made since number `first`."""
    with no_torch_function():
        pending = [tensor.grad_fn for tensor in tensors]
    # Asking for `grad_fn` may itself make a node, so the range is taken afterwards.
    new = range(first, _get_sequence_nr())
    found: dict[Node, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node._sequence_nr() in new and node not in found:
            found[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    return list(found)


def metadata_of(node: Node) -> dict[Any, Any]:
    """torch's stub has this property as a method."""
    return node.metadata  # type: ignore[return-value]


def node_number(node: Node) -> int:
    return node._sequence_nr()


def set_node_number(node: Node, number: int) -> None:
    node._set_sequence_nr(number)  # type: ignore[attr-defined]


def variable_of(node: Node | None) -> Tensor | None:
    """The leaf whose gradient a node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def devices_of(nodes: Iterable[Node]) -> set[torch.device]:
    """Those that the gradients flow through. Autograd has a thread for each."""
    return {gradient.device for node in nodes for gradient in node._input_metadata}


class BackwardPass(NamedTuple):
    """One call of the engine, by `backward` or `grad`."""

    engine: Callable[..., Any]
    roots: tuple[Any, ...]
    grads: tuple[Any, ...]
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    rest: list[Any]

    @skip_own_frame
    def run(self) -> Any:
        return self.engine(*self[1:-1], *self.rest)


def wrap_engine(wrapper: Callable[[BackwardPass], Any]) -> None:
    """Has `backward` and `grad` call `wrapper`, which is to run the pass."""
    with private_names():
        run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    @functools.wraps(run)
    @skip_own_frame
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        roots, grads, retain_graph, create_graph, inputs, *rest = args
        engine = functools.partial(run, **kwargs)
        return wrapper(BackwardPass(engine, roots, grads, retain_graph, create_graph, inputs, rest))

    vars(torch.autograd)["_engine_run_backward"] = wrapped


def is_compiled(node: Node | None) -> bool:
    """Whether a node is the whole backward of a graph that AOTAutograd has compiled."""
    function = function_class(node)
    return function is not None and function.__module__.startswith("torch._functorch._aot_autograd")


def takes_a_mean(node: Node) -> bool:
    """Whether a node is the formula of a loss with `reduction="mean"`."""
    return getattr(node, "_saved_reduction", None) == 1


def function_class(node: Node | None) -> type | None:
    """The `autograd.Function` whose backward a node runs, if it is written in Python."""
    return getattr(node, "_forward_cls", None)
