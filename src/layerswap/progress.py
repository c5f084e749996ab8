"""What layerswap is busy with, on one line of stderr."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from time import perf_counter
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.text import Text

from layerswap.text import first_few, printable

T = TypeVar("T")
_LOG_EVERY = 10.0  # seconds of compiling between two lines in a log


@dataclass
class _Tally:
    """What has been compiled since the last line."""

    kernels: list[str] = field(default_factory=list)  # by the names of their formulas
    seconds: float = 0.0

    def line(self) -> str:
        count = f" ({len(self.kernels)} kernels)" * (len(self.kernels) > 1)
        return f"layerswap: compiled {first_few(dict.fromkeys(self.kernels))}{count} in {self.seconds:.1f} s"


_tally = _Tally()
_told: set[str] = set()  # the formulas that a line has named


def _busy(doing: str) -> AbstractContextManager[object]:
    """Show `doing` while the block runs. A log gets nothing, since nothing can be erased there."""
    console = Console(stderr=True)
    if not (console.is_terminal or (console.is_jupyter and find_spec("ipywidgets"))):
        return nullcontext()
    line = Text(f"layerswap: {doing} ...")
    return Live(
        line,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


@contextmanager
def compiling(formula: str, at: int = 0, count: int = 1) -> Iterator[None]:
    """Show the wait for one of `count` kernels.

    A formula's first kernels leave a line behind, and so does each long stretch of more.
    """
    name, start = printable(formula), perf_counter()
    with _busy(f"compiling {name}" + f", kernel {at + 1} of {count}" * (count > 1)):
        yield
    _tally.kernels.append(name)
    _tally.seconds += perf_counter() - start
    if (at + 1 == count and name not in _told) or _tally.seconds >= _LOG_EVERY:
        print(_tally.line(), file=sys.stderr, flush=True)
        _told.add(name)
        _tally.kernels, _tally.seconds = [], 0.0


def counted(items: Sequence[T], doing: str) -> Iterator[T]:
    """`items`, with a count on show. No thread refreshes it, which would disturb timings."""
    for at, item in enumerate(items):
        with _busy(f"{doing} {at + 1} of {len(items)}"):
            yield item
