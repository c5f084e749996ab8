"""Launch code for templates/tiled.h."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from layerswap.backends.cpp import emit
from layerswap.backends.cpp.build import cpu_features
from layerswap.backends.cpp.launch import POOL, large, launch, threads_for
from layerswap.backends.cpp.structs import Array, Struct
from layerswap.engine.recurrence import loop_of
from layerswap.engine.step import Per
from layerswap.engine.tiled.cpp_source import Direction, constants
from layerswap.engine.tiled.cpp_tiles import Tiles
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.ir import Ref, saved
from layerswap.programs.call import Call, Program
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value

_TEMPLATES = Path(__file__).with_name("templates")
_TILE_BYTES = 16 * 1024  # the backward holds a state and its gradient in L1
_LEAST_WIDTH = 16


def specialisation(call: Call) -> tuple[TiledRecurrence, int]:
    """The widest tile, of up to four vectors, that fits the cache and gives each thread one at batch 1."""
    loop = loop_of(call)
    assert isinstance(loop, TiledRecurrence)
    step, item = loop.step, loop.step.real.itemsize
    depth = step.count(axis for axis in step.matrix if axis in loop.tile[:-1])
    width = 4 * (64 if "avx512f" in cpu_features() else 32) // item
    while width > _LEAST_WIDTH and (
        depth * width * item > _TILE_BYTES or step.count(step.grid) < width * torch.get_num_threads()
    ):
        width //= 2
    return loop, width


def source(program: Program, loop: TiledRecurrence, width: int) -> str:
    tiles = Tiles(loop, width)
    forward, backward = Direction(tiles, backward=False), Direction(tiles, backward=True)
    generated = [
        *constants(tiles),
        emit.template(_TEMPLATES / "fields.h"),
        forward.struct("Forward"),
        backward.struct("Backward"),
    ]
    return emit.assemble(_TEMPLATES / "tiled.h", program.dtype, [_arguments(forward, backward)], *generated)


def _arguments(*directions: Direction) -> Struct:
    sizes = dict.fromkeys(("steps", "batch", "reverse", "splits"), "i64")
    tensors = Array(max(len(direction.fields) for direction in directions), "void*")
    return Struct("Arguments", pool=POOL, **sizes, live="void*", tensors=tensors)


class Kernel:
    def __init__(self, library: ctypes.CDLL, program: Program, loop: TiledRecurrence, width: int) -> None:
        self.library, self.loop, self.tiles = library, loop, Tiles(loop, width)
        self.directions = [Direction(self.tiles, backward) for backward in (False, True)]
        self.arguments, counts = _arguments(*self.directions), self.tiles.counts
        self.groups = math.prod(count for axis, count in counts.items() if axis in self.tiles.apart)
        self.group = math.prod(counts.values()) // self.groups  # tiles that add to the same gradients

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        loop, call = self.loop, stages.call
        outputs = {name: large(stages, spec) for name, spec in loop.output_specs(call).items()}
        kept = {ref: large(stages, spec) for ref, spec in loop.saved_specs(loop.extent(call)).items() if save}
        tensors = [
            loop.find(stages, buffer)
            if role in ("input", "first")
            else kept.get(saved(buffer.name))
            if role == "checkpoint"
            else outputs[buffer.name]
            for (buffer, _), _, role in self.directions[0].fields
        ]
        self._launch(stages, self.library.forward, self._threads(stages), self.group, tensors)
        return loop.in_own_dtypes(stages, outputs), kept

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        loop, threads, names = self.loop, self._threads(stages), self.loop.results_for(needs)
        specs, groups = loop.result_specs(stages.call), loop.extent(stages.call).batch * self.groups
        # Each split has its own copy of the gradients, so groups are split only if threads would idle.
        splits = 1 if groups >= 8 * threads else min(self.group, threads // math.gcd(threads, groups))
        tensors, results, copies = list[Value | None](), dict[str, Value](), dict[str, int]()
        for read, _, role in self.directions[1].fields:
            buffer, name = read.buffer, read.buffer.name
            if role not in ("output", "last"):
                tensors.append(loop.find(stages, buffer))
                continue
            if name in names and self.tiles.is_shared(read):
                copies[name] = threads if buffer.per is Per.CALL else splits
                shape = (copies[name],) * (copies[name] > 1) + tuple(specs[name].shape)
                results[name] = stages.add(Tensor.zero_, large(stages, Spec(shape, loop.step.real)))
            elif name in names:
                results[name] = large(stages, specs[name]._replace(dtype=loop.dtype(buffer)))
            tensors.append(results.get(name))
        self._launch(stages, self.library.backward, threads, splits, tensors)
        results |= {name: stages.add(Tensor.sum, results[name], 0) for name in copies if copies[name] > 1}
        return loop.gradients(stages, needs, results)

    def _threads(self, stages: Stages) -> int:
        extent, step = self.loop.extent(stages.call), self.loop.step
        return min(
            threads_for(stages, extent.rows * step.count(step.matrix)),
            extent.batch * self.groups * self.group,
        )

    def _launch(
        self,
        stages: Stages,
        entry: Callable[[bytes], int],
        threads: int,
        splits: int,
        tensors: Sequence[Value | None],
    ) -> None:
        loop, extent = self.loop, self.loop.extent(stages.call)
        live = stages.read(loop.live, loop.step.real) if loop.live else None
        sizes = {"steps": extent.steps, "batch": extent.batch, "reverse": extent.reverse, "splits": splits}
        launch(stages, entry, self.arguments, threads, **sizes, live=live, tensors=tensors)
