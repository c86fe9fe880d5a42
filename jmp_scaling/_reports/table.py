"""Reports that print as text and show as tables in a notebook."""

import html
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Rows of text cells under a header."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def abridged(self, total: int, attribute: str) -> list["str | Table"]:
        """Returns this table, and if it has fewer than `total` rows, a note on where all are."""
        if len(self.rows) < total:
            note = f"These are the worst {len(self.rows)} of {total}. All are in .{attribute}."
            return [self, note]
        return [self] if total else []

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        return f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"


class Report:
    """The base class of reports. A subclass returns its paragraphs and tables from `_parts`."""

    def _parts(self) -> Sequence[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(p if isinstance(p, str) else p.text() for p in self._parts())

    def _repr_html_(self) -> str:
        return "".join(
            f'<p style="white-space:pre-wrap">{html.escape(p)}</p>'
            if isinstance(p, str)
            else p.html()
            for p in self._parts()
        )


def readable_source(source: str) -> str:
    """Returns `file:line`, with a notebook cell's label in place of the cell's temporary file."""
    file, _, line = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(file) if shell else None
    return f"{label[1]}:{line}" if label else source


def short_source(source: str) -> str:
    """Returns `readable_source(source)` without the folder."""
    return os.path.basename(readable_source(source))
