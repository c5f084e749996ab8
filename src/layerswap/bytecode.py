"""What a Python function says and holds, with the lambdas, comprehensions and functions within it."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def instructions_of(function: FunctionType) -> list[dis.Instruction]:
    return [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]


def names_in(function: FunctionType) -> set[str]:
    """Those of its globals and attributes."""
    return {name for code in codes_in(function.__code__) for name in code.co_names}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Its outer variables, but for those that have no value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}
