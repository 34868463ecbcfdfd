"""Warnings for work that a chosen module starts, but that will be done without its mode."""

import contextlib
from collections.abc import Container
from typing import Any

from torch.fx import Proxy
from torch.nn import Module

from modestack._attach.choosing import that_run
from modestack._callsite import warn
from modestack._torch.autograd import function_class, nodes_since
from modestack._torch.custom_functions import is_foreign_checkpoint
from modestack._torch.dynamo import skip_frame
from modestack._torch.trees import leaves


@skip_frame
def warn_of_escapes(
    mode: object, module: Module, chosen: Container[Module], result: Any, first_node: int
) -> None:
    """Looks at the `result` of one run, in which `module` turned `mode` on."""
    name = type(mode).__name__
    if leaves(result, Proxy):
        if _relies_on(module, chosen):
            warn(
                f"torch.fx keeps torch.nn's layers as calls, so those in this "
                f"{type(module).__name__} will run without {name}. Choose them too, or use "
                "torch.export.",
                UserWarning,
            )
        return
    # Asking for `grad_fn` raises for some views, such as one that was made under `no_grad`.
    nodes = []
    with contextlib.suppress(RuntimeError):
        nodes = nodes_since(leaves(result), first_node)
    classes = filter(None, map(function_class, nodes))
    foreign = next(filter(is_foreign_checkpoint, classes), None)
    if foreign is not None and _relies_on(module, chosen):
        warn(
            f"{foreign.__name__} is not torch's checkpoint, so it will recompute a part of this "
            f"{type(module).__name__} without {name}. If that mode changes results, gradients "
            "will be wrong. Choose the modules inside the checkpoint too.",
            UserWarning,
        )


def _relies_on(module: Module, chosen: Container[Module]) -> bool:
    """Whether `module` holds others that do not turn the mode on by themselves."""
    return any(part not in chosen for inner in module.modules() for part in that_run(inner))
