"""Keeps other people's modes out of a running graph, if `attach` is what has turned them on.

Before torch 2.16 a graph runs with the modes still on, though their work is in it already. Our
own layers ignore the calls that a graph makes. Someone else's mode would be applied twice.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from modestack._torch import private_names
from modestack._torch.dynamo import is_ours
from modestack._torch.function_modes import call_under, entries

attached_modes: Callable[[], list[Any]] = list
"""Lists the modes that are attached to some model. `_carry`, which lies above us, sets it."""


def is_attached(mode: object) -> bool:
    return any(mode is other for other in attached_modes())


def _other_peoples() -> list[Any]:
    return [mode for mode in attached_modes() if not is_ours(type(mode).__torch_function__)]


def _without_attached(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        ids = set(map(id, _other_peoples()))
        return call_under([e for e in entries() if id(e) not in ids], graph, *args, **kwargs)

    return run


def wrap_compiler(module: ModuleType) -> None:
    """Takes `torch._dynamo.output_graph`."""
    with private_names():
        original = module.OutputGraph.call_user_compiler

    @functools.wraps(original)
    def call_compiler(output: Any, *args: Any, **kwargs: Any) -> Any:
        graph = original(output, *args, **kwargs)
        # A graph is reused under any mode of the same class.
        classes = set(map(type, _other_peoples()))
        if output.export or classes.isdisjoint(map(type, output.torch_function_mode_stack)):
            return graph
        return _without_attached(graph)

    module.OutputGraph.call_user_compiler = call_compiler
