"""Operators that only move elements. Along a sharded dim, each rank fetches those of its result.

They are rules of the fallback, below autograd, so torch's own formulas differentiate them, to any
order and through writes to views, by calling other operators of the same kind.
"""

from modestack.distributed._fallback.moves import joins, reshapes, shifts, slices, windows
from modestack.distributed._fallback.moves.rule import Move, Rule, as_view

__all__ = ["MOVES", "Move", "as_view"]

MOVES: dict[object, Rule] = (
    joins.RULES | reshapes.RULES | shifts.RULES | slices.RULES | windows.RULES
)
