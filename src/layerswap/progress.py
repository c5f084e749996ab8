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


@dataclass
class _Cell:
    """One run of a notebook's cell. Its line can be rewritten whatever has been printed since."""

    number: int
    display: Any = None
    kernels: list[str] = field(default_factory=list)  # by the names of their formulas
    seconds: float = 0.0

    def show(self, busy: str) -> None:
        from IPython.display import DisplayHandle

        count = f" ({len(self.kernels)} kernels)" * (len(self.kernels) > 1)
        done = f"compiled {', '.join(dict.fromkeys(self.kernels))}{count} in {self.seconds:.1f} s"
        text = "; ".join(filter(None, (done * bool(self.kernels), busy)))
        bundle = {"text/plain": text and f"layerswap: {text}"}
        if self.display is None:
            self.display = DisplayHandle()
            self.display.display(bundle, raw=True)
        else:
            self.display.update(bundle, raw=True)


_last_cell = _Cell(0)
_announced: set[str] = set()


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
def compiling(formula: str) -> Iterator[None]:
    """Outside a notebook, only a formula's first kernel leaves a line behind."""
    name, cell, start = printable(formula), _cell(), perf_counter()
    with _busy(f"compiling {name}"):
        yield
        seconds = perf_counter() - start
        if cell:
            cell.kernels.append(name)
            cell.seconds += seconds
    if not cell and name not in _announced:
        _announced.add(name)
        print(f"layerswap: compiled {name} in {seconds:.1f} s", file=sys.stderr, flush=True)


def counted(items: Sequence[T], doing: str) -> Iterator[T]:
    """`items`, with a count on show. No thread refreshes it, which would disturb timings."""
    for at, item in enumerate(items):
        with _busy(f"{doing} {at + 1} of {len(items)}"):
            yield item
