"""Launch code for templates/tiled.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from typing import Any

from triton import cdiv, next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch, Variant, limits
from layerswap.engine.recurrence import loop_of
from layerswap.engine.step import Per
from layerswap.engine.tiled.recurrence import CHUNK, TiledRecurrence
from layerswap.engine.tiled.triton_source import TOTAL_BLOCK, Direction
from layerswap.errors import BackendError
from layerswap.ir import Ref, saved
from layerswap.programs.call import Call
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value

_EACH_THREAD = 16  # elements of one value, of which the backward holds about eight
_WARPS = 8  # for a tile that could be narrower
_MOST_WARPS = 16
_LEAST_WIDTH, _MOST_WIDTH = 8, 64  # from one sector of 32 bytes, to where the vectors along it would spill
_LARGEST = 1 << 16  # elements of one value. Far fewer already spill


def _tiled(call: Call) -> TiledRecurrence:
    loop = loop_of(call)
    assert isinstance(loop, TiledRecurrence)
    return loop


def _width(call: Call) -> int:
    """The widest tile that fits the registers and leaves a program for each SM.

    Each tile repeats the work on the other axes' vectors, and writes its own copy of their gradients.
    """
    loop = _tiled(call)
    step, programs = loop.step, loop.extent(call).batch * loop.step.count(loop.step.grid)
    depth = math.prod(
        next_power_of_2(step.graph.sizes[axis]) for axis in step.matrix if axis in loop.tile[:-1]
    )
    width, room = (
        min(_MOST_WIDTH, next_power_of_2(step.graph.sizes[loop.lane])),
        _WARPS * 32 * _EACH_THREAD * 4 // step.real.itemsize,
    )
    while width > _LEAST_WIDTH and (depth * width > room or programs < width * limits(call.x).sms):
        width //= 2
    return width


def variant_key(call: Call) -> Hashable:
    return _tiled(call).key, _width(call)


def variants(call: Call) -> list[Variant]:
    variant = Tiled(_tiled(call), _width(call))
    if variant.directions[1].elements > _LARGEST:
        raise BackendError(
            f"one tile of the state of {call.program.name} has over {_LARGEST:,} elements, "
            "since the step reduces along its long axes"
        )
    return [variant]


class Tiled(Variant):
    def __init__(self, loop: TiledRecurrence, width: int) -> None:
        self.loop, self.directions = loop, [Direction(loop, width, backward) for backward in (False, True)]
        self.name = f"tiled-{self.directions[0].blocks[loop.lane]}"

    @cached_property
    def source(self) -> str:
        return "\n\n".join(direction.source for direction in self.directions)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        loop, call, groups = self.loop, stages.call, self.directions[0].groups
        outputs = {name: stages.empty(spec) for name, spec in loop.output_specs(call).items()}
        kept = {ref: stages.empty(spec) for ref, spec in loop.saved_specs(loop.extent(call)).items() if save}
        tensors = [
            *(loop.find(stages, buffer) for buffer, _ in (*groups.rows, *groups.fixed, *groups.first)),
            *(kept.get(saved(buffer.name)) or outputs[buffer.name] for buffer, _ in groups.saved),
            *(outputs[buffer.name] for buffer, _ in self.directions[0].results),
        ]
        self._launch(stages, self.directions[0], tensors, 0, SAVES=save)
        return loop.in_own_dtypes(stages, outputs), kept

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        loop, direction, extent = self.loop, self.directions[1], self.loop.extent(stages.call)
        groups, specs, real = direction.groups, loop.result_specs(stages.call), loop.step.real
        # One binary serves whichever gradients arrive, so an absent one has a stand-in that is never read.
        inputs = [
            (b, loop.find(stages, b)) for b, _ in (*groups.rows, *groups.fixed, *groups.first, *groups.saved)
        ]
        present = sum(1 << at for at, buffer in enumerate(direction.arriving) if dict(inputs)[buffer])
        results = {
            b.name: stages.empty(specs[b.name]._replace(dtype=loop.dtype(b))) for b, _ in direction.results
        }
        copies = {}
        for read in direction.totals:
            count = direction.copies(read) * (extent.batch if read.buffer.per is Per.CALL else 1)
            copies[read.buffer.name] = stages.empty(Spec((count, *specs[read.buffer.name].shape), real))
        tensors = [
            *(value or stages.empty(Spec((1,), loop.dtype(buffer))) for buffer, value in inputs),
            *(
                stages.empty(Spec((direction.copies(r), CHUNK, extent.batch, r.buffer.width), real))
                for r in groups.scratch
            ),
            *((results | copies)[buffer.name] for buffer, _ in direction.results),
        ]
        self._launch(stages, direction, tensors, present)
        if copies:
            blocks = sum(cdiv(math.prod(specs[name].shape), TOTAL_BLOCK) for name in copies)
            totals = {"copies": tuple(copies.values()), "results": tuple(results[name] for name in copies)}
            launch = Launch(self, load.load("tiled", direction.source).total, stages, num_warps=4)
            launch.stage(stages, (blocks,), **totals, steps=extent.steps, batch=extent.batch)
        return loop.gradients(stages, needs, results)

    def _launch(
        self, stages: Stages, direction: Direction, tensors: Sequence[Value | None], present: int, **more: Any
    ) -> None:
        loop, extent, module = self.loop, self.loop.extent(stages.call), load.load("tiled", direction.source)
        words = direction.elements * loop.step.real.itemsize // 4
        launch = Launch(
            self,
            module.backward if direction.backward else module.forward,
            stages,
            num_warps=min(_MOST_WARPS, cdiv(words, 32 * _EACH_THREAD)),
            num_stages=1,
            enable_fp_fusion=emit.may_contract_with(loop.exact),
        )
        launch.stage(
            stages,
            (extent.batch * math.prod(direction.counts.values()),),
            tensors=tuple(tensors),
            live=stages.read(loop.live, loop.step.real) if loop.live else None,
            steps=extent.steps,
            batch=extent.batch,
            reverse=int(extent.reverse),
            present=present,
            **more,
        )
