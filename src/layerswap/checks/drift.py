"""How far a formula's output lies from that of the stock maths on the same operands."""

from __future__ import annotations

from typing import Any

import torch

from layerswap.backends import eager
from layerswap.builtin import FORMULAS
from layerswap.checks.recording import execute
from layerswap.kinds.samples import samples_of
from layerswap.programs.call import Call
from layerswap.programs.formulas import FormulaProgram
from layerswap.runtime import Binding, Runner


@torch.no_grad()
def drift(runner: Runner, call: Call[Any]) -> float | None:
    """`‖y − stock‖ / ‖stock‖`, or None where the stock maths cannot take the operands."""
    if not isinstance(call.program, FormulaProgram):
        return None
    formula, signature = call.program.formula, call.program.signature
    samples = samples_of(formula.kind)
    added = {*formula.params, *formula.buffers, *formula.inputs, *formula.states, *formula.noise}
    plain = samples.as_stock(
        call._replace(tensors={name: t for name, t in call.tensors.items() if name not in added})
    )
    if plain is None:
        return None
    stock = Binding(FORMULAS[samples.stock_formula], backend="eager")
    program = stock.program(signature.training, signature.dtype, tuple(plain.tensors), signature.kernel_size)
    theirs = eager.run(plain._replace(program=program))["y"].to(signature.dtype)
    distance = (execute(runner, call)["y"] - theirs).norm()
    return float(distance / theirs.norm()) if distance else 0.0
