"""Operators that only move elements. Along a sharded dim, each rank fetches those of its result.

They are rules of the fallback, below autograd, so torch's own formulas differentiate them, to any
order and through writes to views, by calling other operators of the same kind.
"""

from modestack.distributed._fallback.moves.choice import by_moving
from modestack.distributed._fallback.moves.for_backward import place_gradients, sparing_sources
from modestack.distributed._fallback.moves.rule import as_view

__all__ = ["as_view", "by_moving", "place_gradients", "sparing_sources"]
