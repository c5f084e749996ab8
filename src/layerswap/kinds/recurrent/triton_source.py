"""The maths that fills a template's hole, and the order in which templates/cell.py takes its operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from layerswap.backends.triton import emit
from layerswap.ir import REDUCTIONS, Node, Ref, gradient, option
from layerswap.kinds.recurrent.passes import NEW_H, product_terms, schedule_of, separate_gate_terms
from layerswap.trace.program import Program, per_program


class _Rows(emit.Body):
    """Code for a tile that holds whole rows, so that a reduction is one line."""

    def _expression(self, node: Node) -> str:
        if node.op in REDUCTIONS:
            code = node.op.upper()
            return f"reduce(tl.where(inside, {self.value(node.args[0])}, neutral({code})), 1, {code})"
        if node.op in ("size", "const") and not node.boolean:
            # No scalars: Triton's interpreter cannot combine a comparison of two with one of tiles.
            return f"tl.full((1, 1), {'HIDDEN' if node.op == 'size' else emit.literal(node.attr)}, DTYPE)"
        return super()._expression(node)


class Cell:
    """One program's operands, grouped by how the template reads them."""

    def __init__(self, program: Program) -> None:
        formula, reads = program.formula, program.reads
        self.program, self.schedule, self.states = program, schedule_of(program), program.differentiable[1:]
        self.separate = separate_gate_terms(program)
        self.needs_rows = bool(self.schedule.forward.reductions or self.schedule.backward.reductions)
        self.contract = emit.may_contract(self.schedule.forward, self.schedule.backward)
        # The parameters with their rows, and those of them whose gradients the kernel sums.
        self.units = {name: math.prod(param.lead) for name, param in formula.params.items()}
        learnable = {"bias": len(formula.gates), **self.units}
        self.learned = {
            name: rows for name, rows in learnable.items() if Ref(name) in self.schedule.backward.stores
        }
        self.per_step, self.per_sequence = (
            [name for name, noise in formula.noise.items() if noise.per == per and name in reads]
            for per in ("step", "sequence")
        )
        self.per_row = [name for name in formula.inputs if name in reads]

    def constants(self, hidden: int, fed: int) -> str:
        return emit.constants(
            HIDDEN=hidden,
            FED=fed,
            GATES=len(self.program.formula.gates),
            STATES=len(self.states) - 1,
            UNITS=list(self.units.values()),
            LEARNED=list(self.learned.values()),
            REDUCTIONS=len(self.schedule.forward.reductions),
            SEPARATE=self.separate,
            PROJECTED=int(self.program.signature.projected),
        )

    @cached_property
    def maths(self) -> tuple[str, str]:
        program, forward, backward = self.program, self.schedule.forward, self.schedule.backward
        terms, states, zero = product_terms(program), [*map(Ref, self.states)], program.ir.graph.const(0)
        arguments: dict[str, Sequence[Ref]] = {
            "terms": terms,
            "given.states": states,
            "given.bias": _refs({"bias": len(program.formula.gates)}),
            "given.units": _refs(self.units),
            "given.others": [*map(Ref, (*self.per_step, *self.per_sequence, *self.per_row))],
            "numbers": [*map(option, program.runtime)],
            "arriving": [*map(gradient, program.differentiable)],
        }
        places = {ref: f"{name}[{at}]" for name, refs in arguments.items() for at, ref in enumerate(refs)}
        known = {
            node: places[node.attr] for node in (*self.schedule.elements, *forward.slots[1 : forward.given])
        }
        parameters = ["terms", "given", "numbers", "inside"]

        body = _Rows(known, forward.exact)
        results = [
            body.value(forward.stores[Ref("y")]),
            body.values(forward.stores[ref] for ref in states),
            body.values(forward.reductions),
        ]
        first = emit.define("forward_maths", parameters, [*body.lines, f"return {', '.join(results)}"])

        body = _Rows(known | emit.entries({"reductions": forward.reductions}), backward.exact)
        results = [
            body.values(backward.stores.get(ref, zero) for ref in refs)
            for refs in (terms, states, _refs(self.learned))
        ]
        results.append(body.value(backward.stores.get(NEW_H, zero)))
        lines = [*body.lines, f"return {', '.join(results)}"]
        return first, emit.define("backward_maths", [*parameters, "reductions", "arriving"], lines)


def _refs(counts: Mapping[str, int]) -> list[Ref]:
    return [Ref(name, at) for name, count in counts.items() for at in range(count)]


cell_of = per_program(Cell)
