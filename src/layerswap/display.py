"""Results that show as tables: as text in a terminal, and as HTML in a notebook."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from layerswap.text import printable, table

_CELL = "text-align: left; white-space: pre-wrap"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def __str__(self) -> str:
        return table(self.header, self.rows)


def as_html(parts: Sequence[str | Table]) -> str:
    def element(tag: str, text: object) -> str:
        # MathJax would take a name between dollar signs for TeX, unless they stand in elements of their own.
        safe = escape(printable(text)).replace("$", "<span>$</span>")
        return f'<{tag} style="{_CELL}">{safe}</{tag}>'

    def row(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

    def grid(part: Table) -> str:
        body = "".join(row("td", cells) for cells in part.rows)
        return f"<table><thead>{row('th', part.header)}</thead><tbody>{body}</tbody></table>"

    return "\n".join(element("p", part) if isinstance(part, str) else grid(part) for part in parts)


class Result(ABC):
    @abstractmethod
    def _parts(self, everything: bool) -> Sequence[str | Table]:
        """Paragraphs of one line each, and tables."""

    def format(self, *, all: bool = False) -> str:
        """The result as text. Like rows are merged into one, unless `all` is true."""
        return "\n\n".join(printable(p) if isinstance(p, str) else str(p) for p in self._parts(all))

    def __repr__(self) -> str:
        return self.format()

    def _repr_html_(self) -> str:
        return as_html(self._parts(False))
