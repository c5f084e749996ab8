"""The maths and the tables of a tiled step, for templates/tiled.py."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.engine.step import Buffer, Per, Use
from layerswap.engine.tiled.recurrence import CHUNK, TiledRecurrence
from layerswap.engine.tiled.step import Read
from layerswap.ir import REDUCTIONS, Node, walk

TOTAL_BLOCK = 1024
_TEMPLATE = Path(__file__).with_name("templates") / "tiled.py"
_PERS = {Per.ROW: 0, Per.SAMPLE: 1, Per.CARRY: 1, Per.CALL: 2}


class Groups(NamedTuple):
    """A kernel's tensors, in the template's order."""

    rows: Sequence[Read]
    fixed: Sequence[Read]
    first: Sequence[Read]
    saved: Sequence[Read]
    scratch: Sequence[Read]
    outputs: Sequence[Read]
    sums: Sequence[Read]
    last: Sequence[Read]


class Direction:
    """The forward or the backward, when a tile has `width` elements along the lanes' axis."""

    def __init__(self, loop: TiledRecurrence, width: int, backward: bool) -> None:
        step = loop.step
        self.loop, self.backward, self.writes = loop, backward, step.writes(backward)
        self.axes = [*(axis for axis in step.grid if axis != loop.lane), *loop.tile]
        self.blocks = {
            axis: next_power_of_2(step.graph.sizes[axis]) if axis in loop.tile else 1 for axis in self.axes
        }
        if loop.lane in step.grid:
            self.blocks[loop.lane] = min(width, self.blocks[loop.lane])
        self.counts = {axis: cdiv(step.graph.sizes[axis], block) for axis, block in self.blocks.items()}
        self.new = [step.writes(backward=False)[state] for state in loop.states]
        inputs, carries = loop.inputs([*self.writes.values(), *self.new]), self._written(Per.CARRY)
        saved = [*map(loop.checkpoint, loop.states)]
        self.groups = Groups(
            [read for read in inputs if read.buffer.per is Per.ROW],
            [read for read in inputs if read.buffer.per is not Per.ROW],
            carries,
            saved,
            [Read(buffer._replace(use=Use.SCRATCH), layout) for buffer, layout in saved if backward],
            self._written(Per.ROW),
            self._written(Per.SAMPLE, Per.CALL),
            carries,
        )
        self.results = [*self.groups.outputs, *self.groups.sums, *self.groups.last]
        self.totals = [
            read
            for read in self.results
            if backward and (self.copies(read) > 1 or read.buffer.per is Per.CALL)
        ]
        self.arriving = [read.buffer for read in (*inputs, *carries) if read.buffer.use is Use.ARRIVING]

    def _written(self, *pers: Per) -> list[Read]:
        return [read for read in self.writes if read.buffer.per in pers]

    def copies(self, read: Read) -> int:
        """How many of a sample's tiles have the same part of it."""
        return math.prod(count for axis, count in self.counts.items() if axis not in read.layout)

    @property
    def elements(self) -> int:
        """Of the largest value in a program."""
        nodes = walk([*self.writes.values(), *self.new])
        spans = [*(node.axes for node in nodes), *(read.layout for read in self.writes)]
        return max(math.prod(map(self.blocks.__getitem__, axes)) for axes in spans)

    @cached_property
    def source(self) -> str:
        loop, groups = self.loop, self.groups
        reads = [read for group in groups for read in group]
        results = range(len(reads) - len(self.results), len(reads))
        totals = [at for at in results if reads[at] in self.totals]
        tables = emit.constants(
            CHUNK=CHUNK,
            TOTAL_BLOCK=TOTAL_BLOCK,
            HAS_LENGTHS=loop.live is not None,
            AXES=len(self.axes),
            RANK=len(loop.tile),
            SIZES=[loop.step.graph.sizes[axis] for axis in self.axes],
            BLOCKS=[*self.blocks.values()],
            COUNTS=[*self.counts.values()],
            STARTS=[*accumulate(map(len, groups), initial=0)],
            WIDTHS=[read.buffer.width for read in reads],
            STRIDES=[[loop.strides(read).get(axis, 0) for axis in self.axes] for read in reads],
            PERS=[_PERS[read.buffer.per] for read in reads],
            OWN_COPY=[at in totals or read.buffer.use is Use.SCRATCH for at, read in enumerate(reads)],
            ARRIVING=[self._bit(read.buffer) * (at not in results) for at, read in enumerate(reads)],
            TOTALS=totals,
            COPIES=[*map(self.copies, self.totals)],
        )
        given = {"rows": groups.rows, "fixed": groups.fixed, "state": loop.states}
        found = [
            [self.writes[read] for read in group] for group in (groups.last, groups.outputs, groups.sums)
        ]
        functions = (
            [
                self._function("recompute", given, [self.new]),
                self._function("retreat", {**given, "carried": groups.first}, found),
            ]
            if self.backward
            else [self._function("advance", given, found[:2])]
        )
        return load.render([_TEMPLATE], loop.step.real, tables, *functions)

    def _bit(self, buffer: Buffer) -> int:
        """Its place in `present`, counted from 1."""
        return self.arriving.index(buffer) + 1 if buffer in self.arriving else 0

    def _function(
        self, name: str, given: Mapping[str, Sequence[Read]], results: Sequence[Sequence[Node]]
    ) -> str:
        nodes = self.loop.step.reads
        known = {
            nodes[read]: f"{group}[{at}]"
            for group, reads in given.items()
            for at, read in enumerate(reads)
            if read in nodes
        }
        body = _Body(known, self)
        returned = ", ".join(map(body.values, results))
        return emit.define(name, ["tile", *given], [*body.lines, f"return {returned}"])


class _Body(emit.Body):
    def __init__(self, known: Mapping[Node, str], direction: Direction) -> None:
        super().__init__(known, direction.loop.exact)
        self.axes, self.tile = direction.axes, direction.loop.tile

    def _expression(self, node: Node) -> str:
        if node.op not in REDUCTIONS:
            return super()._expression(node)
        text = self._names[node.args[0]]
        for axis in (axis for axis in self.tile if axis in node.attr):  # a tile has one entry of any other
            text = f"along({text}, tile, {self.axes.index(axis)}, {emit.REDUCTION_CODES[node.op]})"
        return text
