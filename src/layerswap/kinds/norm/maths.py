"""A norm's program as the sweeps that either back end runs."""

from __future__ import annotations

import math
from enum import IntEnum
from functools import cached_property

import torch

from layerswap.ir import Node, Ref, Role, Trace, gradient, saved, walk
from layerswap.kinds.norm.geometry import Form, axes_of, form_of
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.schedule import plan_pass, schedule
from layerswap.schedule.centres import about_centres


class Stream(IntEnum):
    """How an operand that varies along the positions is stored. Its gradient is summed to the same shape."""

    DENSE = 0  # [N, C, S], or channels-last
    SIDE = 1  # [N, S]
    SHARED = 2  # [S], as a layer norm's weight


class Maths:
    """The slots start with the number of rows that the formula sees, and of positions.

    A slot whose axes hold `N` has a value for each sample of a chunk. Forward stores `y`. Its results are the
    tracked buffers, and saved copies of those that it reads. Backward stores the gradients of the streams,
    and its results are those of the other parameters.
    """

    def __init__(self, program: FormulaProgram, synchronised: bool) -> None:
        self.program, self.synchronised = program, synchronised
        trace, buffers = program.ir, program.buffers
        read = {
            saved(ref.name, ref.at): node
            for ref, node in trace.inputs.items()
            if ref.role is Role.OPERAND and ref.name in buffers
        }
        # The gradient of a residual is the one that arrives, and needs no store.
        arriving = trace.inputs.get(gradient("y"))
        self.passed_on = [
            ref.name
            for ref, node in trace.grads.items()
            if node is arriving and self.is_side(ref, Form.DENSE)
        ]
        grads = {ref: node for ref, node in trace.grads.items() if ref.name not in self.passed_on}
        self.axes = axes_of(program)
        self.has_rows = any(
            (operand.name, operand.axes) == ("weight", "S")
            for operand in program.formula_kind.operands(program.formula)
        )
        whole = Trace(trace.graph, {**trace.outputs, **read}, grads)
        found = schedule(whole, "S", self.axes.rjust(2, "C"), self._is_stream, self._amended)
        self.passes, self.elements = (found.forward, found.backward), found.elements
        self.given = found.forward.slots[2 : found.forward.given]
        backward = {node.attr for node in walk(trace.grads.values()) if node.op == "input"}
        self.unread = [name for name in self.passed_on if Ref(name) not in backward]  # by the backward
        self.per_sample = any("N" in slot.axes for slot in found.backward.slots)

    def is_side(self, ref: Ref, form: Form) -> bool:
        is_fed = ref.role is Role.OPERAND and ref.name in self.program.formula.inputs
        return is_fed and form_of(self.program, ref.name) is form

    def stream(self, ref: Ref) -> Stream:
        if ref.name in ("x", "y") or self.is_side(ref, Form.DENSE):
            return Stream.DENSE
        return Stream.SIDE if self.is_side(ref, Form.POSITIONS) else Stream.SHARED

    def entries(self, name: str) -> int:
        """How many values an operand has for each channel, or for each feature of a row."""
        declared = {**self.program.formula.params, **self.program.formula.buffers}.get(name)
        return math.prod(declared.lead) if declared else 1

    @cached_property
    def from_tables(self) -> dict[str, Node]:
        """The side inputs whose gradient is one of the backward's reductions, as it stands."""
        results = self.passes[True].results
        return {ref.name: node for ref, node in results.items() if self.is_side(ref, Form.CHANNELS)}

    def _is_stream(self, ref: Ref) -> bool:
        if ref.name in self.program.formula.inputs:
            return not self.is_side(ref, Form.CHANNELS)
        return ref.name in ("x", "y") or self.has_rows

    def _with_fewest_sweeps(self, trace: Trace) -> Trace:
        """Centres cost work, which pays only if a whole sweep goes. None has a value for each sample."""
        if (
            self.has_rows
        ):  # a row stays in registers or the first cache, where a sweep costs less than they do
            return trace

        def sweeps(candidate: Trace) -> int:
            stores = {Ref("y"): candidate.outputs[Ref("y")]}
            return len(plan_pass(trace.graph, "S", (), stores, candidate.outputs, set()).sweeps)

        return min(trace, about_centres(trace, "S", "C", torch.finfo(self.program.dtype).min), key=sweeps)

    def _amended(self, trace: Trace) -> Trace:
        trace = self._with_fewest_sweeps(trace)
        graph, done = trace.graph, dict[Node, Node]()
        if self.synchronised:  # the batch's sizes become sums, and are exchanged with the others
            one = graph.const(1)
            done = {
                graph.size("NS"): graph.total(one, "NS"),
                graph.size("N"): graph("round", graph.total(one, "N")),
            }
        for node in walk([*trace.outputs.values(), *trace.grads.values()], stop=set(done)):
            done.setdefault(node, graph.rebuild(node, done))
        grads = {
            ref: graph.total(done[node], "S", self.axes[:-1])
            if self.is_side(ref, Form.CHANNELS)
            else done[node]
            for ref, node in trace.grads.items()
        }
        outputs = {ref: done[node] for ref, node in trace.outputs.items()}
        if name := self.program.rectified:
            done = {outputs[Ref("y")]: trace.inputs[Ref(name)]}
            for node in walk(grads.values(), stop=set(done)):
                assert node is not trace.inputs[Ref(name)], "ReLU's gradient reads only its result"
                done.setdefault(node, graph.rebuild(node, done))
            grads = {ref: done[node] for ref, node in grads.items()}
        return Trace(graph, outputs, grads)


def maths_for(program: FormulaProgram, synchronised: bool) -> Maths:
    key = (Maths, synchronised)
    return program.derived.get(key) or program.derived.setdefault(key, Maths(program, synchronised))  # type: ignore[no-any-return]


def maths_of(call: FormulaCall) -> Maths:
    return maths_for(call.program, bool(call.geometry.process_group))
