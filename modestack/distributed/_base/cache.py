"""A cache of plans, for callers whose keys are not simply their arguments."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_T = TypeVar("_T")


class BoundedCache:
    """Drops its oldest entry when it is full. Autograd's threads may use it beside the caller's."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        try:
            return cast(_T, self._entries[key])
        except KeyError:
            pass
        except TypeError:  # A custom operator may take an argument that cannot be hashed.
            return make()
        value = make()
        with self._lock:
            if len(self._entries) >= self._size:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = value
        return value
