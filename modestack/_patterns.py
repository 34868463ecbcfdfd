"""Patterns for names of modules and for addresses: `*` is any run of characters."""

import re
from collections.abc import Callable, Iterable


def matcher(patterns: str | Iterable[str]) -> Callable[[str], bool]:
    """A test of whether the whole of a name matches one of `patterns`."""
    expressions = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{pattern!r} is not a pattern: pass a string such as 'layers.*.mlp'")
        expressions.append(".*".join(map(re.escape, pattern.split("*"))))
    match = re.compile("|".join(expressions), re.DOTALL).fullmatch
    return lambda name: bool(expressions) and match(name) is not None
