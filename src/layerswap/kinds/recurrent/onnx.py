"""One layer in one direction: ONNX's own op for the stock maths, and a `Scan` for any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from layerswap.engine.geometry import BATCH_SIZES
from layerswap.engine.onnx import Scan
from layerswap.engine.step import Buffer, Per, Use, masked
from layerswap.ir import Node, Ref, option, walk
from layerswap.kinds.recurrent.decorator import STOCK_GATES
from layerswap.kinds.recurrent.operands import (
    BIASES,
    RELU,
    TERMS,
    hidden_size,
    separate_gate_terms,
)
from layerswap.kinds.recurrent.wiring import wired
from layerswap.onnx.algebra import forward_of
from layerswap.onnx.custom_op import LENGTHS, AddNode, FormulaOp
from layerswap.onnx.packing import Packing
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall

_GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}  # ONNX's, in terms of PyTorch's


class Op(FormulaOp):
    """`x`, side inputs and noise for each step are `[T, B, ...]` here, and not rows."""

    stock = ("weight_ih", "weight_hh", "bias", *BIASES, "weight_hr")

    @staticmethod
    def export(call: FormulaCall, add_node: AddNode, packing: Packing) -> Tensors:
        formula, tensors = call.program.formula, dict(call.tensors)
        batch, hidden = tensors["h"].shape[0], hidden_size(tensors)
        if "bias_ih" in tensors and call.program.reads.isdisjoint(BIASES):
            tensors["bias"] = tensors.pop("bias_ih") + tensors.pop("bias_hh")
        layout = packing.layout(tensors.pop(BATCH_SIZES)) if BATCH_SIZES in tensors else None
        per_step = [name for name, noise in formula.noise.items() if noise.per == "step"]
        for name in ("x", *per_step, *formula.inputs):
            if (rows := tensors.get(name)) is not None and rows.dim() < 3:
                tensors[name] = layout.unpack(rows) if layout else rows.unflatten(0, (-1, batch))
        if layout:
            tensors[LENGTHS] = layout.lengths
        shapes = {"y": (tensors["x"].shape[0], batch, hidden)} | {
            name: tensors[name].shape for name in call.program.outputs[1:]
        }
        outputs = add_node(call._replace(tensors=tensors), shapes)
        return outputs | {"y": layout.pack(outputs["y"]) if layout else outputs["y"].flatten(0, 1)}

    def __init__(self, call: FormulaCall) -> None:
        self.direction = "reverse" if call.geometry.reverse else "forward"
        super().__init__(call, {"direction": self.direction})
        self.formula = call.program.formula
        self.states = call.program.differentiable[1:]
        self.graph, self.new = forward_of(call.program.ir, ["y", *self.states])
        self.new.setdefault("y", self.new["h"])
        done: dict[Node, Node] = {}
        for node in walk(self.new.values()):
            is_relu = node.op == "input" and node.attr.name == RELU
            done[node] = (
                self.graph.const(float(call.geometry.relu)) if is_relu else self.graph.rebuild(node, done)
            )
        self.new = {name: done[node] for name, node in self.new.items()}
        self.hidden = int(hidden_size(call.tensors))
        self.biases = [name for name in ("bias", *BIASES) if name in self.inputs]

    def outputs(self) -> dict[str, str]:
        return self._stock() if self._is_stock() else self._scanned()

    def _is_stock(self) -> bool:
        # ONNX's ops have no projection, and ONNX Runtime has none of them in float64.
        kind, graph = self.formula.kind, self.graph
        if self.double or "weight_hr" in self.inputs or self.formula.states:
            return False
        if len(self.formula.gates) != len(STOCK_GATES[kind]):
            return False

        def term(name: str, at: int = 0) -> Node:
            lacking = name.startswith("bias") and self.biases == []
            return graph.const(0) if lacking else graph.input(Ref(name, at), "H")

        def gate(at: int) -> Node:
            summed = graph(
                "add", graph("add", term("from_input", at), term("from_hidden", at)), term("bias", at)
            )
            return summed if separate_gate_terms(self.call.program.ir) else term("gates", at)

        # A graph holds each expression once, so equal maths is the same node.
        if kind == "rnn":
            h = graph("max", gate(0), 0) if self.call.geometry.relu else graph("tanh", gate(0))
            return self.new == {"y": h, "h": h}
        if kind == "gru":
            wx, uh = (
                [graph("add", term(product, at), term(bias, at)) for at in range(3)]
                for product, bias in zip(TERMS, BIASES, strict=False)
            )
            r, z = (graph("sigmoid", graph("add", wx[at], uh[at])) for at in range(2))
            n = graph("tanh", graph("add", wx[2], graph("mul", r, uh[2])))
            h = graph("add", graph("mul", graph("sub", 1, z), n), graph("mul", z, term("h")))
            return self.new == {"y": h, "h": h}
        i, f, g, o = (graph("tanh" if at == 2 else "sigmoid", gate(at)) for at in range(4))
        c = graph("add", graph("mul", f, term("c")), graph("mul", i, g))
        h = graph("mul", o, graph("tanh", c))
        return self.new == {"y": h, "h": h, "c": c}

    def _stock(self) -> dict[str, str]:
        body, kind = self.body, self.formula.kind

        def reordered(name: str) -> str:
            count = len(self.formula.gates)
            gates = body.several("Split", count, self.read(name), axis=0, num_outputs=count)
            return body("Unsqueeze", body("Concat", *(gates[at] for at in _GATE_ORDERS[kind]), axis=0), [0])

        biases, lengths = [*map(reordered, self.biases)], ""
        if len(biases) == 1:
            biases.append(body("Expand", 0.0, body("Shape", biases[0])))
        if LENGTHS in self.inputs:
            lengths = body("Cast", LENGTHS, to=TensorProto.INT32)
        operands = [self.read("x"), reordered("weight_ih"), reordered("weight_hh")]
        operands += [body("Concat", *biases, axis=1) if biases else "", lengths]
        operands += [body("Unsqueeze", self.read(name), [0]) for name in self.states]
        attributes: dict[str, Any] = {"hidden_size": self.hidden, "direction": self.direction}
        attributes |= {"linear_before_reset": 1} if kind == "gru" else {}
        attributes |= {"activations": ["Relu"]} if self.call.geometry.relu else {}
        y, *final = body.several(kind.upper(), 1 + len(self.states), *operands, **attributes)
        squeezed = {name: body("Squeeze", state, [0]) for name, state in zip(self.states, final, strict=True)}
        return {"y": body("Squeeze", y, [1]), **squeezed}

    def _scanned(self) -> dict[str, str]:
        body, call = self.body, self.call
        names = {"bias": "bias_ih"}  # the sum of the biases takes the place of one
        tensors = {names.get(name, name): tensor for name, tensor in call.tensors.items()}
        step = wired(call._replace(tensors=tensors, geometry=call.geometry._replace(single_step=False))).step
        live = Buffer(Use.INPUT, LENGTHS, 1, Per.ROW)

        def read(buffer: Buffer) -> str:
            if buffer == live:
                steps = body("Range", 0, body("Gather", body("Shape", "x"), 0), 1)
                return body.number(
                    body("Less", body("Unsqueeze", steps, [1, 2]), body("Unsqueeze", LENGTHS, [1]))
                )
            if buffer.per is Per.NUMBER:
                return self.read(option(buffer.name))
            value = self.read(buffer.name if buffer.name in call.tensors else "bias")
            rank = tensors[buffer.name].dim()
            if buffer.per is Per.ROW:
                return value if rank == 3 else body("Unsqueeze", value, [2])
            return (
                value
                if rank == 2 and buffer.per is not Per.CALL
                else body("Reshape", value, [-1, buffer.width])
            )

        def weight(name: str) -> tuple[str, Sequence[int]]:
            return self.read(name), tensors[name].shape

        scan = Scan(body, masked(step, live) if LENGTHS in self.inputs else step, read, weight)
        found = scan.outputs(call.geometry.reverse)
        return {name: found[name] for name in ("y", *self.states)}
