"""Made-up layers, for the checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from layerswap.kinds.samples import Samples, Sizing
from layerswap.kinds.scan.operands import OPTION
from layerswap.kinds.scan.plain import DeltaLayer, SelectiveLayer
from layerswap.programs.call import Call
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.unrolling.probes import StepProbes


class ScanSamples(StepProbes, Samples):
    """A sample's shape is `[B, T, D]`. Its stock layer runs a Python loop."""

    ranks = (3,)
    shown = (2, 64, 64)
    checked = (2, 19, 37)
    timed = {"cpu": (2, 64, 64), "cuda": (8, 256, 128)}
    compiles = False

    def __init__(self, kind: str, stock: Callable[[int], nn.Module]) -> None:
        self.stock_formula, self.stock = f"stock_{kind}", stock  # type: ignore[misc]

    def stock_layer(self, sample: Sizing) -> nn.Module:
        return self.stock(sample.shape[2])

    def describe(self, sample: Sizing) -> list[str]:
        return ["B{} T{} D{}".format(*sample.shape), *super().describe(sample)[1:]]

    def formula_program(self, call: Call[Any]) -> FormulaProgram:
        return call.program.derived.get(FormulaProgram, call.program)  # type: ignore[no-any-return]

    def as_stock(self, call: FormulaCall) -> FormulaCall:
        return call._replace(tensors={n: t for n, t in call.tensors.items() if not n.startswith(OPTION)})


SAMPLES = {"ssm": ScanSamples("ssm", SelectiveLayer), "delta_rule": ScanSamples("delta_rule", DeltaLayer)}
