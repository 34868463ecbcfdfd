from collections.abc import Callable
from typing import Any

def find_stack(get_state: int, stack_len: int, get_stack_at: int, expected: list[Any], /) -> bool:
    """Given the addresses of torch's functions: whether calls would now reach `expected`."""

def add_function(target: object, shown: object, owner: object, name: str, /) -> None:
    """Makes a gate for a builtin or a method. Torch shows modes `getattr(owner, name)` for it."""

def add_property(target: object, get: object, set: object | None, owner: type, /) -> None:
    """Makes a gate for a property's getter, and unless `set` is None for its setter."""

def add_items(base: type, classes: tuple[type, ...], get: object, set: object, /) -> None:
    """Makes gates for the indexing that `classes` inherit from `base`."""

def wrap_handle_torch_function(original: Callable[..., object], /) -> Callable[..., object]:
    """A gate for torch's Python functions to call instead of `original`."""

def turn_on(rules: tuple[object, ...], /) -> None:
    """Puts every gate in its slot."""

def turn_off() -> None:
    """Puts back what the slots held."""

def holds_entries() -> bool:
    """Whether a gate on this thread has popped the entries, and will push them back."""
