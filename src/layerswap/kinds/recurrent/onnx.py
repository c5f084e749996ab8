"""One layer in one direction: ONNX's own op for the stock maths, and a `Scan` for any other."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from onnx import TensorProto

from layerswap.ir import REDUCTIONS, Node, Ref, Role, walk
from layerswap.kinds.recurrent.decorator import STOCK_GATES
from layerswap.kinds.recurrent.geometry import BATCH_SIZES
from layerswap.kinds.recurrent.operands import (
    BIASES,
    RELU,
    TERMS,
    hidden_size,
    separate_gate_terms,
    side_form,
)
from layerswap.onnx.algebra import forward_of, is_input, reached
from layerswap.onnx.body import REDUCE_OPS, Body, Emitter
from layerswap.onnx.custom_op import LENGTHS, AddNode, CustomOp
from layerswap.onnx.packing import Packing
from layerswap.runtime.call import Call, Tensors

_GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn": (0,)}  # ONNX's, in terms of PyTorch's


class Op(CustomOp):
    """`x`, side inputs and noise for each step are `[T, B, ...]` here, and not rows."""

    stock = ("weight_ih", "weight_hh", "bias", *BIASES, "weight_hr")

    @staticmethod
    def export(call: Call, add_node: AddNode, packing: Packing) -> Tensors:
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

    def __init__(self, call: Call) -> None:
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
        self.outside = Emitter(self.body, self._outside)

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
            return summed if separate_gate_terms(self.call.program) else term("gates", at)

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
            gates = self._gates(body, self.read(name), axis=0)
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
        body, formula, roots = self.body, self.formula, self.new.values()
        step = Body(body.dtype, body)
        old = {name: step.name() for name in self.states}
        scanned: dict[str, str] = {}  # the name of each sequence's slice inside the step
        types = dict.fromkeys(old.values(), body.type)

        def sliced(sequence: str, boolean: bool = False) -> str:
            name = scanned.setdefault(sequence, step.name())
            types[name] = TensorProto.BOOL if boolean else body.type
            return name

        # What depends on no state is computed before the loop, for all steps at once.
        carried = reached(roots, is_input("gates", "from_hidden", *self.states))
        per_step = [name for name, noise in formula.noise.items() if noise.per == "step"]
        per_step += [name for name in formula.inputs if side_form(self.call.program, name) != "static"]
        timed = reached(roots, is_input("from_input", *per_step))
        summed = not separate_gate_terms(self.call.program)
        bias = [self.read("bias")] if summed and "bias" in self.inputs else []
        product = step("Gemm", old["h"], self.read("weight_hh"), *bias, transB=1)
        gates = self._gates(step, step("Add", product, sliced(self._wx)) if summed else product)

        def leaf(node: Node) -> str:
            if node not in carried:
                return sliced(self.outside(node), node.boolean) if node in timed else self.outside(node)
            if node.op in REDUCTIONS:
                return step(REDUCE_OPS[node.op], inside(node.args[0]), [-1])
            return old.get(node.attr.name) or gates[node.attr.at]

        inside = Emitter(step, leaf, lambda node: node not in carried)
        whole = reached(roots, is_input("gates", "from_input", "from_hidden", *self.states), pointwise=True)
        new = {
            name: inside(node)
            if node in whole
            else step("Expand", inside(node), step("Shape", old[self.states[-1]]))
            for name, node in self.new.items()
        }
        if "weight_hr" in self.inputs:
            new["h"] = step("Gemm", new["h"], self.read("weight_hr"), transB=1)
        if not scanned:  # a Scan takes its length from an input
            sliced(self.read("x"))
        if LENGTHS in self.inputs:
            live = sliced(self._live, boolean=True)
            new |= {name: step("Where", live, new[name], old[name]) for name in self.states}

        backwards = int(self.call.geometry.reverse)
        *final, y = body.several(
            "Scan",
            len(self.states) + 1,
            *map(self.read, self.states),
            *scanned,
            body=step.graph(types, [new[name] for name in (*self.states, "y")]),
            num_scan_inputs=len(scanned),
            scan_input_directions=[backwards] * len(scanned),
            scan_output_directions=[backwards],
        )
        y = body("Where", self._live, y, 0.0) if LENGTHS in self.inputs else y
        return {"y": y, **dict(zip(self.states, final, strict=True))}

    def _outside(self, node: Node) -> str:
        body = self.body
        if node.op in REDUCTIONS:
            return body(REDUCE_OPS[node.op], self.outside(node.args[0]), [-1])
        if node.op == "size":
            return body.number(body("Div", body("Shape", "weight_hh", end=1), len(self.formula.gates)))
        ref: Ref = node.attr
        name, at, role = ref
        if role is Role.OPTION:
            return self.read(ref)
        if name == "from_input":
            return self._from_input[at]
        if name in self.formula.inputs:
            form = side_form(self.call.program, name)
            if form == "number":
                return body("Unsqueeze", self.read(name), [2])
            return body("Squeeze", self.read(name), [0]) if form == "static" else self.read(name)
        if name in self.biases or name in self.formula.params:
            entries = self.call.tensors[name].numel() // self.hidden
            return body("Gather", body("Reshape", self.read(name), [int(entries), -1]), at)
        return self.read(name)

    def _gates(self, body: Body, joined: str, axis: int = -1) -> list[str]:
        count = len(self.formula.gates)
        return body.several("Split", count, joined, axis=axis, num_outputs=count) if count > 1 else [joined]

    @cached_property
    def _wx(self) -> str:
        return self.body(
            "MatMul", self.read("x"), self.body("Transpose", self.read("weight_ih"), perm=[1, 0])
        )

    @cached_property
    def _from_input(self) -> list[str]:
        return self._gates(self.body, self._wx)

    @cached_property
    def _live(self) -> str:
        """`[T, B, 1]`: whether each step lies within its sample's length."""
        body = self.body
        steps = body("Range", 0, body("Gather", body("Shape", "x"), 0), 1)
        return body("Less", body("Unsqueeze", steps, [1, 2]), body("Unsqueeze", LENGTHS, [1]))
