"""One line of progress on stderr."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import TypeVar

from layerswap.text import printable

T = TypeVar("T")
_QUIET = 3.0  # seconds without a word, so that short work prints nothing and a log stays short


def progress(items: Sequence[T], doing: str, name: Callable[[T], str] = str) -> Iterator[T]:
    """`items`, with a line now and then that says which one is in hand."""
    last = monotonic()
    for number, item in enumerate(items, 1):
        if monotonic() - last > _QUIET:
            line = f"layerswap: {doing} {name(item)} ({number} of {len(items)})"
            print(printable(line), file=sys.stderr, flush=True)
            last = monotonic()
        yield item
