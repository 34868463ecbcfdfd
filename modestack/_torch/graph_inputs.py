"""Has Dynamo guard on the whole shape of a DTensor, and leave alone those that it cannot copy.

Dynamo guards only on the local tensor. A length of 7 and one of 8 both give the first of two ranks
4, so that rank would reuse a graph while the other compiled a new one, with other messages.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._torch import private_names

with private_names():
    from torch._dynamo import config
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder


def guard_shapes(is_ours: Callable[[DTensor], bool], is_opaque: Callable[[DTensor], bool]) -> None:
    """For DTensors that `is_ours`. Code that uses one that `is_opaque` runs eagerly."""
    with private_names():
        original = VariableBuilder.wrap_tensor

    @functools.wraps(original)
    def wrap_tensor(builder: Any, value: Tensor) -> Any:
        if isinstance(value, DTensor) and is_ours(value):
            shape = AttrSource(AttrSource(builder.source, "_spec"), "shape")
            install_guard(shape.make_guard(_same_sizes))
            if is_opaque(value):
                unimplemented(
                    gb_type="A view of a DTensor that on_mesh has divided anew",
                    context=str(builder.source),
                    explanation="Dynamo would make it again from its base, by DTensor's own rule.",
                    hints=["Clone the view."],
                )
            # Symbols would gain nothing, and Dynamo cannot guard on those of a view's base.
            with config.patch(automatic_dynamic_shapes=False, assume_static_by_default=True):
                return original(builder, value)
        return original(builder, value)

    VariableBuilder.wrap_tensor = wrap_tensor  # type: ignore[method-assign, assignment]


def _same_sizes(builder: GuardBuilder, guard: Any) -> None:
    """Torch's own guard would tell a `torch.Size` from the tuple that a compiled graph leaves."""
    sizes = tuple(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda shape: tuple(shape) == sizes, [f"{guard.name} == {sizes}"], guard.user_stack
    )
