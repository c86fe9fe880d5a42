"""Reports that print as text and show as tables in a notebook."""

import html
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def abridged(self, total: int, attribute: str) -> list["str | Table"]:
        """Itself as the worst rows of `total`, with a line that says where the others are."""
        if len(self.rows) < total:
            return [
                self,
                f"These are the worst {len(self.rows)} of {total}. All are in .{attribute}.",
            ]
        return [self] if total else []

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        return f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"


class Report:
    """Paragraphs and tables."""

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
    """`file:line`, with a notebook cell's label in place of the temporary file behind it."""
    file, _, line = source.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(file) if shell else None
    return f"{label[1]}:{line}" if label else source


def short_source(source: str) -> str:
    """The same without the folder."""
    return os.path.basename(readable_source(source))
