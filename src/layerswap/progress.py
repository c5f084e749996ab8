"""What layerswap is busy with, on one line: of stderr, or of a notebook cell's output."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

from layerswap.frames import ipython
from layerswap.text import printable

T = TypeVar("T")
_LOG_EVERY = 10.0  # seconds of compiling between two lines in a log


@dataclass
class _Tally:
    """What has been compiled so far."""

    kernels: list[str] = field(default_factory=list)  # by the names of their formulas
    seconds: float = 0.0

    def __str__(self) -> str:
        count = f" ({len(self.kernels)} kernels)" * (len(self.kernels) > 1)
        return f"compiled {', '.join(dict.fromkeys(self.kernels))}{count} in {self.seconds:.1f} s"


@dataclass
class _Cell:
    """One run of a notebook's cell. Its line can be rewritten whatever has been printed since."""

    number: int
    display: Any = None
    tally: _Tally = field(default_factory=_Tally)

    def show(self, busy: str) -> None:
        from IPython.display import DisplayHandle

        text = "; ".join(filter(None, (str(self.tally) if self.tally.kernels else "", busy)))
        bundle = {"text/plain": text and f"layerswap: {text}"}
        if self.display is None:
            self.display = DisplayHandle()
            self.display.display(bundle, raw=True)
        else:
            self.display.update(bundle, raw=True)


_last_cell = _Cell(0)
_process = _Tally()


def _cell() -> _Cell | None:
    global _last_cell
    shell = ipython()
    if not hasattr(shell, "kernel"):
        return None
    if _last_cell.number != shell.execution_count:
        _last_cell = _Cell(shell.execution_count)
    return _last_cell


@contextmanager
def _busy(doing: str) -> Iterator[None]:
    """Show `doing` while the block runs. A log file gets nothing, since nothing can be erased there."""
    cell, terminal = _cell(), sys.stderr is not None and sys.stderr.isatty()
    # A line that wrapped could not be erased.
    line = f"layerswap: {doing} ..."[: shutil.get_terminal_size().columns - 1]
    if cell:
        cell.show(f"{doing} ...")
    elif terminal:
        print(line, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if cell:
            cell.show("")
        elif terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


@contextmanager
def compiling(formula: str, at: int = 0, count: int = 1) -> Iterator[None]:
    """Show the wait for one of `count` kernels.

    Outside a notebook, a formula's first kernels leave a line behind, and so does each long stretch of more.
    """
    name, cell, start = printable(formula), _cell(), perf_counter()
    tally = cell.tally if cell else _process
    with _busy(f"compiling {name}" + f", kernel {at + 1} of {count}" * (count > 1)):
        yield
        before = tally.seconds
        tally.kernels.append(name)
        tally.seconds += perf_counter() - start
    is_first = tally.kernels.count(name) == count == at + 1
    if not cell and (is_first or before // _LOG_EVERY < tally.seconds // _LOG_EVERY):
        print(f"layerswap: {tally}", file=sys.stderr, flush=True)


def counted(items: Sequence[T], doing: str) -> Iterator[T]:
    """`items`, with a count on show. No thread refreshes it, which would disturb timings."""
    for at, item in enumerate(items):
        with _busy(f"{doing} {at + 1} of {len(items)}"):
            yield item
