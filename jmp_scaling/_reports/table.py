"""Reports that print as text and show as tables in a notebook."""

import collections
import html
import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"_?\d+")  # Keras names its layers "dense", "dense_1" and so on.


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

    def repeats(self, varying: Sequence[str]) -> list[list[int]]:
        """Groups the indices of rows that differ only by the numbers in the `varying` columns."""
        groups = collections.defaultdict(list)
        for index, row in enumerate(self.rows):
            cells = zip(self.header, row, strict=True)
            key = tuple(_NUMBER.sub("", cell) if name in varying else cell for name, cell in cells)
            groups[key].append(index)
        return list(groups.values())

    def folded(self, groups: Sequence[Sequence[int]]) -> "Table":
        """Returns a row for each group, with its size. The first column is its first row's."""
        rows = []
        for group in groups:
            first, *others = zip(*(self.rows[i] for i in group), strict=True)
            rows.append(
                [first[0], f"{len(group)} x" if len(group) > 1 else "", *map(_starred, others)]
            )
        return Table([self.header[0], "", *self.header[1:]], rows).without_empty_columns()

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            items = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        return f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"


def _starred(cells: Sequence[str]) -> str:
    """Returns the longest cell, with a star for each number that the others do not share."""

    def star(number: re.Match[str]) -> str:
        position = len(_NUMBER.findall(number.string[: number.start()]))
        is_shared = all(_NUMBER.findall(c)[position : position + 1] == [number[0]] for c in cells)
        return number[0] if is_shared else re.sub(r"\d+", "*", number[0])

    return _NUMBER.sub(star, max(cells, key=len))


def as_text(parts: Sequence[str | Table]) -> str:
    return "\n\n".join(part if isinstance(part, str) else part.text() for part in parts)


class Report:
    """The base class of reports. A subclass returns its paragraphs and tables from `_parts`."""

    def _parts(self) -> Sequence[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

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
