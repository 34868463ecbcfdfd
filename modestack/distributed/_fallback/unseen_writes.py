"""Warning of a write outside `on_mesh` that a linked view or base will miss.

No mode is on there, and DTensor has no hook for writes, so its in-place methods are wrapped. The
write cannot be passed on instead: that takes every rank, and one rank alone may be making it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from modestack._callsite import users_line
from modestack._torch.dynamo import skip_own_frame
from modestack._torch.names import IN_PLACE_OPERATORS
from modestack._torch.operators import operators_named
from modestack.distributed._base.warn_at import warn_at

# How many writes to a tensor's memory have been passed on, or None if nothing is linked to it.
Count = Callable[[Tensor], int | None]

_MESSAGE = (
    "this write was made outside on_mesh, to a view that had to be copied between the ranks or to "
    "the base of one, so the other does not see it. Write inside the block, or clone the view."
)


@functools.cache
def warn_of_unseen_writes(count: Count) -> None:
    """From the first call on."""
    names = [name for name in dir(Tensor) if name.endswith("_") and _writes(name)]
    for name in [*names, *IN_PLACE_OPERATORS.intersection(dir(Tensor))]:
        setattr(DTensor, name, _watched(name, count))


def _writes(name: str) -> bool:
    if name.startswith("_") or name == "requires_grad_":  # Its schema marks a write too.
        return False
    operators = operators_named(getattr(torch.ops.aten, name, None))
    return any(op.written and not op.changes_geometry for op in operators)


def _watched(name: str, count: Count) -> Callable[..., Any]:
    @functools.wraps(getattr(Tensor, name))
    @skip_own_frame
    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        before = None if torch.compiler.is_compiling() else count(self)
        result = getattr(Tensor, name)(self, *args, **kwargs)
        if before is not None and count(self) == before:
            warn_at(users_line(), _MESSAGE, UserWarning)
        return result

    return method
