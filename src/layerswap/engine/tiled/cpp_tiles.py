"""How a CPU cuts a step into tiles, and how a tile's values lie in a thread's memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from layerswap.engine.step import Per
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.engine.tiled.step import Read
from layerswap.engine.tiled.sweeps import Space

PAD = 16  # elements, which any vector's lanes divide


class Array(NamedTuple):
    """Reals in a thread's memory `m`. One with a `pitch` has a copy for each step `t` of a chunk."""

    space: Space
    start: int
    pitch: int = 0

    @property
    def address(self) -> str:
        return f"m + {self.start} + {self.pitch} * t" if self.pitch else f"m + {self.start}"


class Tiles:
    """A tile has `width` elements along the lanes' axis. `counts` has each axis with several tiles."""

    def __init__(self, loop: TiledRecurrence, width: int) -> None:
        step, lane = loop.step, loop.lane
        self.loop, self.step, self.axes = loop, step, frozenset(loop.tile)
        self.extents = {axis: step.graph.sizes[axis] for axis in loop.tile}
        self.extents[lane] = min(width, self.extents[lane]) if lane in step.grid else self.extents[lane]
        counts = {axis: -(-step.graph.sizes[axis] // self.extents.get(axis, 1)) for axis in step.grid}
        summed = [layout for buffer, layout in step.writes(backward=True) if buffer.per is not Per.CALL]
        # Tiles that differ in an axis of all gradients write to different places, so those axes come first.
        self.apart = [axis for axis in counts if all(axis in layout for layout in summed)]
        self.counts = {
            axis: counts[axis] for axis in dict.fromkeys([*self.apart, *counts]) if counts[axis] > 1
        }

    def is_shared(self, read: Read) -> bool:
        """Whether several tiles add to the same entries of this gradient."""
        return read.buffer.per is Per.CALL or any(axis not in read.layout for axis in self.counts)

    def ordered(self, space: Space) -> list[str]:
        """Its last axis lies along the lanes."""
        return [axis for axis in self.loop.tile if axis in space]

    def strides(self, space: Space) -> dict[str, int]:
        """Those of an array, whose rows are padded to whole vectors."""
        axes = self.ordered(space)
        return {
            axis: self.size(frozenset(axes[at + 1 :])) if axes[at + 1 :] else 1
            for at, axis in enumerate(axes)
        }

    def size(self, space: Space) -> int:
        *outer, last = [self.extents[axis] for axis in self.ordered(space)] or [1]
        return math.prod(outer) * -(-last // PAD) * PAD
