"""The products of a stock layer. The output is projected outside the op, where torch counts it."""

from __future__ import annotations

from collections.abc import Collection

from layerswap.engine.directions import calls_of, needs_of
from layerswap.engine.geometry import BATCH_SIZES
from layerswap.programs.formulas import FormulaCall
from layerswap.torch_private.tracing import is_fake


def _product(call: FormulaCall, weight: str, rows: int) -> int:
    return 2 * rows * call.tensors[weight].numel()


def forward(call: FormulaCall) -> int:
    weights = ("weight_ih", "weight_hh")
    return sum(_product(own, weight, call.x.shape[0]) for own in calls_of(call) for weight in weights)


def backward(call: FormulaCall, needs: Collection[str]) -> int:
    return sum(map(_backward, calls_of(call), needs_of(call, needs)))


def _backward(call: FormulaCall, needs: Collection[str]) -> int:
    rows = call.x.shape[0]
    # The gradient goes back through every step's h, but into the first only if that needs one.
    total = _product(call, "weight_hh", rows if "h" in needs else rows - _first_step(call))
    for operand, weight in (("x", "weight_ih"), ("weight_ih", "weight_ih"), ("weight_hh", "weight_hh")):
        total += _product(call, weight, rows) if operand in needs else 0
    return total


def _first_step(call: FormulaCall) -> int:
    """The rows of the step that runs first."""
    sizes = call.tensors.get(BATCH_SIZES)
    if sizes is None or not call.geometry.reverse or sizes.is_meta or is_fake(sizes):
        return call.tensors["h"].shape[0]
    return int(sizes[-1])
