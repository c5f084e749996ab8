"""Helpers for messages and printed tables."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, with a space before it, or nothing."""
    near = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def first_few(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    """Such as "a, b, c and 4 more"."""
    names = list(names)
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def printable(value: object) -> str:
    """`value` as text with control characters escaped, since names come from files we did not write."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain aligned columns. No cell is cut or wrapped, so names can be searched for and copied."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
