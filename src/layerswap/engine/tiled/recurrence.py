"""A tiled step over time: what it saves, and the tensors that each pass reads and writes."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from layerswap.engine.recurrence import Extent, Loop
from layerswap.engine.step import Buffer, Per, Use, is_carry
from layerswap.engine.tiled.step import Read, TiledStep
from layerswap.ir import Node, Ref, saved, walk
from layerswap.programs.call import Call
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value

CHUNK = 16  # steps from one saved state to the next. The backward recomputes those between
_FULL = 16  # elements along an axis that fill any vector


class TiledRecurrence(Loop):
    """`live` names an input `[T, B]`. Where it is zero, a sample keeps its state and gives zeros."""

    step: TiledStep

    def __init__(self, step: TiledStep, live: str | None) -> None:
        self.step, self.live = step, live
        self.states = [read for read in step.writes(backward=False) if is_carry(read.buffer)]
        self.lane = max(step.matrix, key=self._suits_lanes)
        used = {
            axis for _, layout in (*step.reads, *step.writes(False), *step.writes(True)) for axis in layout
        }
        # A tile holds each axis that is not the grid's whole, and then a stretch of the lanes' axis.
        self.tile = (*sorted(used - {*step.grid, self.lane}), self.lane)

    def _suits_lanes(self, axis: str) -> tuple[int, ...]:
        step, size = self.step, self.step.graph.sizes[axis]
        rows = [read for read in (*step.reads, *step.writes(False)) if read.buffer.per is Per.ROW]
        contiguous = sum(
            buffer.width
            for buffer, layout in rows
            if layout[-1:] == (axis,) and buffer.use is not Use.ARRIVING
        )
        return min(size, _FULL // 2), axis in step.grid, min(size, _FULL), contiguous, size

    @cached_property
    def key(self) -> str:
        step = self.step
        parts = [
            walk(step.roots),
            step.writes(False),
            step.writes(True),
            step.graph.sizes,
            step.real,
            self.live,
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def checkpoint(self, state: Read) -> Read:
        """Where a state is saved. The lanes' axis comes last, so that a tile is copied in whole vectors."""
        buffer = Buffer(Use.SAVED, state.buffer.name, state.buffer.width, Per.ROW)
        return Read(buffer, tuple(sorted(state.layout, key=lambda axis: axis == self.lane)))

    def saved_specs(self, extent: Extent) -> dict[Ref, Spec]:
        chunks = (extent.steps + CHUNK - 1) // CHUNK
        # Flat, or an export with a dynamic length would ask whether there is only one chunk.
        return {
            saved(b.name): Spec((chunks * extent.batch * b.width,), self.step.real) for b, _ in self.states
        }

    def flops(self, rows: int, backward: Collection[str] | None = None) -> int:
        return rows * self.step.products[backward is not None]

    def inputs(self, roots: Collection[Node]) -> list[Read]:
        """What `roots` read, but for the carries."""
        return [node.attr for node in walk(roots) if node.op == "input" and not is_carry(node.attr.buffer)]

    def strides(self, read: Read) -> dict[str, int]:
        sizes = [self.step.graph.sizes[axis] for axis in reversed(read.layout)]
        return dict(zip(reversed(read.layout), accumulate(sizes, mul, initial=1), strict=False))

    def dtype(self, buffer: Buffer) -> torch.dtype:
        """That in which a kernel finds or leaves it."""
        return self.step.real if is_carry(buffer) else self.step.dtype(buffer)

    def find(self, stages: Stages, buffer: Buffer) -> Value | None:
        """None for a gradient that has not arrived."""
        return self.source(stages, buffer, self.dtype(buffer))

    def output_specs(self, call: Call) -> dict[str, Spec]:
        """As a kernel leaves them."""
        specs = call.program.kind.outputs(call)
        return {b.name: specs[b.name]._replace(dtype=self.dtype(b)) for b in self.step.forward}

    def in_own_dtypes(self, stages: Stages, outputs: Mapping[str, Value]) -> dict[str, Value]:
        left = self.output_specs(stages.call)
        return {
            name: outputs[name]
            if spec.dtype == left[name].dtype
            else stages.add(Tensor.to, outputs[name], spec.dtype)
            for name, spec in stages.call.program.kind.outputs(stages.call).items()
        }
