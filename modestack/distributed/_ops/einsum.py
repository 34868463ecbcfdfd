"""Which equations of `einsum` are the products of attention, with both operands sharded."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from modestack.distributed._base.layout import Layout


class Product(NamedTuple):
    """An equation as a `matmul`. The strings have a letter for each dim."""

    swapped: bool  # whether the second operand has the rows
    left: tuple[str, str]  # as it is given, and as `matmul` takes it
    right: tuple[str, str]
    result: tuple[str, str]  # as `matmul` gives it, and as it is wanted


@lru_cache(maxsize=1024)
def as_product(equation: str, first: Layout, second: Layout) -> Product | None:
    """None unless one operand's rows are sharded, and the other's shards must visit them."""
    if not (found := _letters(equation, (len(first.shape), len(second.shape)))):
        return None
    *operands, result = found
    sharded = [
        {letters[dim] for dim in layout.sharded_dims}
        for letters, layout in zip(operands, (first, second), strict=True)
    ]
    summed = set("".join(operands)) - set(result)
    if len(summed) != 1 or not all(summed <= set(letters) for letters in operands):
        return None
    (inner,) = summed
    for i in (0, 1):
        left, right = operands[i], operands[1 - i]
        rows = sorted(sharded[i] - set(right))
        columns = sorted(set(right) - set(left), key=lambda c: (c in sharded[1 - i], c))
        if rows and columns and sharded[1 - i] & {inner, columns[-1]}:
            row, column = rows[-1], columns[-1]
            batch = "".join(c for c in result if c not in (row, column))
            return Product(
                bool(i),
                (left, batch + row + inner),
                (right, batch + inner + column),
                (batch + row + column, result),
            )
    return None


def arranged(tensor: Tensor, given: str, wanted: str) -> Tensor:
    """A view with the `wanted` dims. Those that are not `given` have size 1."""
    tensor = tensor.permute([given.index(c) for c in wanted if c in given])
    for dim, letter in enumerate(wanted):
        if letter not in given:
            tensor = tensor.unsqueeze(dim)
    return tensor


def _letters(equation: str, ndims: Sequence[int]) -> list[str] | None:
    """Those of each operand and of the result, with digits for the dims of an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    plain = "".join(term.replace("...", "", 1) for term in (*terms, result))
    if len(terms) != len(ndims) or not (plain.isascii() and plain.isalpha()):
        return None
    if not arrow:
        result = "..." + "".join(sorted(c for c in plain if plain.count(c) == 1))
    hidden = [max(n - len(t.replace("...", "")), 0) for t, n in zip(terms, ndims, strict=True)]
    found = [
        term.replace("...", "9876543210"[10 - count :])
        for term, count in zip((*terms, result), (*hidden, max(hidden)), strict=True)
    ]
    fits = [len(term) for term in found[:-1]] == list(ndims)
    is_known = set(found[-1]) <= set("".join(found[:-1]))
    return found if fits and is_known and all(len(set(t)) == len(t) for t in found) else None
