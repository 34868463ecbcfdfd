"""The only package that names torch's private API. Differences between releases live here."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

TESTED_RELEASES = ("2.11", "2.13", "2.16")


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
