"""Made-up recurrent layers, for the checks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from layerswap.backends.probes import Draws
from layerswap.engine.blas import uses_tf32
from layerswap.engine.directions import calls_of, operand_names, twin
from layerswap.engine.geometry import BATCH_SIZES
from layerswap.kinds.recurrent.decorator import STOCK_GATES
from layerswap.kinds.recurrent.operands import BIASES, WEIGHTS, hidden_size
from layerswap.kinds.samples import Samples, Sizing
from layerswap.programs.call import Call, Tensors
from layerswap.programs.formulas import FormulaCall

_TIMED_ROWS = 8192  # enough for the loop to outweigh its launches


class RecurrentSamples(Samples):
    """A sample's shape is `[T, B, H]`, for a layer with `H` inputs and units."""

    ranks = (3,)
    shown = (16, 16, 128)
    checked = (7, 19, 37)
    timed = {"cpu": (50, 16, 128), "cuda": (100, 64, 256)}
    roundings = 3  # it rounds at each step

    def __init__(self, kind: str, stock: type[nn.Module]) -> None:
        self.stock_formula, self.stock, self.gates = f"stock_{kind}", stock, STOCK_GATES[kind]  # type: ignore[misc]

    def stock_layer(self, sample: Sizing) -> nn.Module:
        return self.stock(sample.shape[2], sample.shape[2])

    def describe(self, sample: Sizing) -> list[str]:
        return ["T{} B{} H{}".format(*sample.shape), *super().describe(sample)[1:]]

    def side_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[:2]

    def probes(self, call: FormulaCall, draws: Draws) -> list[FormulaCall]:
        if call.geometry.single_step:
            return [_made_up(call, draws, [19])]
        # More than one tile of the batch; once plain, and once packed and backwards.
        return [_made_up(call, draws, [19] * 3), _made_up(call, draws, [19, 17, 4], reverse=True)]

    def workload(self, call: FormulaCall) -> FormulaCall:
        batch = min(max(len(call.tensors["h"]), 16), 1024)
        return _made_up(call, Draws(call.x.device, 0), [batch] * (_TIMED_ROWS // batch))

    def as_stock(self, call: FormulaCall) -> FormulaCall | None:
        gates, stock = call.program.formula.gates, {}
        if not set(self.gates) <= set(gates):
            return None
        gated = ("weight_ih", "weight_hh", *BIASES)
        for name in call.tensors.keys() & {*gated, *map(twin, gated)}:
            blocks = dict(zip(gates, call.tensors[name].chunk(len(gates)), strict=True))
            stock[name] = torch.cat([blocks[gate] for gate in self.gates])
        return call.with_tensors(stock)

    def precision(self, call: FormulaCall, backend: str) -> torch.dtype:
        # Products round their operands at each step, and TF32 has the digits of float16.
        return torch.float16 if backend == "triton" and uses_tf32(call) else call.x.dtype


def _made_up(call: FormulaCall, draws: Draws, sizes: Sequence[int], reverse: bool = False) -> FormulaCall:
    """A call of the same cell with `sizes` rows at each step."""
    tensors: Tensors = {}
    for own, names in zip(calls_of(call), operand_names(call), strict=True):
        tensors |= {names[name]: tensor for name, tensor in _operands(own, draws, sizes).items()}
    if sizes[-1] != sizes[0]:
        tensors[BATCH_SIZES] = torch.tensor(sizes, device="cpu")
    return Call(call.program, tensors, call.numbers, call.geometry._replace(reverse=reverse))


def _operands(call: FormulaCall, draws: Draws, sizes: Sequence[int]) -> Tensors:
    formula, real = call.program.formula, call.tensors
    rows, batch, hidden = sum(sizes), sizes[0], hidden_size(real)
    made = {"x": draws.normal((rows, real["x"].shape[1]))}
    made |= {name: draws.normal((batch, real[name].shape[1])) / 2 for name in ("h", "c") if name in real}
    made |= {name: draws.uniform((batch, hidden)) + 1 for name in formula.states}
    for name in filter(real.__contains__, formula.inputs):
        values = draws.uniform([(rows,), (rows, hidden), (1, batch, hidden)][real[name].dim() - 1])
        made[name] = values if name in call.program.learns else values < 0.5
    for name, noise in formula.noise.items():
        draw = draws.uniform if noise.distribution == "uniform" else draws.normal
        made[name] = draw((rows if noise.per == "step" else batch, hidden))
    made |= {name: draws.weight(real[name]) for name in (*WEIGHTS, *BIASES) if name in real}
    return draws.operands(call, made)


SAMPLES = {kind: RecurrentSamples(kind, getattr(nn, kind.upper())) for kind in STOCK_GATES}
