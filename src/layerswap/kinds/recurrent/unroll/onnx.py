"""A traced step as a `Scan`.

The work on weights alone stays in the model's graph, where a runtime folds it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, reduce

from onnx import TensorProto

from layerswap.ir import REDUCTIONS, Node, walk
from layerswap.kinds.recurrent.engine.kind import recurrence_of
from layerswap.kinds.recurrent.engine.products import Merged, side_by_side
from layerswap.kinds.recurrent.engine.step import (
    Block,
    Buffer,
    Per,
    Vector,
    dependents,
    is_carry,
    length,
    nodes_of,
    terms,
)
from layerswap.kinds.recurrent.unroll.kind import traced_of
from layerswap.onnx.body import REDUCE_OPS, Body, Emitter
from layerswap.onnx.custom_op import AddNode, CustomOp
from layerswap.onnx.packing import Packing
from layerswap.runtime.call import Call, Tensors


def _forward(call: Call) -> list[Node]:
    return walk(nodes_of(recurrence_of(call).step.forward.values()))


class Op(CustomOp):
    """All that goes in and comes out has the dtype of the maths."""

    @staticmethod
    def export(call: Call, add_node: AddNode, packing: Packing) -> Tensors:
        traced, real, nodes = traced_of(call), call.program.signature.dtype, _forward(call)
        names = ["x", *(leaf.name for leaf in traced.outputs if leaf.per is Per.CARRY)]
        names += [node.attr.buffer.name for node in nodes if node.op == "input"]
        names += [weight.name for node in nodes if node.op == "product" for _, weight in terms(node)]
        given = {name: t.to(real) if t.is_floating_point() else t for name, t in call.tensors.items()}
        derived, once = sorted(set(names) - given.keys()), traced.lowered.once
        given |= zip(
            derived, once.evaluate(once.plan(derived)[0], derived, given, call.x.device), strict=True
        )
        specs = call.program.kind.outputs(call)
        tensors = {name.replace(" ", "."): given[name].to(real) for name in names}
        found = add_node(call._replace(tensors=tensors), {name: spec.shape for name, spec in specs.items()})
        return {name: found[name].to(spec.dtype) for name, spec in specs.items()}

    stock = ()

    def __init__(self, call: Call) -> None:
        super().__init__(call, {"direction": "reverse" if call.geometry.reverse else "forward"})
        self.inputs = list(call.tensors)

    def outputs(self) -> dict[str, str]:
        body, nodes, results = self.body, _forward(self.call), recurrence_of(self.call).step.forward
        step, carried = Body(body.dtype, body), dependents(nodes, is_carry)
        timed = dependents(nodes, lambda buffer: buffer.per is Per.ROW)
        old = {buffer: step.name() for buffer in results if is_carry(buffer)}
        scanned, types = dict[str, str](), dict.fromkeys(old.values(), body.type)
        merged = {
            node: one for one in side_by_side(n for n in nodes if n.op == "product") for node in one.members
        }
        products: dict[int, str] = {}

        def sliced(sequence: str, boolean: bool = False) -> str:
            types[name := scanned.setdefault(sequence, step.name())] = (
                TensorProto.BOOL if boolean else body.type
            )
            return name

        def joined(own: Body, emit: Callable[[Node], str], vector: Vector, lead: str | None) -> str:
            """With the axes `lead`, or with those that its pieces have in common."""
            parts = [emit(node) for node, _ in vector]
            if lead is None and len(vector) == 1 and length(vector[0].node) == vector[0].width > 1:
                return parts[0]
            lead = lead or (steps_and_batch if any(node in timed for node, _ in vector) else batch)
            parts = [
                own("Expand", part, body("Concat", lead, [width], axis=0))
                for part, (_, width) in zip(parts, vector, strict=True)
            ]
            return own("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]

        def leaf(own: Body, emit: Callable[[Node], str], node: Node) -> str:
            if node.op in REDUCTIONS:
                return own(REDUCE_OPS[node.op], emit(node.args[0]), [-1])
            if node.op == "input":
                buffer, start, width = node.attr
                return _columns(own, old.get(buffer) or flat(buffer), start, width, buffer.width)
            product: Merged = merged[node]
            if id(product) not in products:
                summed = (
                    own(
                        "MatMul",
                        joined(own, emit, vector, batch if own is step and len(vector) > 1 else None),
                        self._matrix(weight),
                    )
                    for vector, weight in product.terms
                )
                products[id(product)] = reduce(partial(own, "Add"), summed)
            return _columns(own, products[id(product)], product.members[node], length(node), product.width)

        @cache
        def flat(buffer: Buffer) -> str:
            lead = {Per.ROW: 2, Per.CALL: 0}.get(buffer.per, 1)
            return body("Reshape", buffer.name.replace(" ", "."), [*[0] * lead, buffer.width])

        def within(node: Node) -> str:
            if node in carried:
                return leaf(step, inside, node)
            return sliced(outside(node), node.boolean) if node in timed else outside(node)

        batch, steps_and_batch = body("Shape", "x", start=1, end=2), body("Shape", "x", end=2)
        outside: Emitter = Emitter(body, lambda node: leaf(body, outside, node))
        inside: Emitter = Emitter(step, within, lambda node: node not in carried)
        order = sorted(results, key=lambda buffer: not is_carry(buffer))
        new = [joined(step, inside, results[buffer], batch) for buffer in order]
        if not scanned:  # a Scan takes its length from an input
            sliced("x")
        backwards = int(self.call.geometry.reverse)
        found = body.several(
            "Scan",
            len(order),
            *map(flat, old),
            *scanned,
            body=step.graph(types, new),
            num_scan_inputs=len(scanned),
            scan_input_directions=[backwards] * len(scanned),
            scan_output_directions=[backwards] * (len(order) - len(old)),
        )
        by_name = {buffer.name: value for buffer, value in zip(order, found, strict=True)}
        return {
            one.name: body("Reshape", by_name[one.name], [*[0] * (1 + (one.per is Per.ROW)), *one.shape])
            for one in traced_of(self.call).outputs
        }

    def _matrix(self, block: Block) -> str:
        body, turned = self.body, block.across != 1
        name, start, rows, width, pitch, _ = block.T if turned else block
        flat = body("Pad", body("Reshape", name.replace(" ", "."), [-1]), [0, pitch - width])
        matrix = body("Reshape", body("Slice", flat, [start], [start + rows * pitch]), [rows, pitch])
        matrix = _columns(body, matrix, 0, width, pitch)
        return body("Transpose", matrix, perm=[1, 0]) if turned else matrix


def _columns(body: Body, value: str, start: int, width: int, whole: int) -> str:
    return value if width == whole else body("Slice", value, [start], [start + width], [-1])
