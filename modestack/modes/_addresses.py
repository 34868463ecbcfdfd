"""Addresses, such as "layers.1.attn:softmax[0]": a module, a call's name, and a count."""

import contextlib
import difflib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import modestack as ms
from modestack._patterns import matcher
from modestack._torch.autograd import current_backward

# The outermost module's name is "", so calls that lie outside all modules need another.
OUTSIDE = "<outside>"

Patterns = str | Iterable[str]


def as_patterns(patterns: Patterns, argument: str) -> tuple[str, ...]:
    if isinstance(patterns, str):
        return (patterns,)
    if not isinstance(patterns, Iterable):
        raise TypeError(f"{argument} takes patterns such as '*:softmax[0]', not {patterns!r}")
    patterns = tuple(patterns)
    matcher(patterns)  # This raises for one that is no string.
    return patterns


def nearest(address: str, known: Iterable[str]) -> str:
    """A sentence to put after a complaint about `address`."""
    close = difflib.get_close_matches(address, set(known), n=4, cutoff=0.4)
    return f" The nearest are {', '.join(map(repr, close))}." if close else ""


class _Owner:
    """Each tool has counts of its own, since each sees a call at another time."""


class Addresses:
    """Counts one tool's calls. It must be asked once for each call that gives a tensor.

    The counts for a module's run are in `call.module_locals`, which a checkpoint restores.
    Those for calls outside all modules are here, so we have to do the same for them.
    """

    def __init__(self) -> None:
        self._owner = _Owner()
        self._outside: dict[Hashable, int] = {}
        self._at_checkpoint: dict[Hashable, int] | None = None
        self._backward: int | None = None

    def next(self, call: ms.Call) -> str:
        counts, name = call.module_locals, call.name
        module = OUTSIDE if counts is None else call.module_name
        if counts is None:
            counts = self._outside_counts()
        key = self._owner, name
        index = counts.get(key, 0)
        counts[key] = index + 1
        return f"{module}:{name}[{index}]"

    def restart(self) -> None:
        """For calls outside all modules, a block takes the place of a module's run."""
        self._outside.clear()

    def for_recompute(self) -> "Addresses":
        other = Addresses()
        other._owner, other._at_checkpoint = self._owner, dict(self._outside_counts())
        return other

    def _outside_counts(self) -> dict[Hashable, int]:
        # With `retain_graph`, each backward pass recomputes the checkpoint from its start.
        if self._at_checkpoint is not None and self._backward != current_backward():
            self._backward, self._outside = current_backward(), dict(self._at_checkpoint)
        return self._outside


@contextlib.contextmanager
def uncounted(call: ms.Call) -> Iterator[None]:
    """The calls made in this block move no tool's addresses in the module that made `call`."""
    counts: dict[Hashable, Any] = {} if call.module_locals is None else call.module_locals
    before = {key: count for key, count in counts.items() if _is_ours(key)}
    try:
        yield
    finally:
        counts.update({key: before.get(key, 0) for key in counts if _is_ours(key)})


def _is_ours(key: Hashable) -> bool:
    return isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], _Owner)
