"""Finding and replacing the tensors among a call's arguments or results.

`torch.utils._pytree` does the same, but takes several times as long as a small torch call.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def leaves(tree: Any, kind: type | tuple[type, ...] = Tensor) -> list[Any]:
    """Every `kind` inside nested lists, tuples and dicts, in order."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    found = []
    if isinstance(tree, (list, tuple)):
        for item in tree:
            if isinstance(item, kind):
                found.append(item)
            elif isinstance(item, (list, tuple, dict)) and item:
                found += leaves(item, kind)
    return found


def replaced(
    tree: Any, change: Callable[[Any], Any], kind: type | tuple[type, ...] = Tensor
) -> Any:
    """`tree` with `change` applied to what `leaves` finds, in the same order."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: replaced(item, change, kind) for key, item in tree.items()}
    if isinstance(tree, list):
        return [replaced(item, change, kind) for item in tree]
    if isinstance(tree, tuple):
        return tuple([replaced(item, change, kind) for item in tree])
    return tree
