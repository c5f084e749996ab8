"""How far a formula's output lies from that of the stock maths on the same operands."""

from __future__ import annotations

from typing import Any

import torch

from layerswap.backends import eager
from layerswap.builtin import FORMULAS
from layerswap.checks.recording import execute
from layerswap.kinds.samples import samples_of
from layerswap.programs.call import Call
from layerswap.runtime import Binding, Runner


@torch.no_grad()
def drift(runner: Runner, call: Call[Any]) -> float | None:
    """`‖y − stock‖ / ‖stock‖`, or None where the stock maths cannot take the operands."""
    if not isinstance(runner, Binding):
        return None
    samples = samples_of(runner.formula.kind)
    formula, signature = runner.formula, samples.formula_program(call).signature
    added = {*formula.params, *formula.buffers, *formula.inputs, *formula.states, *formula.noise}
    plain = samples.as_stock(
        call._replace(tensors={name: t for name, t in call.tensors.items() if name not in added})
    )
    if plain is None:
        return None
    stock = Binding(FORMULAS[samples.stock_formula], backend="eager")
    names, shapes = tuple(plain.tensors), stock.kind.shapes(formula, plain.tensors)
    program = stock.program(signature.training, signature.dtype, names, signature.kernel_size, (), shapes)
    theirs = eager.run(plain._replace(program=program))["y"].to(signature.dtype)
    distance = (execute(runner, call)["y"] - theirs).norm()
    return float(distance / theirs.norm()) if distance else 0.0
