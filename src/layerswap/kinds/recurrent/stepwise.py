"""Launch code for templates/stepwise.py: at each step cuBLAS's product, then one pointwise kernel."""

from __future__ import annotations

from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch
from layerswap.ir import Ref
from layerswap.kinds.recurrent import tf32
from layerswap.kinds.recurrent.geometry import BATCH_SIZES, step_starts
from layerswap.kinds.recurrent.triton_passes import Data, Recurrence, Rows
from layerswap.runtime.call import Call, Spec
from layerswap.runtime.stages import Stages

_BLOCK = 256


class Stepwise(Recurrence):
    """No program waits for another, so it runs on any device and beside any other work."""

    name = "stepwise"

    def __init__(self, call: Call, last_resort: bool = False) -> None:
        super().__init__(call)
        self.last_resort, whole = last_resort, next_power_of_2(self.hidden)
        self.block = whole if self.cell.needs_rows else min(whole, _BLOCK)

    @cached_property
    def source(self) -> str:
        return self.render("stepwise.py", emit.constants(SPLIT=True, CROWDED=False, BLOCK_H=self.block))

    def recur(self, stages: Stages, data: Data, rows: Rows, **arguments: Any) -> None:
        call, backward, x = stages.call, arguments["BACKWARD"], stages.call.x
        batch, width = len(call.tensors["c"]), self.hidden if backward else len(call.tensors["weight_hh"])
        kernel = load.load(f"lstm_{call.program.formula.name}", self.source).step
        launch = Launch(
            self, kernel, x, num_warps=min(16, cdiv(self.block, 64)), enable_fp_fusion=self.cell.contract
        )
        if not (self.single and backward):
            data = data._replace(passed=stages.empty(Spec((batch, width), call.program.signature.dtype)))
        stages.add(
            partial(self._backward_steps if backward else self._forward_steps, launch, tf32.math_mode(call)),
            stages.add(_spans, stages.inputs.get(Ref(BATCH_SIZES)), len(x), batch, call.geometry.reverse),
            data,
            (arguments["numbers"], arguments["arrived"]),
            *(stages.read(name, x.dtype) for name in ("weight_hh", "weight_hr") if name in call.tensors),
        )

    def _forward_steps(
        self,
        launch: Launch,
        mode: int | None,
        spans: list[tuple[int, int]],
        data: Data,
        given: Any,
        weight: Tensor,
        outer: Tensor | None = None,
    ) -> None:
        h, weight, blocks = data.states[0], weight.t(), cdiv(self.hidden, self.block)
        for (start, rows), (following, next_rows) in pairwise(spans):
            tf32.multiply(h[start : start + rows], weight, data.passed[:rows], mode)
            launch((rows, blocks, 1), data, *given, start, rows, following, next_rows, False)
            if outer is not None and (both := min(rows, next_rows)):
                tf32.multiply(data.finals[0][:both], outer.t(), h[following : following + both], mode)

    def _backward_steps(
        self,
        launch: Launch,
        mode: int | None,
        spans: list[tuple[int, int]],
        data: Data,
        given: Any,
        weight: Tensor,
        outer: Tensor | None = None,
    ) -> None:
        blocks = cdiv(self.hidden, self.block)
        for (following, next_rows), (start, rows) in pairwise(reversed(spans)):
            if both := min(rows, next_rows):
                of_h = data.passed[:both] if outer is None else data.dfed[start : start + both]
                tf32.multiply(data.dhidden[following : following + both], weight, of_h, mode)
            if outer is not None:
                tf32.multiply(data.dfed[start : start + rows], outer, data.passed[:rows], mode)
            launch((rows, blocks, 1), data, *given, start, rows, following, next_rows, True)


def _spans(batch_sizes: Tensor | None, rows: int, batch: int, reverse: bool) -> list[tuple[int, int]]:
    """The first row and the number of rows of each step in the order taken, then of an empty one."""
    spans = [
        (start, end - start) for start, end in pairwise(step_starts(batch_sizes, rows, batch)) if end > start
    ]
    return [*(reversed(spans) if reverse else spans), (0, 0)]
