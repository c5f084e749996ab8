"""The names under which a formula's trace and its layer's call hold their tensors."""

from __future__ import annotations

from layerswap.ir import Role, Trace
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaProgram

TERMS = ("from_input", "from_hidden", "bias")  # whose sum is the gates
WEIGHTS = ("weight_ih", "weight_hh", "weight_hr")
BIASES = ("bias_ih", "bias_hh")
RELU = "has relu"  # 1 or 0 in a trace. No formula can declare a name with a space.
# The forms of a side input, by its rank as an operand: [rows], [rows, H] and [1, B, H].
SIDE_FORMS = {1: "number", 2: "units", 3: "static"}


def side_form(program: FormulaProgram, name: str) -> str:
    return next((form for own, form, _ in program.signature.sides if own == name), SIDE_FORMS[1])


def separate_gate_terms(trace: Trace) -> bool:
    """Whether the cell takes the `TERMS` and not their sum."""
    return any(ref.role is Role.OPERAND and ref.name in (*TERMS, *BIASES) for ref in trace.inputs)


def hidden_size(tensors: Tensors) -> int:
    """A projection makes `h` narrower."""
    return tensors.get("c", tensors["h"]).shape[1]
