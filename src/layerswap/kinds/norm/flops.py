"""torch counts products only, and a norm has none."""

from __future__ import annotations

from collections.abc import Collection

from layerswap.programs.formulas import FormulaCall


def forward(call: FormulaCall) -> int:
    return 0


def backward(call: FormulaCall, needs: Collection[str]) -> int:
    return 0
