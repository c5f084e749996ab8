"""What plans and reports have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

from torch import nn

from layerswap.errors import LayerSwapError

Row = TypeVar("Row")


class Rows(Sequence[Row]):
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

    def __repr__(self) -> str:
        return str(self)


def shown(name: str) -> str:
    return name or "(the model)"


def require_model(model: object, call: str) -> None:
    if not isinstance(model, nn.Module):
        hint = "; call .module() on it" if type(model).__name__ == "ExportedProgram" else ""
        raise LayerSwapError(f"ls.{call} takes a torch.nn.Module first, not a {type(model).__name__}{hint}")
