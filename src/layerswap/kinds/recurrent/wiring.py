"""A formula's trace as a step of the engine: its maths, with the layer's products around it."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from layerswap.engine.geometry import BATCH_SIZES
from layerswap.engine.recurrence import Extent, Recurrence
from layerswap.engine.step import (
    Block,
    Buffer,
    OuterSum,
    Per,
    Piece,
    Step,
    StepGraph,
    Term,
    Use,
    Vector,
)
from layerswap.ir import REDUCTIONS, Node, Ref, Role, Trace, walk
from layerswap.ir.rewrite import invert_divisors
from layerswap.kinds.recurrent.operands import BIASES, RELU, hidden_size, side_form
from layerswap.programs.call import Call
from layerswap.programs.formulas import FormulaCall, FormulaProgram, per_program


class _Layer(NamedTuple):
    """All that a step depends on besides its program."""

    features: int
    fed_back: int
    hidden: int
    dtype: torch.dtype
    operands: tuple[tuple[str, bool], ...]  # and whether each has 16 bits
    single_step: bool
    relu: bool


class _Cell(Recurrence):
    def extent(self, call: Call) -> Extent:
        rows, batch, sizes = call.x.shape[0], call.tensors["h"].shape[0], call.tensors.get(BATCH_SIZES)
        steps: Any = rows // torch.sym_max(batch, 1) if sizes is None else sizes.shape[0]
        return Extent(rows, batch, steps, call.geometry.reverse, sizes is not None)

    def follows_cudnn(self, call: Call) -> bool:
        return not call.geometry.single_step


def wired(call: FormulaCall) -> Recurrence:
    program, tensors, dtype = call.program, call.tensors, call.x.dtype
    layer = _Layer(
        int(tensors["weight_ih"].shape[1]),
        int(tensors["weight_hh"].shape[1]),
        int(hidden_size(tensors)),
        dtype,
        tuple((n, t.dtype == dtype != program.dtype) for n, t in tensors.items() if n != BATCH_SIZES),
        call.geometry.single_step,
        call.geometry.relu,
    )
    if layer not in program.derived:
        program.derived.setdefault(layer, _Cell(_Wiring(program, layer).step()))
    return program.derived[layer]  # type: ignore[no-any-return]


@per_program
def _rewritten(program: FormulaProgram) -> Trace:
    return invert_divisors(program.ir, "H")


class _Wiring:
    def __init__(self, program: FormulaProgram, layer: _Layer) -> None:
        self.program, self.layer, self.trace, self.graph = program, layer, _rewritten(program), StepGraph()
        self.narrow, self.states = dict(layer.operands), program.differentiable[1:]
        self.gates = range(len(program.formula.gates))
        self.projected = "weight_hr" in self.narrow

    def input(self, name: str, use: Use = Use.INPUT) -> Buffer:
        """An operand, or the buffer with that `use` which has its name."""
        formula, (features, fed_back, hidden, *_) = self.program.formula, self.layer
        if name in self.states:
            width, per = fed_back if name == "h" else hidden, Per.ROW if self.layer.single_step else Per.CARRY
        elif name in formula.noise:
            width, per = hidden, Per.ROW if formula.noise[name].per == "step" else Per.SAMPLE
        elif name in formula.inputs and (form := side_form(self.program, name)) != "number":
            width, per = hidden, Per.ROW if form == "units" else Per.SAMPLE
        elif name in formula.params:
            width, per = math.prod(formula.params[name].lead) * hidden, Per.CALL
        elif name in BIASES:
            width, per = len(self.gates) * hidden, Per.CALL
        else:
            width, per = {"x": features, "y": hidden}.get(name, 1), Per.ROW
        narrow = self.narrow[name if use in (Use.INPUT, Use.GRADIENT) else "x"]
        return Buffer(use, name, width, per, narrow and (use is not Use.GRADIENT or per is Per.ROW))

    def whole(self, name: str, use: Use = Use.INPUT) -> Vector:
        buffer = self.input(name, use)
        return (Piece(self.graph.read(buffer), buffer.width),)

    def weight(self, name: str) -> Block:
        features, fed_back, hidden, *_ = self.layer
        shapes = {"weight_ih": (len(self.gates) * hidden, features), "weight_hr": (fed_back, hidden)}
        rows, columns = shapes.get(name, (len(self.gates) * hidden, fed_back))
        return Block(name, 0, rows, columns, columns, 1)

    def times(self, vector: Vector, weight: Block) -> Node:
        return self.graph.product([Term(vector, weight)])

    def leaf(self, ref: Ref) -> Node:
        graph, hidden, (name, at, role) = self.graph, self.layer.hidden, ref
        add = partial(graph, "add")
        if role is Role.OPTION:
            return graph.read(Buffer(Use.INPUT, name, 1, Per.NUMBER))
        if role is Role.GRADIENT:
            arriving = self.whole(name, Use.ARRIVING)
            own = (
                self.times(arriving, self.weight("weight_hr"))
                if name == "h" and self.projected
                else arriving[0].node
            )
            is_output = name == "h" and Ref("y") not in self.trace.outputs
            return add(own, self.whole("y", Use.ARRIVING)[0].node) if is_output else own
        if name == RELU:
            return graph.const(float(self.layer.relu))
        if name == "gates":
            return reduce(add, (self.leaf(Ref(term, at)) for term in ("from_input", "bias", "from_hidden")))
        if name == "bias":
            return reduce(add, (self.leaf(Ref(part, at)) for part in BIASES), graph.const(0))
        if name in ("from_input", "from_hidden"):
            operand, weight = ("x", "weight_ih") if name == "from_input" else ("h", "weight_hh")
            return self.times(self.whole(operand), self.weight(weight).T.columns(at * hidden, hidden))
        if name not in self.narrow:  # a bias that the layer lacks
            return graph.const(0)
        return graph.read(self.input(name), at * hidden, min(hidden, self.input(name).width))

    def step(self) -> Step:
        graph, trace, hidden = self.graph, self.trace, self.layer.hidden
        done: dict[Node, Node] = {}
        for node in walk([*trace.outputs.values(), *trace.grads.values()]):
            if node.op in REDUCTIONS:
                done[node] = graph.over(node.op, Piece(done[node.args[0]], hidden))
            elif node.args:
                done[node] = graph.rebuild(node, done)
            elif node.op == "input":
                done[node] = self.leaf(node.attr)
            else:
                done[node] = graph.count(hidden) if node.op == "size" else graph.const(node.attr)

        def gradient(names: tuple[str, ...], count: int = 1, width: int = hidden) -> Vector:
            """The sum of those of `names` that the trace has."""
            sums = ([trace.grads.get(Ref(name, at)) for name in names] for at in range(count))
            nodes = (
                reduce(partial(graph, "add"), (done[n] for n in own if n), graph.const(0)) for own in sums
            )
            return tuple(Piece(node, width) for node in nodes)

        new = {ref.name: (Piece(done[node], hidden),) for ref, node in trace.outputs.items()}
        of_input, of_hidden = (
            gradient(("gates", term), len(self.gates)) for term in ("from_input", "from_hidden")
        )
        matrices = {
            "weight_ih": OuterSum(of_input, self.whole("x")),
            "weight_hh": OuterSum(of_hidden, self.whole("h")),
        }
        new.setdefault("y", new["h"])
        if self.projected:
            matrices["weight_hr"] = OuterSum(self.whole("h", Use.ARRIVING), new["h"])
            new["h"] = (Piece(self.times(new["h"], self.weight("weight_hr").T), self.layer.fed_back),)

        grads = {name: gradient((name,)) for name in self.states}
        through_product = self.times(of_hidden, self.weight("weight_hh"))
        grads["h"] = (Piece(graph("add", through_product, grads["h"][0].node), self.layer.fed_back),)
        grads["x"] = (Piece(self.times(of_input, self.weight("weight_ih")), self.layer.features),)
        for name in sorted(self.program.learns.intersection(self.narrow) - {*grads, *matrices}):
            width = self.input(name).width
            names = (name, "bias", "gates") if name in BIASES else (name,)
            grads[name] = gradient(names, max(1, width // hidden), min(width, hidden))

        carried = () if self.layer.single_step else self.states
        return Step(
            graph,
            {self.input(name, Use.INPUT if name in carried else Use.OUTPUT): v for name, v in new.items()},
            {
                self.input(name, Use.ARRIVING if name in carried else Use.GRADIENT): v
                for name, v in grads.items()
            },
            matrices,
            self.program.dtype,
            self.layer.dtype,
        )
