"""Where the steps and the samples of a call lie among its rows. A *row* is one sample at one step."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from layerswap.errors import LayerSwapError

BATCH_SIZES = "batch_sizes"  # the operand of packed input


class Geometry(NamedTuple):
    reverse: bool = False
    single_step: bool = False  # a cell, whose operands are the only states that its backward needs
    relu: bool = False  # the nonlinearity of an `nn.RNN`


def step_starts(batch_sizes: Tensor | None, rows: int, batch: int) -> list[int]:
    """Each step's first row, then the number of rows."""
    if batch_sizes is None:
        return list(range(0, rows + 1, batch)) if batch else [0, 0]
    sizes = batch_sizes.tolist()
    if sum(sizes) != rows or sizes[0] != batch or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0:
        raise LayerSwapError("the batch_sizes of this PackedSequence do not fit its data and its state")
    return [0, *accumulate(sizes)]
