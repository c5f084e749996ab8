"""What a cell's two passes read and write, on either back end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from layerswap.ir import Node, Ref, Trace, gradient, saved, walk
from layerswap.runtime.call import Call, Spec
from layerswap.runtime.stages import Stages, Value
from layerswap.schedule import Schedule, schedule
from layerswap.trace.program import Program, per_program

TERMS = ("from_input", "from_hidden", "bias")  # whose sum is the gates
WEIGHTS = ("weight_ih", "weight_hh", "weight_hr")
BIASES = ("bias_ih", "bias_hh")

# For each row. `saved(name)` is the state that it started from. No state can have a space in its name.
GATES, FROM_HIDDEN, REDUCTIONS = saved("gates"), saved("from_hidden"), saved("all reductions")
NEW_H = saved("new h")  # which the backward recomputes for a projection's gradient


def separate_gate_terms(program: Program) -> bool:
    """Whether the cell takes the `TERMS` and not their sum. `GATES` then holds `from_input`."""
    return not program.reads.isdisjoint(TERMS)


def product_terms(program: Program) -> list[Ref]:
    """The cell's inputs that come from matrix products."""
    names = TERMS[:2] if separate_gate_terms(program) else ("gates",)
    return [Ref(name, at) for name in names for at in range(len(program.formula.gates))]


def substituted(values: Mapping[Ref, Node], trace: Trace, inputs: Mapping[Node, Node]) -> dict[Ref, Node]:
    done: dict[Node, Node] = {}
    for node in walk(values.values()):
        done[node] = inputs.get(node) or trace.graph.rebuild(node, done)
    return {ref: done[node] for ref, node in values.items()}


@per_program
def wired(program: Program) -> Trace:
    """The cell's trace, with every output and gradient that a recurrence needs but, maybe, that of `h`."""
    trace, graph = program.ir, program.ir.graph
    outputs, grads = dict(trace.outputs), dict(trace.grads)
    if Ref("y") not in outputs:  # h is the output too, so both gradients arrive at it
        outputs[Ref("y")] = outputs[Ref("h")]
        of_h, of_y = (graph.input(gradient(name), "H") for name in "hy")
        grads = substituted(grads, trace, {of_h: graph("add", of_h, of_y)})
    for ref in (*map(Ref, program.differentiable[2:]), *product_terms(program)):
        grads.setdefault(ref, graph.const(0))
    if program.signature.projected:
        grads[NEW_H] = outputs[Ref("h")]
    return Trace(graph, outputs, grads)


def scheduled(trace: Trace) -> Schedule:
    """The slots start with the size of `H`. All outputs and gradients are stores."""
    return schedule(trace, "H", "H", lambda ref: True)


@per_program
def schedule_of(program: Program) -> Schedule:
    return scheduled(wired(program))


def saved_specs(call: Call) -> dict[Ref, Spec]:
    program, rows, real = call.program, call.x.shape[0], call.program.signature.dtype
    terms = (GATES, FROM_HIDDEN) if separate_gate_terms(program) else (GATES,)
    specs = dict.fromkeys(terms, Spec((rows, call.tensors["weight_hh"].shape[0]), real))
    if reductions := schedule_of(program).forward.reductions:
        specs[REDUCTIONS] = Spec((rows, len(reductions)), real)
    for name in () if call.geometry.single_step else program.differentiable[1:]:
        specs[saved(name)] = Spec((rows, call.tensors[name].shape[1]), call.x.dtype if name == "h" else real)
    return specs


def started_from(call: Call, name: str) -> Ref:
    """Where the backward finds the state `name` that each row started from."""
    return Ref(name) if call.geometry.single_step else saved(name)


class Matrix(NamedTuple):
    """A contiguous tensor of a plan, or its transpose."""

    value: Value
    shape: Sequence[int]
    transposed: bool = False

    @property
    def T(self) -> Matrix:
        return Matrix(self.value, self.shape[::-1], not self.transposed)


def matrix(stages: Stages, ref: Ref | str, dtype: torch.dtype) -> Matrix:
    ref = Ref(ref) if isinstance(ref, str) else ref
    return Matrix(stages.read(ref, dtype), stages.examples[ref].shape)


def sequence_gradients(
    stages: Stages,
    needs: Collection[str],
    multiply: Callable[[Matrix, Matrix], Value],
    dtype: torch.dtype,
    of_terms: tuple[Value, Value],
    projection: tuple[Value, Value] | None,
) -> dict[str, Value]:
    """The gradients that are products over all rows.

    `of_terms` are those of `W x` and `U h`. `projection` is that of each projected `h`, and `NEW_H`.
    """
    call, shape = stages.call, stages.examples[GATES].shape
    of_input, of_hidden = (Matrix(value, shape) for value in of_terms)
    pairs = {"x": (of_input, Ref("weight_ih")), "weight_ih": (of_input.T, Ref("x"))}
    pairs["weight_hh"] = (of_hidden.T, started_from(call, "h"))
    found = {name: multiply(a, matrix(stages, b, dtype)) for name, (a, b) in pairs.items() if name in needs}
    if projection and "weight_hr" in needs:
        of_h, h = (
            Matrix(value, (shape[0], call.tensors[name].shape[1]))
            for value, name in zip(projection, "hc", strict=True)
        )
        found["weight_hr"] = multiply(of_h.T, h)
    return found
