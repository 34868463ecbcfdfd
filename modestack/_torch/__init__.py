"""The only package that names torch's private API. Differences between releases live here."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

TESTED_RELEASES = ("2.11", "2.13", "2.14", "2.16")


@contextmanager
def private_names() -> Iterator[None]:
    """Goes around every import of a private name, so that losing one gives a useful error."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"modestack needs a private name that torch {torch.__version__} lacks ({error}). "
            f"It was tested with torch {', '.join(TESTED_RELEASES)}: install one of those, "
            "or a newer modestack."
        ) from error


@cache
def require_in_source(file: str, text: str) -> None:
    """For a name that we look for in frames, where losing it would otherwise go unnoticed."""
    package = Path(torch.__file__)
    if package.suffix != ".py" or not package.exists():
        return  # a frozen application has no source to check
    path = package.parent / file
    with private_names():
        if not path.exists() or text not in path.read_text(encoding="utf-8"):
            raise AttributeError(f"torch/{file} has no {text!r}")
