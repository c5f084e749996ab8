"""How far a formula's output lies from that of the stock maths on the same operands."""

from __future__ import annotations

import torch

from layerswap import ops
from layerswap.backends import eager
from layerswap.backends.call import Call
from layerswap.builtin import stock_batch_norm, stock_depthwise_conv, stock_lstm
from layerswap.formula import STOCK_GATES
from layerswap.ops.execute import execute

_STOCK = {formula.kind: formula for formula in (stock_batch_norm, stock_depthwise_conv, stock_lstm)}


@torch.no_grad()
def drift(binding: ops.Binding, call: Call) -> float | None:
    """`‖y − stock‖ / ‖stock‖`, or None for a cell that lacks one of the stock gates."""
    formula, signature = call.program.formula, call.program.signature
    added = {*formula.params, *formula.buffers, *formula.inputs, *formula.states, *formula.noise}
    tensors = {name: tensor for name, tensor in call.tensors.items() if name not in added}
    if formula.kind == "lstm":
        if not set(STOCK_GATES) <= set(formula.gates):
            return None
        for name in tensors.keys() & {"weight_ih", "weight_hh", "bias"}:
            blocks = dict(zip(formula.gates, tensors[name].chunk(len(formula.gates)), strict=True))
            tensors[name] = torch.cat([blocks[gate] for gate in STOCK_GATES])
    stock = ops.Binding(_STOCK[formula.kind], backend="eager")
    program = stock.program(signature.training, signature.dtype, tuple(tensors), signature.kernel_size)
    geometry = (0,) if formula.kind == "batch_norm" else call.geometry
    theirs = eager.run(Call(program, tensors, call.scalars, geometry))["y"].to(signature.dtype)
    distance = (execute(binding, call)["y"] - theirs).norm()
    return float(distance / theirs.norm()) if distance else 0.0
