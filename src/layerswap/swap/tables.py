"""What plans and reports have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, overload

from torch import nn

from layerswap.display import Result
from layerswap.errors import LayerSwapError
from layerswap.text import first_few

Row = TypeVar("Row")
_FEWEST = 3  # like rows that are worth folding


class Rows(Sequence[Row], Result):
    """Rows that show as a table, at a prompt too."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = list(rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows | list | tuple) and self.rows == list(other)

    def _groups(self, everything: bool, key: Callable[[Row], Hashable]) -> list[list[Row]]:
        """The rows of the table, in the model's order. Those with one key fold into the first of them."""
        if everything:
            return [[row] for row in self]
        alike: dict[Hashable, list[int]] = {}
        for at, row in enumerate(self):
            alike.setdefault(key(row), []).append(at)
        groups = [group for group in alike.values() if len(group) >= _FEWEST]
        groups += ([at] for group in alike.values() if len(group) < _FEWEST for at in group)
        return [[self.rows[at] for at in group] for group in sorted(groups)]

    def _folding_note(self, groups: Sequence[object], ways: str = "--all or .format(all=True)") -> list[str]:
        return [f"Like rows are merged; {ways} lists each."] * (len(groups) < len(self))


def first_of(names: Sequence[str]) -> str:
    return first_few(map(shown, names), 1)


def gist(reason: str | None) -> str:
    """`reason` without the layers' names and the numbers, in which like rows differ."""
    return re.sub(r"\w+(\.\w+)+|\d+", "", reason or "")


def common_reason(reasons: Sequence[str | None]) -> str:
    return (reasons[0] or "") + " (the others differ in detail)" * (len(set(reasons)) > 1)


def shown(name: str) -> str:
    return name or "(the model)"


def require_model(model: object, call: str) -> None:
    if not isinstance(model, nn.Module):
        hint = "; call .module() on it" if type(model).__name__ == "ExportedProgram" else ""
        raise LayerSwapError(f"ls.{call} takes a torch.nn.Module first, not a {type(model).__name__}{hint}")
