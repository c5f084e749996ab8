"""A traced step as a `Scan`.

The work on weights alone stays in the model's graph, where a runtime folds it.
"""

from __future__ import annotations

from collections.abc import Sequence

from layerswap.engine.onnx import Scan
from layerswap.engine.recurrence import loop_of
from layerswap.engine.step import (
    Buffer,
    Per,
    nodes_of,
    terms,
)
from layerswap.engine.tiled.onnx import scan
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.ir import walk
from layerswap.onnx.custom_op import AddNode, CustomOp
from layerswap.onnx.packing import Packing
from layerswap.programs.call import Tensors
from layerswap.unrolling.program import LIVE, StepCall, UnrolledProgram


class Op(CustomOp[UnrolledProgram]):
    """All that goes in and comes out has the dtype of the maths."""

    @staticmethod
    def export(call: StepCall, add_node: AddNode, packing: Packing) -> Tensors:
        traced, real = call.program.traced, call.program.dtype
        nodes = walk(nodes_of(loop_of(call).step.forward.values()))
        names = ["x", *(leaf.name for leaf in traced.outputs if leaf.per is Per.CARRY)]
        names += [node.attr.buffer.name for node in nodes if node.op == "input"]
        names += [weight.name for node in nodes if node.op == "product" for _, weight in terms(node)]
        names += [LIVE] * call.program.has_lengths
        given = {name: t.to(real) if t.is_floating_point() else t for name, t in call.tensors.items()}
        derived, once = sorted(set(names) - given.keys()), traced.lowered.once
        given |= zip(
            derived, once.evaluate(once.plan(derived)[0], derived, given, call.x.device), strict=True
        )
        specs = call.program.kind.outputs(call)
        tensors = {_input(name): given[name].to(real) for name in names}
        found = add_node(call._replace(tensors=tensors), {name: spec.shape for name, spec in specs.items()})
        return {name: found[name].to(spec.dtype) for name, spec in specs.items()}

    def __init__(self, call: StepCall) -> None:
        direction = "reverse" if call.geometry.reverse else "forward"
        super().__init__(call, {"direction": direction}, list(call.tensors), f"the step {call.program.name}")

    def outputs(self) -> dict[str, str]:
        body, call = self.body, self.call

        def read(buffer: Buffer) -> str:
            lead = {Per.ROW: 2, Per.CALL: 0}.get(buffer.per, 1)
            return body("Reshape", _input(buffer.name), [*[0] * lead, buffer.width])

        def weight(name: str) -> tuple[str, Sequence[int]]:
            return _input(name), call.tensors[_input(name)].shape

        if isinstance(loop := loop_of(call), TiledRecurrence):
            found = scan(body, loop, _input, call.geometry.reverse)
        else:
            found = Scan(body, loop.step, read, weight).outputs(call.geometry.reverse)
        return {
            leaf.name: body("Reshape", found[leaf.name], [*[0] * (1 + (leaf.per is Per.ROW)), *leaf.shape])
            for leaf in call.program.traced.outputs
        }


def _input(name: str) -> str:
    return name.replace(" ", ".")
