"""How the stack, a report and the ready-made modes print their rows."""

from collections.abc import Container, Sequence


def as_table(rows: Sequence[Sequence[str]], numbers: Container[int] = ()) -> str:
    """A line for each row. The columns whose indices are in `numbers` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'>' if i in numbers else '<'}{n}}}" for i, n in enumerate(widths))
    return "\n".join(line.format(*cells).rstrip() for cells in rows)
