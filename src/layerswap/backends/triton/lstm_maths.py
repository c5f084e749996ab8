"""The maths that fills the hole in templates/lstm.py, and the order in which it takes its operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from layerswap.backends.triton import emit
from layerswap.ir import FOLDS, Node, Ref
from layerswap.schedule import Schedule, schedule_lstm
from layerswap.trace.program import Program
from layerswap.trace.view import state_names


class _Rows(emit.Body):
    """Code for a tile that holds whole rows, so that a fold is one line."""

    def _expression(self, node: Node) -> str:
        if node.op in FOLDS:
            code = node.op.upper()
            return f"fold(tl.where(inside, {self.value(node.args[0])}, neutral({code})), 1, {code})"
        if node.op in ("size", "const") and not node.boolean:
            # No scalars: Triton's interpreter cannot combine a comparison of two with one of tiles.
            return f"tl.full((1, 1), {'HIDDEN' if node.op == 'size' else emit.literal(node.attr)}, DTYPE)"
        return super()._expression(node)


@dataclass(frozen=True)
class Cell:
    """One program's operands, grouped by how the template reads them."""

    program: Program
    schedule: Schedule
    gates: int
    states: tuple[str, ...]  # h first
    units: Mapping[str, int]  # the rows that each operand has in the table of parameters
    per_step: tuple[str, ...]
    per_sequence: tuple[str, ...]
    per_row: tuple[str, ...]

    @cached_property
    def learned(self) -> dict[str, int]:
        """The parameters whose gradients the kernel sums, with their rows."""
        names = {ref.name for ref in self.schedule.backward.stores}
        return {name: count for name, count in self.units.items() if name in names}

    @cached_property
    def folds(self) -> int:
        return len(self.schedule.forward.folds)

    @cached_property
    def needs_rows(self) -> bool:
        return bool(self.folds or self.schedule.backward.folds)

    @cached_property
    def maths(self) -> tuple[str, str]:
        program, forward, backward = self.program, self.schedule.forward, self.schedule.backward
        zero, inputs = program.ir.graph.const(0), program.ir.inputs
        terms = _refs(
            dict.fromkeys(("from_input", "from_hidden") if program.apart else ("gates",), self.gates)
        )
        states = [Ref(name) for name in self.states]
        arguments: dict[str, Sequence[Ref]] = {
            "terms": terms,
            "given[0]": states,
            "given[1]": _refs(self.units),
            "given[2]": [Ref(name) for name in (*self.per_step, *self.per_sequence, *self.per_row)],
            "scalars": [Ref(f"option.{name}") for name in program.runtime],
            "arriving": [Ref(f"grad.{name}") for name in ("y", *self.states)],
        }
        known = {
            inputs[ref]: f"{name}[{at}]"
            for name, refs in arguments.items()
            for at, ref in enumerate(refs)
            if ref in inputs
        }
        parameters = ["terms", "given", "scalars", "inside"]
        h = forward.stores[Ref("h")]

        body = _Rows(known, forward.exact)
        results = [body.value(forward.stores.get(Ref("y"), h))]
        results += [body.values(forward.stores[ref] for ref in states), body.values(forward.folds)]
        first = emit.define("forward_maths", parameters, [*body.lines, f"return {', '.join(results)}"])

        if Ref("y") not in forward.stores and Ref("grad.h") in inputs:
            known[inputs[Ref("grad.h")]] = "dh"
        body = _Rows(known | emit.entries({"folds": forward.folds}), backward.exact)
        if "dh" in known.values():
            body.lines.append("dh = arriving[0] + arriving[1]  # h is the output too")
        groups = (terms, [*states, *_refs(self.learned)])
        results = [body.values(backward.stores.get(ref, zero) for ref in refs) for refs in groups]
        results.append(body.value(h if program.signature.projected else zero))
        lines = [*body.lines, f"return {', '.join(results)}"]
        return first, emit.define("backward_maths", [*parameters, "folds", "arriving"], lines)


def _refs(counts: Mapping[str, int]) -> list[Ref]:
    return [Ref(name, at) for name, count in counts.items() for at in range(count)]


@cache
def cell_of(program: Program) -> Cell:
    formula, reads = program.formula, program.reads
    gates = len(formula.gates)
    units = {} if "bias" in program.signature.absent else {"bias": gates}
    units |= {name: math.prod(param.lead) for name, param in formula.params.items()}
    per_step, per_sequence = (
        tuple(name for name, noise in formula.noise.items() if noise.per == per and name in reads)
        for per in ("step", "sequence")
    )
    per_row = tuple(name for name in formula.inputs if name in reads)
    schedule = schedule_lstm(program.ir)
    return Cell(program, schedule, gates, state_names(formula), units, per_step, per_sequence, per_row)
