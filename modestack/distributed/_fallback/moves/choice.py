"""Whether a call has a rule here, and what that rule is told."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from modestack._torch import autograd
from modestack._torch.dtensor import Spec
from modestack._torch.operators import Operator, honouring_conjugates
from modestack.distributed._base.layout import Layout
from modestack.distributed._fallback.moves import (
    diagonals,
    factories,
    indexing,
    joins,
    masks,
    patches,
    reshapes,
    scans,
    shifts,
    slices,
    windows,
)
from modestack.distributed._fallback.moves.rule import Move
from modestack.distributed._fallback.plan import is_simple
from modestack.distributed._fallback.planning import checked

_FAMILIES = diagonals, factories, indexing, joins, reshapes, scans, shifts, slices, windows
_RULES = {op: rule for family in _FAMILIES for op, rule in family.RULES.items()}
_REWRITING = masks, patches, scans, shifts, slices, windows
_REWRITES = {op: rewrite for family in _REWRITING for op, rewrite in family.REWRITES.items()}


def by_moving(
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    specs: list[Spec],
    source: Layout | None,
    sources: dict[int, Layout],
    inside: Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any],
) -> Any:
    """The call's result, or NotImplemented.

    A gradient that is made by moving elements is best sharded as its tensor was. So forward notes
    that layout in `sources`, under the number of the node, and backward is given it as `source`.
    `inside` calls a function under the fallback again.
    """
    if not op.is_pointwise and args and isinstance(args[0], DTensor) and args[0].requires_grad:
        sources.setdefault(autograd.next_node_number() - 1, Layout.of(args[0]))
    if (op.op not in _RULES and op.op not in _REWRITES) or not all(map(is_simple, specs)):
        return NotImplemented
    mesh = specs[0].mesh
    if source and (source.mesh != mesh or source.simple is not source):
        source = None
    dividing = frozenset(i for s in specs for i, p in enumerate(s.placements) if p.is_shard())
    # Of a replicated gradient, only the operators that make it larger have anything to shard.
    enlarges = op.name.endswith("_backward") or op.op in factories.RULES
    if not dividing and not (source and source.dividing and enlarges):
        return NotImplemented
    if dividing and op.op in _REWRITES:
        result = inside(_REWRITES[op.op], args, kwargs)
        if result is not NotImplemented:
            return result
    if op.op not in _RULES or (expected := checked(op, args, kwargs)) is None:
        return NotImplemented
    with honouring_conjugates():
        return _RULES[op.op](Move(mesh, expected, source, dividing), *args, **kwargs)
