"""Names come from a user's file. Wherever they are shown, they stay text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """The text on one line, without a terminal's control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def csv_cell(value: object) -> object:
    """A spreadsheet takes a cell that begins with one of these signs for a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip(' "').startswith(tuple("=+-@")) else text


def html_text(text: object) -> str:
    """Notebooks read what stands between dollar signs as mathematics."""
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def html_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        inner = (f'<{tag} style="text-align: left">{html_text(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(inner)}</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"
