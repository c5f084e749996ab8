"""The loop on the host: at each step cuBLAS's products, and templates/stepwise.py between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from layerswap.backends.triton.launch import Launch
from layerswap.engine import blas
from layerswap.engine.geometry import BATCH_SIZES, step_starts
from layerswap.engine.phases import rotated
from layerswap.engine.stages import Product
from layerswap.engine.step import Per
from layerswap.engine.triton_passes import SLOTS, Memory, Passes, Sweeps, launches
from layerswap.ir import Ref

Spans = tuple[int, int, int, int, int, int]  # as the kernel takes them


class Stepwise(Passes):
    """No program waits for another, so it runs on any device and beside any other work."""

    name = "stepwise"

    @cached_property
    def _loops(self) -> list[list[Product | Sweeps]]:
        return [
            launches(self.recurrence, layout, rotated(plan.loop), True)
            for plan, layout in zip(self.plans, self.layouts, strict=True)
        ]

    def loop_sources(self, backward: bool) -> list[str]:
        return [one.source for one in self._loops[backward] if isinstance(one, Sweeps)]

    def loop(self, memory: Memory) -> None:
        stages, extent, actions = memory.stages, memory.extent, list[tuple[Callable[..., None], Any]]()
        stages.switch(blas.switches)
        for one in self._loops[memory.backward]:
            if isinstance(one, Sweeps):
                given = tuple(memory.arguments(one.module).values())
                actions.append((partial(_sweep, one, one.launch(self, stages)), given))
                continue
            for at, (operand, weight) in enumerate(one.terms):
                how = (blas.math_mode(stages.call), at > 0, operand.buffer.per is Per.ROW, extent.batch)
                matrices = (
                    memory.rows_of(operand),
                    memory.block(memory[weight.name], weight),
                    memory.rows_of(one.result),
                )
                actions.append((partial(_multiply, *how), matrices))
        early = any(task.ahead for task in rotated(self.plans[memory.backward].loop))
        sizes = stages.inputs.get(Ref(BATCH_SIZES))
        stages.add(
            _steps, actions, stages.add(_spans, sizes, *extent[:2], extent.reverse ^ memory.backward, early)
        )


def _steps(actions: Sequence[tuple[Callable[..., None], Any]], steps: Sequence[Spans]) -> None:
    for spans in steps:
        for action, operands in actions:
            action(spans, *operands)


def _sweep(sweeps: Sweeps, launch: Launch, spans: Spans, *given: Any) -> None:
    launch(sweeps.grid(max(spans[1], spans[3])), *given, *spans)


def _multiply(
    mode: int | None,
    add: bool,
    by_row: bool,
    batch: int,
    spans: Spans,
    operand: Tensor,
    weight: Tensor,
    out: Tensor,
) -> None:
    start, rows, slot = spans[0], spans[1], spans[-1] * batch
    if rows:
        first = start if by_row else slot
        blas.multiply(operand[first : first + rows], weight, out[slot : slot + rows], mode, add)


def _spans(batch_sizes: Tensor | None, rows: int, batch: int, reverse: bool, early: bool) -> list[Spans]:
    """For each step in the order taken. Starting `early` takes an empty one first."""
    spans = [
        (start, end - start) for start, end in pairwise(step_starts(batch_sizes, rows, batch)) if end > start
    ]
    spans = [*[(0, 0)] * early, *(reversed(spans) if reverse else spans), (0, 0), (0, 0)]
    return [(*spans[at], *spans[at + 1], spans[at + 2][1], at % SLOTS) for at in range(len(spans) - 2)]
