"""The parts of a container's key, kept once however many keys have them.

Python hashes and compares a tuple anew at each place where it occurs, so as plain tuples the key of
`a = [a, a]`, repeated n times, would take 2**n steps. `Parts` remembers its hash, and equal ones
are one object, which a tuple's `==` passes over without looking inside.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from typing_extensions import override

Items = tuple[Any, ...] | frozenset[Any]


class Parts:
    """It equals its items, and hashes as they do. Get one from `shared`."""

    __slots__ = ("__weakref__", "_hash", "_items")

    def __init__(self, items: Items) -> None:
        self._items = items
        self._hash = hash(items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    @override
    def __hash__(self) -> int:
        return self._hash

    @override
    def __eq__(self, other: object) -> bool:
        if isinstance(other, Parts):  # two threads at once may each make one
            return self._hash == other._hash and self._items == other._items
        return self._items == other

    @override
    def __reduce__(self) -> tuple[Callable[[Items], "Parts"], tuple[Items]]:
        return shared, (self._items,)


_live: weakref.WeakValueDictionary[Items, Parts] = weakref.WeakValueDictionary()


def shared(items: Items) -> Parts:
    parts = _live.get(items)
    if parts is None:
        parts = _live[items] = Parts(items)
    return parts
