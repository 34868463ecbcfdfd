"""How a `Trace` prints."""

import html
from collections.abc import Sequence

from modestack._tables import as_table
from modestack.modes._summaries import Summary
from modestack.modes._trace_rows import Row

_HEADER = ("address", "shape", "dtype", "min", "max", "site")
_SHOWN = 2000  # A longer table loses its middle.


def as_text(rows: Sequence[Row], dropped: int) -> str:
    return as_table([_HEADER, *_lines(rows, dropped)])


def as_html(rows: Sequence[Row], dropped: int) -> str:
    def markup(line: Sequence[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in line)
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join(markup(line, "td") for line in _lines(rows, dropped))
    return f"<table><thead>{markup(_HEADER, 'th')}</thead><tbody>\n{body}\n</tbody></table>"


def _lines(rows: Sequence[Row], dropped: int) -> list[Sequence[str]]:
    def remark(text: str) -> list[Sequence[str]]:
        return [(text, *[""] * (len(_HEADER) - 1))]

    end = remark(f"... and {dropped:,} not listed") if dropped else []
    if len(rows) <= _SHOWN:
        return [*map(_cells, rows), *end]
    first, last = rows[: _SHOWN // 2], rows[-_SHOWN // 2 :]
    gap = remark(f"... {len(rows) - _SHOWN:,} more")
    return [*map(_cells, first), *gap, *map(_cells, last), *end]


def _cells(row: Row) -> Sequence[str]:
    low = high = "-"
    if isinstance(summary := row.summary, Summary):
        digits = 5 if row.dtype.is_floating_point or row.dtype.is_complex else 15
        low, high = f"{summary.min:.{digits}g}", f"{summary.max:.{digits}g}"
    shape = "?" if row.shape is None else str(row.shape)
    return row.address, shape, str(row.dtype).removeprefix("torch."), low, high, row.site
