"""What the runtime, the back ends and the exporter ask about a step. It replaces no layer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from layerswap.backends.kind import Flops
from layerswap.backends.probes import Probes
from layerswap.engine.kind import EngineKind
from layerswap.engine.recurrence import Loop
from layerswap.engine.step import Per
from layerswap.onnx.kind import OnnxKind
from layerswap.programs.call import Differentiate, Tensors
from layerswap.programs.layout import Spec, expect_shapes
from layerswap.programs.packing import Data
from layerswap.unrolling import eager, flops, stored, unused
from layerswap.unrolling.probes import StepProbes
from layerswap.unrolling.program import KIND, LIVE, Geometry, StepCall, UnrolledProgram


class UnrollKind(EngineKind[UnrolledProgram], OnnxKind):
    """Its operands are the step's own tensors, in their own shapes."""

    name = KIND
    skips_unused_outputs = True

    def recurrence(self, call: StepCall) -> Loop:
        return call.program.recurrence

    def unflatten(self, fields: Sequence[int]) -> Geometry:
        return Geometry(*map(bool, fields))

    def check(self, call: StepCall) -> None:
        traced, (steps, batch) = call.program.traced, call.x.shape[:2]
        lead = {Per.ROW: (steps, batch), Per.CALL: ()}
        leaves = (*traced.inputs, *traced.noise)
        shapes = {leaf.name: (*lead.get(leaf.per, (batch,)), *leaf.shape) for leaf in leaves}
        expect_shapes(call.program.name, call.tensors, shapes | {LIVE: (steps, batch)})

    def to_data(self, program: UnrolledProgram) -> Data:
        return stored.to_data(program)

    def from_data(self, name: str, data: Data) -> UnrolledProgram:
        return stored.from_data(name, data)

    def outputs(self, call: StepCall) -> dict[str, Spec]:
        lead = call.x.shape[:2]
        return {
            leaf.name: Spec((*lead[leaf.per is Per.CARRY :], *leaf.shape), leaf.dtype)
            for leaf in call.program.traced.outputs
        }

    def backward_from(
        self, program: UnrolledProgram, arrived: Collection[str], needs: Sequence[str], backend: str
    ) -> Differentiate | None:
        return unused.backward_from(program, arrived, needs, backend)

    def eager(self, call: StepCall, tensors: Tensors) -> Tensors:
        return eager.run(call, tensors)

    def probes(self) -> Probes[UnrolledProgram]:
        return StepProbes()

    def flops(self) -> Flops:
        return flops

    def onnx_op(self) -> Any:
        from layerswap.unrolling.onnx import Op

        return Op
