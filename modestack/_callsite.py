"""The line of the user's code that led to a call."""

import sys

Site = tuple[str, int]


def caller() -> Site:
    """The user's line that is opening a scope."""
    frame = sys._getframe(2)
    while frame.f_back is not None and (
        frame.f_code.co_name == "__enter__"
        or (module := frame.f_globals.get("__name__") or "").startswith("modestack._")
        or module in ("contextlib", "torch")
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def where(site: Site | None) -> str | None:
    return None if site is None else f"{site[0]}:{site[1]}"
