"""What to tell someone whose formula fails on shapes. Most often it was written for a whole batch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.formula import Formula, FormulaKind
from layerswap.torch_private.trees import tree_leaves

_ABOUT_SHAPES = re.compile(r"size|shape|dim|unpack|broadcast|matri|channel|\b\d-?D\b", re.IGNORECASE)


def is_about_shapes(error: Exception) -> bool:
    from_torch = isinstance(error, RuntimeError | ValueError | TypeError | AssertionError)
    return isinstance(error, IndexError) or (from_torch and bool(_ABOUT_SHAPES.search(str(error))))


def what_it_sees(formula: Formula, args: Sequence[Any], read: Mapping[str, Any]) -> str:
    """The shapes of the formula's arguments, under its own names for them, and of what it `read`."""
    kind, names = FormulaKind.named(formula.kind), list(inspect.signature(formula.fn).parameters)
    given = dict(zip(names, args, strict=False))
    given |= {
        f"{names[len(args)]}.{name}": value for name, value in read.items() if isinstance(value, Tensor)
    }
    shapes = ", ".join(f"{name} is {_shape(value)}" for name, value in given.items())
    seen = f"A formula for {kind.name} sees {kind.sees}: {shapes}." if kind.sees else f"Here {shapes}."
    return f"{seen}\n{kind.otherwise}." if kind.otherwise else seen


def _shape(value: Tensor | Sequence[Tensor]) -> str:
    if not isinstance(value, Tensor):
        return f"({', '.join(map(_shape, value))})"
    return str(list(value.shape)) if value.ndim else "one number"


class Cut(NamedTuple):
    """An operation that made a piece of an axis whose length is a symbol, such as `(H + 4) // 5` of `H`."""

    operation: str
    where: str
    axes: str

    def message(self, formula: Formula) -> str:
        how = "a slice" if self.operation == "__getitem__" else self.operation
        return f"{self.where}: in {formula.name}, {how} cuts the axis {self.axes} into pieces that do not fit"


def cut_by(operation: str, where: str, result: object) -> Cut | None:
    for tensor in tree_leaves(result):
        for size in tensor.shape if isinstance(tensor, Tensor) else ():
            if isinstance(size, torch.SymInt) and not size.node.expr.is_Atom and mentions_piece(str(size)):
                return Cut(operation, where, " × ".join(sorted(map(str, size.node.expr.free_symbols))))
    return None


def mentions_piece(text: str) -> bool:
    """Whether `text` holds a size that is a part of a symbol, which sympy prints as nobody would write it."""
    return bool(re.search(r"\bs\d+\)*(//| [-+] \d)|M(in|ax)\(.*\bs\d+", text))
