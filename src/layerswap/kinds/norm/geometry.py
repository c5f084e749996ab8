"""The shape of a norm's call. Kernels see every input as `[N, C, S]`: samples, channels and positions.

batch norm      a chunk of samples of one channel is normalised together
group norm      a group of channels of one sample
instance norm   one channel of one sample
layer norm      the same, where each row counts as a channel and its features as the positions
"""

from __future__ import annotations

import math
from enum import IntEnum, StrEnum
from typing import NamedTuple

from torch import Tensor

from layerswap.ir import Ref
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.programs.layout import Spec, is_channels_last, spec_of

COUNT = "num_batches_tracked"
MOMENTUM = Ref("momentum")
STATISTICS = ("running_mean", "running_var")
STOCK = ("weight", "bias", *STATISTICS)
ALONE = -1  # as `process_group`: go sweep by sweep, but exchange nothing


class Update(IntEnum):
    NONE = 0
    EXPONENTIAL = 1
    CUMULATIVE = 2  # `momentum=None`
    OF_MEAN = 3  # exponential, toward the mean of the chunks


class Form(StrEnum):
    """How a side input is stored."""

    POSITIONS = "positions"  # [N, S]
    CHANNELS = "channels"  # [N, C, 1], or any shape of three sizes with as many elements
    DENSE = "dense"  # as `x`


class Geometry(NamedTuple):
    chunk_size: int  # samples that the formula sees at once; 0 for all
    update: int = Update.NONE
    counted: int = 0  # what the caller has added to the count of batches already
    groups: int = 0  # of channels; 0 if each stands alone
    features: int = 0  # the last dimensions, which make a row; 0 if the input has channels
    process_group: int = 0  # see sync.py

    def chunks(self, x: Tensor) -> int:
        """How many values each channel has of what the formula reduces."""
        return (x.shape[0] - 1) // self.chunk_size + 1 if self.chunk_size and not self.features else 1


class Sizes(NamedTuple):
    samples: int
    channels: int
    positions: int
    chunk: int
    group: int  # channels
    channels_last: bool = False
    transposed: bool = False  # `x` alone lies channels-last

    @property
    def chunks(self) -> int:
        return max(self.samples - 1, 0) // self.chunk + 1


def axes_of(program: FormulaProgram) -> str:
    """Those of the formula's `x`."""
    return next(
        operand.axes for operand in program.formula_kind.operands(program.formula) if operand.name == "x"
    )


def form_of(program: FormulaProgram, name: str) -> Form:
    return Form(next((form for side, form, _ in program.signature.sides if side == name), Form.POSITIONS))


def sizes_of(call: FormulaCall, *, by_layout: bool = True) -> Sizes:
    """Rows are cut into samples as the side inputs are, or else so that a permuted `x` is read in place."""
    x, geometry = call.x, call.geometry
    if not geometry.features:
        samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        chunk, group = min(geometry.chunk_size or samples, samples), channels // (geometry.groups or channels)
        # With one position the two layouts are the same memory, and only channels can fill a vector.
        last = by_layout and (is_channels_last(x) or positions == 1)
        return Sizes(samples, channels, positions, max(chunk, 1), group, last)
    lead, fed = x.ndim - geometry.features, call.program.formula.inputs.keys() & call.tensors.keys()
    cuts = [call.tensors[name].shape[0] for name in fed if form_of(call.program, name) is Form.POSITIONS]
    permuted = _samples_if_transposed(x, lead) if by_layout else None
    samples = cuts[0] if cuts else permuted or 1
    rows, positions = math.prod(x.shape[:lead]), math.prod(x.shape[lead:])
    return Sizes(samples, rows // samples, positions, 1, 1, transposed=permuted == samples)


def _samples_if_transposed(x: Tensor, lead: int) -> int | None:
    for cut in () if x.is_contiguous() or x.is_neg() else range(lead):
        if x.permute(*range(cut), *range(lead, x.ndim), *range(cut, lead)).is_contiguous():
            return math.prod(x.shape[:cut])
    return None


def dense_spec(call: FormulaCall) -> Spec:
    """That of `y`. Rows are contiguous, as the stock layer's are."""
    return Spec(call.x.shape, call.x.dtype) if call.geometry.features else spec_of(call.x)
