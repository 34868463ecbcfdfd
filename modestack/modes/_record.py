"""Counting and timing calls."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from typing_extensions import override

import modestack as ms
from modestack._tables import as_table
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling
from modestack._torch.has_values import jit_tracing
from modestack._torch.names import name_of
from modestack._torch.trees import leaves
from modestack.modes._at_exit import print_at_exit

_DISTINCT = 32  # shapes, and sites, that are told apart for one function
_OPERANDS = 8  # tensors of one call whose shapes are kept
_SHOWN = 3  # shapes, and sites, that the table shows for one function

# A snapshot may take one Record to many threads. A finaliser or a signal handler may make a torch
# call on the thread that holds the lock, and a fork may leave behind the thread that holds it.
_lock = threading.RLock()


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


@dataclass
class Row:
    """What is known of one function's calls."""

    calls: int = 0
    seconds: float = 0.0
    shapes: Counter[str] = field(default_factory=Counter)
    sites: Counter[str] = field(default_factory=Counter)


class Record(ms.Mode):
    """Counts and times calls, with their shapes and sites. It prints as a table.

    `rows` has the figures, by function name. If the mode is still on when the program ends, as it
    is under `modestack run`, the table goes to stderr.
    """

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        _add_fork_hook()
        print_at_exit(Record)

    @override
    def __repr__(self) -> str:
        return "Record()"

    @override
    def cache_key(self) -> Hashable:
        return ()  # what it has seen changes no result

    @override
    def fallback(self, call: ms.Call) -> Any:
        if getattr(call.func, "__name__", "") in ("__get__", "__set__", "__delete__"):
            return call.proceed()
        if is_dynamo_compiling():
            break_graph()
        with no_torch_function():
            shapes = _shapes(call)
        start = time.perf_counter()
        try:
            return call.proceed()
        finally:
            self._add(name_of(call.func), time.perf_counter() - start, shapes, call.site)

    def _add(self, name: str, seconds: float, shapes: str, site: str) -> None:
        row = self.rows.get(name) or self.rows.setdefault(name, Row())
        with _lock:
            row.calls += 1
            row.seconds += seconds
            for counts, key in ((row.shapes, shapes), (row.sites, site)):
                counts[key if key in counts or len(counts) < _DISTINCT else "others"] += 1

    @override
    def __str__(self) -> str:
        table = [("function", "calls", "ms", "shapes", "sites")]
        # Calls may be added meanwhile, even on this thread, so this reads copies and takes no lock.
        for name, row in sorted(self.rows.copy().items(), key=lambda item: -item[1].seconds):
            figures = str(row.calls), f"{row.seconds * 1e3:.3f}"
            table.append((name, *figures, _commonest(row.shapes), _commonest(row.sites)))
        return as_table(table, numbers=[1, 2])


def _shapes(call: ms.Call) -> str:
    tensors = leaves((call.args, call.kwargs))
    return " ".join(map(_shape, tensors[:_OPERANDS])) + " ..." * (len(tensors) > _OPERANDS)


def _shape(tensor: Tensor) -> str:
    if not jit_tracing():  # which would make the sizes tensors of its graph
        with contextlib.suppress(RuntimeError):  # a nested tensor, or a lazy parameter
            return str(tuple(tensor.shape))
    return "(?)"


def _commonest(counts: Counter[str]) -> str:
    shown = [key or "-" for key, _ in counts.copy().most_common(_SHOWN)]
    return "; ".join(shown + ["..."] * (len(counts) > _SHOWN))


@functools.cache
def _add_fork_hook() -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_replace_lock)
