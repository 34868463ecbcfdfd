"""Warning at a line that may have finished long ago, as a forward call has by its backward."""

import sys
import warnings
from functools import cache
from typing import Any


def warn_at(site: str, message: str, category: type[Warning]) -> None:
    """`warnings.warn`, as if from `site`, which is "file:line"."""
    filename, _, line = site.rpartition(":")
    if not line.isdigit():
        filename, line = site, "0"
    module, registry = _record_of(filename)
    warnings.warn_explicit(message, category, filename, int(line), module, registry)


@cache
def _record_of(filename: str) -> tuple[str, dict[Any, Any]]:
    """The module's name, by which filters match, and Python's record of what it has shown."""
    names = (
        name
        for name, module in sys.modules.copy().items()
        if getattr(module, "__dict__", {}).get("__file__") == filename
    )
    return next(names, filename), {}
