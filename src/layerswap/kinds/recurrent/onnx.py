"""One layer of an LSTM in one direction: the `LSTM` op for the stock maths, and a `Scan` for any other."""

from __future__ import annotations

from functools import cached_property

from onnx import TensorProto

from layerswap.ir import REDUCTIONS, Node, Ref, Role
from layerswap.kinds.recurrent.geometry import BATCH_SIZES
from layerswap.kinds.recurrent.passes import separate_gate_terms
from layerswap.onnx.algebra import forward_of, is_input, reached
from layerswap.onnx.body import REDUCE_OPS, Body, Emitter
from layerswap.onnx.custom_op import LENGTHS, AddNode, CustomOp
from layerswap.onnx.packing import Packing
from layerswap.runtime.call import Call, Tensors


class Op(CustomOp):
    """`x`, side inputs and noise for each step are `[T, B, ...]` here, and not rows."""

    stock = ("weight_ih", "weight_hh", "bias", "weight_hr")

    @staticmethod
    def export(call: Call, add_node: AddNode, packing: Packing) -> Tensors:
        formula, tensors = call.program.formula, dict(call.tensors)
        batch, hidden = tensors["c"].shape
        if "bias_ih" in tensors:
            tensors["bias"] = tensors.pop("bias_ih") + tensors.pop("bias_hh")
        layout = packing.layout(tensors.pop(BATCH_SIZES)) if BATCH_SIZES in tensors else None
        per_step = [name for name, noise in formula.noise.items() if noise.per == "step"]
        for name in ("x", *per_step, *formula.inputs):
            if (rows := tensors.get(name)) is not None:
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
        self.outside = Emitter(self.body, self._outside)

    def outputs(self) -> dict[str, str]:
        return self._stock() if self._is_stock() else self._scanned()

    def _is_stock(self) -> bool:
        # ONNX's LSTM has no projection, and ONNX Runtime has none in float64.
        if self.double or "weight_hr" in self.inputs or self.formula.states or len(self.formula.gates) != 4:
            return False
        graph = self.graph

        def gate(at: int) -> Node:
            wx, uh, bias, gates = (
                graph.input(Ref(name, at), "H") for name in ("from_input", "from_hidden", "bias", "gates")
            )
            summed = graph("add", graph("add", wx, uh), bias if "bias" in self.inputs else 0.0)
            return graph(
                "tanh" if at == 2 else "sigmoid", summed if separate_gate_terms(self.call.program) else gates
            )

        # A graph holds each expression once, so equal maths is the same node.
        i, f, g, o = map(gate, range(4))
        c = graph("add", graph("mul", f, graph.input(Ref("c"), "H")), graph("mul", i, g))
        h = graph("mul", o, graph("tanh", c))
        return self.new == {"y": h, "h": h, "c": c}

    def _stock(self) -> dict[str, str]:
        body = self.body

        def reordered(name: str) -> str:
            i, f, g, o = body.several("Split", 4, self.read(name), num_outputs=4)
            return body("Unsqueeze", body("Concat", i, o, f, g, axis=0), [0])

        bias = lengths = ""
        if "bias" in self.inputs:
            summed = reordered("bias")
            bias = body("Concat", summed, body("Expand", 0.0, body("Shape", summed)), axis=1)
        if LENGTHS in self.inputs:
            lengths = body("Cast", LENGTHS, to=TensorProto.INT32)
        operands = [self.read("x"), reordered("weight_ih"), reordered("weight_hh"), bias, lengths]
        operands += [body("Unsqueeze", self.read(name), [0]) for name in self.states]
        hidden = int(self.call.tensors["c"].shape[1])
        y, h, c = body.several("LSTM", 3, *operands, hidden_size=hidden, direction=self.direction)
        return {"y": body("Squeeze", y, [1]), "h": body("Squeeze", h, [0]), "c": body("Squeeze", c, [0])}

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
        timed = reached(roots, is_input("from_input", *per_step, *formula.inputs))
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
            name: inside(node) if node in whole else step("Expand", inside(node), step("Shape", old["c"]))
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
            return body("Unsqueeze", self.read(name), [2])
        if name == "bias" or name in self.formula.params:
            entries = self.call.tensors[name].numel() // self.call.tensors["c"].shape[1]
            return body("Gather", body("Reshape", self.read(name), [int(entries), -1]), at)
        return self.read(name)

    def _gates(self, body: Body, joined: str) -> list[str]:
        count = len(self.formula.gates)
        return body.several("Split", count, joined, axis=-1, num_outputs=count) if count > 1 else [joined]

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
