"""The products of a stock layer. The output is projected outside the op, where torch counts it."""

from __future__ import annotations

from collections.abc import Collection

from layerswap import torch_private
from layerswap.kinds.recurrent.directions import calls_of, needs_of
from layerswap.kinds.recurrent.geometry import BATCH_SIZES
from layerswap.runtime.call import Call


def _product(call: Call, weight: str, rows: int) -> int:
    return 2 * rows * call.tensors[weight].numel()


def forward(call: Call) -> int:
    weights = ("weight_ih", "weight_hh")
    return sum(_product(own, weight, call.x.shape[0]) for own in calls_of(call) for weight in weights)


def backward(call: Call, needs: Collection[str]) -> int:
    return sum(map(_backward, calls_of(call), needs_of(call, needs)))


def _backward(call: Call, needs: Collection[str]) -> int:
    rows = call.x.shape[0]
    # The gradient goes back through every step's h, but into the first only if that needs one.
    total = _product(call, "weight_hh", rows if "h" in needs else rows - _first_step(call))
    for operand, weight in (("x", "weight_ih"), ("weight_ih", "weight_ih"), ("weight_hh", "weight_hh")):
        total += _product(call, weight, rows) if operand in needs else 0
    return total


def _first_step(call: Call) -> int:
    """The rows of the step that runs first."""
    sizes = call.tensors.get(BATCH_SIZES)
    if sizes is None or not call.geometry.reverse or sizes.is_meta or torch_private.is_fake(sizes):
        return call.tensors["h"].shape[0]
    return int(sizes[-1])
