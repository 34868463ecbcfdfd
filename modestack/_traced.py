"""Passing a call on while Dynamo traces it."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from ._torch.dynamo import called_by_graph, constant, is_checkpoint
from ._torch.overridable import reveal
from ._torch.stack import pop, push


class graphs:
    """Whether any compiled graph has our modes in it. Until then, no call needs to look."""

    exist = False
    made = staticmethod(called_by_graph)


def note_graph() -> None:
    graphs.exist = True
    reveal()


@constant
def _is_checkpoint(func: object) -> bool:
    return is_checkpoint(func)


def forward(
    mode: TorchFunctionMode, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Passes on a call that `mode` does not handle."""
    if _is_checkpoint(func):
        # Dynamo traces the checkpointed function last, when every mode has been popped.
        function = args[0]

        def with_mode(*inputs: Any, **options: Any) -> Any:
            push(mode)
            try:
                return function(*inputs, **options)
            finally:
                pop()

        push(mode)  # the body may change the stack only if this frame already has
        pop()
        return func(with_mode, *args[1:], **kwargs)
    return func(*args, **kwargs)
