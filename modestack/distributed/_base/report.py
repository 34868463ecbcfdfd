"""`report`: every message and gather of a block.

Every message is a call of one of c10d's operators, whoever sends it, so a dispatch mode sees them
all. Autograd takes such a mode to its device threads, and with no report open nothing is left on.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch.distributed.tensor import DTensor
from typing_extensions import override

from modestack._callsite import entry_into, users_line
from modestack._tables import as_table
from modestack._torch import autograd
from modestack._torch.dispatch_modes import (
    EagerDispatchMode,
    dispatch_modes,
    push_dispatch_mode,
    remove_dispatch_mode,
)
from modestack._torch.dynamo import skip_frame
from modestack._torch.operators import OpOverload
from modestack._torch.trees import leaves
from modestack.distributed._base.origin import Origin, current_origin

_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor"}
# Operators spell these in several ways. The first that is part of a name, less its underscores,
# is the kind of message.
_KINDS = (
    *("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "barrier"),
    *("send", "recv", "reduce", "gather", "scatter"),
)
# The modules whose functions send the messages that a user asks for, outermost first.
_SENDERS = ("tensor._api", "distributed_c10d", "_functional_collectives")


class Row(NamedTuple):
    """The messages of one kind, or the gathers, that one line caused in one module."""

    kind: str
    operator: str
    backward: bool
    module: str | None
    site: str
    count: int  # type: ignore[assignment]
    bytes: int


class report:
    """Lists what this rank sends, receives and gathers inside the block, forward and backward.

    It prints as a table, and `rows` holds the same. It may be opened inside or outside `on_mesh`,
    and sends nothing itself. Modules are known for the calls whose forward was inside it.
    """

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, bool, str | None, str], tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._open: list[_Listener] = []

    def __enter__(self) -> Self:
        self._open.append(_Listener(self))
        push_dispatch_mode(self._open[-1])
        return self

    def __exit__(self, *_: object) -> None:
        remove_dispatch_mode(self._open.pop())

    @property
    def rows(self) -> list[Row]:
        """Named tuples of `kind`, `operator`, `backward`, `module`, `site`, `count` and `bytes`.

        They are in the order in which each first happened.
        """
        with self._lock:
            return [Row(*key, *totals) for key, totals in self._totals.items()]

    @override
    def __repr__(self) -> str:
        table = [("kind", "operator", "module", "line", "count", "bytes")]
        for kind, operator, backward, module, site, count, nbytes in self.rows:
            operator += " (backward)" * backward
            table.append((kind, operator, module or "-", site, str(count), str(nbytes)))
        return as_table(table, numbers=[4, 5])

    def _add(self, kind: str, nbytes: int, origin: Origin) -> None:
        key = kind, origin.operator, origin.backward, origin.module, origin.site or users_line()
        with self._lock:
            count, total = self._totals.get(key, (0, 0))
            self._totals[key] = count + 1, total + nbytes


class _Listener(EagerDispatchMode):
    def __init__(self, owner: report) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.owner = owner

    @classmethod
    @override
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a rank that reports would run eagerly, with other messages than the rest."""
        return True

    @override
    @skip_frame
    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and this mode sees the messages it sends.
        result = func(*args, **(kwargs or {}))
        if func.namespace in _NAMESPACES and (kind := _kind_of(func)):
            sizes = [sum(t.nbytes for t in leaves(each)) for each in (*args, leaves(result))]
            self.owner._add(kind, max(sizes), current_origin() or _outside_any_call())
        return result


def is_reporting() -> bool:
    return any(isinstance(mode, _Listener) for mode in dispatch_modes())


def add_to_reports(kind: str, nbytes: int, origin: Origin) -> None:
    for mode in dispatch_modes():
        if isinstance(mode, _Listener):
            mode.owner._add(kind, nbytes, origin)


def _kind_of(op: OpOverload) -> str | None:
    name = op.overloadpacket.__name__.replace("_", "")
    return next((kind for kind in _KINDS if kind.replace("_", "") in name), None)


def _outside_any_call() -> Origin:
    """For a message such as the user's own `full_tensor()`, or one of DDP's."""
    for module in _SENDERS:
        function, site = entry_into(f"torch.distributed.{module}")
        if function is not None and function.isidentifier() and not function.startswith("_"):
            return Origin(function, site=site)
    node = autograd.current_node()
    return Origin("-") if node is None else Origin(node.name(), backward=True)
