"""The places in torch where `install()` steps in, for those that have no public name."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from modestack._torch import private_names
from modestack._torch.dynamo import constant, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import exhaust, pops, push

with private_names():
    from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
    from torch.utils.checkpoint import _CheckpointFrame as CheckpointFrame

__all__ = ["CheckpointFrame", "interrupt_safe", "is_fullgraph", "rewrap_recomputed", "runs_only"]


class _Popped:
    """Takes the top mode off the stack for a `with` block, wherever an interrupt may come.

    An interrupt can end a Python function before its first line, so `__exit__` must be written in
    C. It is `str.format`, which ignores spare arguments. Looking up the field pushes the mode, and
    the result is empty, so that an exception goes on its way.
    """

    __slots__ = ("__exit__", "_popped")

    def __init__(self) -> None:
        self._popped: list[Any] = [None]
        push_back = defaultdict[int, None](partial(exhaust, map(push, self._popped)))
        self.__exit__ = partial("{0[0]!s:.0}".format, push_back)

    @skip_frame
    def __enter__(self) -> Any:
        for self._popped[0] in pops:
            return self._popped[0]


def interrupt_safe(pop_temporarily: Callable[[], Any]) -> Callable[[], Any]:
    """Stands in for the context manager with which torch's Python functions call a mode."""

    @skip_frame
    def replacement() -> Any:
        return pop_temporarily() if is_dynamo_compiling() else _Popped()

    return replacement


def rewrap_recomputed(
    recompute: Callable[..., Any], function: Callable[[Any], Any], context: Callable[[Any], Any]
) -> None:
    """Wraps the user's function and context inside a non-reentrant checkpoint's `recompute_fn`.

    Wrapping `recompute_fn` itself would not do: it enters the forward's `DeviceContext` first,
    which moves that to the bottom and pushes our own off.
    """
    cells = dict(zip(recompute.__code__.co_freevars, recompute.__closure__ or (), strict=True))
    for name, wrap in (("fn", function), ("recompute_context", context)):
        with private_names():
            if name not in cells:
                raise AttributeError(f"checkpoint's recompute_fn has no variable {name!r}")
        cells[name].cell_contents = wrap(cells[name].cell_contents)


@constant
def is_fullgraph() -> bool:
    """Whether a graph break would be an error in the code that Dynamo is tracing."""
    with private_names():
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return bool(InstructionTranslator.current_tx().one_graph)


def runs_only(module: torch.nn.Module, classes: frozenset[type]) -> bool:
    """Whether `module` is built from these very classes, with no hooks or replaced methods."""
    if _global_forward_hooks or _global_forward_pre_hooks:
        return False
    pending: list[Any] = [module]
    for part in pending:
        if type(part) not in classes:
            return False
        state = part.__dict__
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            return False
        if children := state["_modules"]:
            pending += children.values()
    return True
