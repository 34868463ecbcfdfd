"""A cache whose key is a fingerprint."""

import functools
import inspect
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, overload

from modestack._fingerprint.summary import Fingerprint, changes, fingerprint, never_repeats
from modestack._torch.dynamo import skip_own_frame

_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)
_RECALL = 128  # how many keys `last_miss` looks at


class CacheInfo(NamedTuple):
    """`hits`, `misses`, `maxsize` and `currsize`, as for `functools.lru_cache`."""

    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Cached(Protocol[_R_co]):
    """The type of a function that `cache_by_layout` has decorated."""

    def __call__(self, *args: Any, **kwargs: Any) -> _R_co: ...

    def cache_info(self) -> CacheInfo:
        """The counts so far."""

    def cache_clear(self) -> None:
        """Forgets the results, the counts and the last miss."""

    def last_miss(self) -> str | None:
        """How the last call that missed differed from the nearest cached one, or that its result
        had been evicted. None before any miss."""


class _Cache(Generic[_R]):
    def __init__(self, maxsize: int | None) -> None:
        self.maxsize = maxsize
        self.lock = threading.RLock()  # dropping a result may run code that calls us
        self.cache_clear()

    def cache_clear(self) -> None:
        """Forgets the results, the counts and the last miss."""
        with self.lock:
            self.hits = self.misses = 0
            self.missed: tuple[Fingerprint, list[Fingerprint], bool] | None = None
            self.evicted: deque[Fingerprint] = deque(maxlen=_RECALL)
            self.results: OrderedDict[Fingerprint, _R] = OrderedDict()

    def cache_info(self) -> CacheInfo:
        with self.lock:
            return CacheInfo(self.hits, self.misses, self.maxsize, len(self.results))

    def last_miss(self) -> str | None:
        """How the last call that missed differed from the nearest one cached. None before any."""
        if (missed := self.missed) is None:
            return None
        key, known, evicted = missed
        if reason := never_repeats(key):
            return reason
        if evicted:
            return f"its result had been evicted (maxsize={self.maxsize})"
        if not known:
            return "first call: the cache was empty"
        nearest = min((list(changes(old, key)) for old in known), key=lambda c: sum(map(len, c)))
        return "; ".join(phrases[0] for phrases in nearest)

    @skip_own_frame
    def get(self, key: Fingerprint, compute: Callable[[], _R]) -> _R:
        with self.lock:
            results = self.results
            if key in results:
                self.hits += 1
                results.move_to_end(key)
                return results[key]
            self.misses += 1
            recent = list(itertools.islice(reversed(results), _RECALL))
            self.missed = key, recent, key in self.evicted
        # Not under the lock: the function may recurse, or wait for another thread or rank.
        result = compute()
        with self.lock:
            if results is self.results and not never_repeats(key):  # else cleared meanwhile
                result = results.setdefault(key, result)
                if self.maxsize is not None and len(results) > self.maxsize:
                    self.evicted.append(results.popitem(last=False)[0])
        return result


@overload
def cache_by_layout(fn: Callable[..., _R], /, *, maxsize: int | None = 128) -> Cached[_R]: ...
@overload
def cache_by_layout(*, maxsize: int | None = 128) -> Callable[[Callable[..., _R]], Cached[_R]]: ...
def cache_by_layout(fn: object = None, /, *, maxsize: int | None = 128) -> Any:
    """Caches a function's results by the `fingerprint` of each call: not by tensors' values.

    It keeps the `maxsize` most recently used, or all if that is None. Threads share the cache;
    two that miss at once both run the function, and both get the result that came first.
    """
    if maxsize is not None and type(maxsize) is not int:
        raise TypeError(f"maxsize must be an int or None, not {maxsize!r}")
    if maxsize is not None and maxsize < 0:
        raise ValueError(f"maxsize must not be negative, and is {maxsize}")
    if fn is None:
        return functools.partial(cache_by_layout, maxsize=maxsize)
    if not callable(fn):
        raise TypeError(f"cache_by_layout takes a function, or maxsize= by name, not {fn!r}")
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(fn) for test in lazy):
        raise TypeError(f"cache_by_layout cannot cache {fn!r}: its result can be used only once")
    cache: _Cache[Any] = _Cache(maxsize)
    # Only a function with **kwargs can tell in what order they came.
    ordered = not inspect.isfunction(fn) or fn.__code__.co_flags & inspect.CO_VARKEYWORDS

    @functools.wraps(fn)
    @skip_own_frame
    def cached(*args: Any, **kwargs: Any) -> Any:
        key = fingerprint(*args, **(kwargs if ordered else dict(sorted(kwargs.items()))))
        return cache.get(key, functools.partial(fn, *args, **kwargs))

    for name in ("cache_info", "cache_clear", "last_miss"):
        setattr(cached, name, getattr(cache, name))
    return cached
