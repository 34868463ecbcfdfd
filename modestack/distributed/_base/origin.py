"""Which of the user's calls a message or a gather belongs to.

In forward that is the call that is running on this thread. Backward may run on another thread,
long after, so each call leaves its origin on the autograd nodes that it made.
"""

import itertools
import threading
from collections.abc import Iterable
from typing import Literal, NamedTuple
from weakref import WeakSet

from torch import Tensor
from torch.autograd.graph import Node

from modestack._callsite import users_line
from modestack._torch import autograd

Strict = bool | Literal["all"]


class Origin(NamedTuple):
    operator: str
    module: str | None = None
    site: str | None = None  # None stands for the user's line that is running now.
    strict: Strict = False
    backward: bool = False
    # Whether a gather tells the user nothing new: they asked for it, or it has been announced.
    may_gather: bool = False


class _Running(threading.local):
    origin: Origin | None = None


_running = _Running()


class attributed_to:
    """A block whose work belongs to `origin`. It is a class, since every call opens one."""

    __slots__ = ("_origin", "_outer")

    def __init__(self, origin: Origin | None) -> None:
        self._origin, self._outer = origin, _running.origin

    def __enter__(self) -> None:
        _running.origin = self._origin

    def __exit__(self, *_: object) -> None:
        _running.origin = self._outer


def current_origin() -> Origin | None:
    if _running.origin is not None or (node := autograd.current_node()) is None:
        return _running.origin
    return autograd.metadata_of(node).get(Origin)


def for_backward(origin: Origin) -> Origin:
    return origin._replace(site=origin.site or users_line(), backward=True)


def operator_name(func: object) -> str:
    return getattr(func, "__name__", "").partition(".")[0]


def label(nodes: Iterable[Node], origin: Origin) -> None:
    """Leaves `origin` on `nodes`, and marks them as a part of a sharded graph."""
    mark = new_mark()
    for node in nodes:
        autograd.metadata_of(node).update({Origin: origin, Mark: mark})


def is_labelled(node: Node) -> bool:
    return Origin in autograd.metadata_of(node)


def label_nodes(results: Iterable[Tensor], first_node: int, origin: Origin) -> None:
    """Labels the nodes behind `results` that were made since number `first_node`, and have none."""
    if nodes := autograd.nodes_since(results, first_node):
        label(itertools.filterfalse(is_labelled, nodes), for_backward(origin))


class Mark:
    """Held by nodes that are still to run. While there is none, no graph needs to be looked at."""

    __slots__ = ("__weakref__",)


marks: WeakSet[Mark] = WeakSet()


def new_mark() -> Mark:
    marks.add(mark := Mark())
    return mark
