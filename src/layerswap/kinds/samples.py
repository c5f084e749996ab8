"""What a family tells the checks: how to make up its layers and their inputs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from layerswap.backends.kind import KernelKind
from layerswap.backends.probes import Probes
from layerswap.formula import Formula
from layerswap.programs.call import Call
from layerswap.programs.formulas import FormulaCall, FormulaProgram


@dataclass(frozen=True)
class Sizing:
    """`shape` is that of the input: `[N, C, *]`, or `[T, B, H]` for a cell with `H` inputs and units."""

    formula: Formula
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    kernel_size: int = 3
    stride: int = 1
    dilation: int = 1


class Samples(Probes[FormulaProgram]):
    stock_formula: ClassVar[str]  # the built-in with the stock maths
    ranks: ClassVar[tuple[int, ...]]  # of the input
    shown: ClassVar[tuple[int, ...]]  # the input for which `show` prints the source
    checked: ClassVar[tuple[int, ...]]  # one that fills no tile and no vector evenly
    timed: ClassVar[Mapping[str, tuple[int, ...]]]  # by the type of device
    compiles: ClassVar[bool] = True  # whether `selftest` can time the formula under torch.compile

    @abstractmethod
    def stock_layer(self, sample: Sizing) -> nn.Module: ...

    def describe(self, sample: Sizing) -> list[str]:
        return ["×".join(map(str, sample.shape)), str(sample.dtype).removeprefix("torch.")]

    def side_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (shape[0], *shape[2:])

    def formula_program(self, call: Call[Any]) -> FormulaProgram:
        """The formula's own trace, from which the call's program comes."""
        return call.program  # type: ignore[no-any-return]

    def as_stock(self, call: FormulaCall) -> FormulaCall | None:
        """A call without the formula's own operands, as the stock formula takes it, if it can."""
        return call


def samples_of(kind: str) -> Samples:
    samples = KernelKind.named(kind).probes()
    assert isinstance(samples, Samples)
    return samples
