"""The C++ of one sweep over a tile. `w` counts the vectors along its last axis, and `i0`, ... the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from layerswap.backends.cpp import emit
from layerswap.engine.tiled.cpp_tiles import PAD, Array, Tiles
from layerswap.engine.tiled.sweeps import Space
from layerswap.ir import REDUCTIONS, Node, walk

_HELD = 64  # the most elements along the lanes that stay in registers through a loop


class Write(NamedTuple):
    node: Node
    array: Array
    adds: bool = False


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class Loops:
    """It loads the values in `places`, and leaves each of `reductions` in its array."""

    def __init__(
        self,
        tiles: Tiles,
        space: Space,
        places: dict[Node, Array],
        reductions: Mapping[Node, Array],
        writes: list[Write],
    ) -> None:
        self.tiles, self.places, self.reductions, self.writes = tiles, places, reductions, writes
        *self.outer, self.last = tiles.ordered(space) or [""]
        self.length = tiles.extents.get(self.last, 1)
        self.each_vector = "UNROLLED " * (self.length <= _HELD) + "for (int w = 0; w < vectors; w++)"
        roots = [*(node.args[0] for node in reductions), *(write.node for write in writes)]
        self.nodes = walk(roots, stop=places)
        self.names: dict[Node, str] = {}
        self.before: list[list[str]] = [[] for _ in (*self.outer, self.last)]  # each loop
        self.innermost: list[str] = []
        self.after: list[str] = []

    def lines(self) -> list[str]:
        for at, node in enumerate(self.nodes):
            self.names[node] = self._value(node, f"v{at}")
        for at, (node, array) in enumerate(self.reductions.items()):
            self._reduce(node, array, f"r{at}")
        for node, array, adds in self.writes:
            value = f"select({self.names[node]}, splat(1), splat(0))" if node.boolean else self.names[node]
            address = self._address(array)
            self.innermost.append(f"store({address}, {f'load({address}) + ' * adds}{value});")
        extents = enumerate(self.tiles.extents[axis] for axis in self.outer)
        heads = [
            *(f"for (int i{at} = 0; i{at} < {extent}; i{at}++)" for at, extent in extents),
            self.each_vector,
        ]
        lines = self.innermost
        for head, before in zip(reversed(heads), reversed(self.before), strict=True):
            lines = [*before, f"{head} {{", *indented(lines), "}"]
        return [
            "{",
            *indented([f"constexpr int vectors = divide_up({self.length}, lanes);", *lines, *self.after]),
            "}",
        ]

    def _value(self, node: Node, name: str) -> str:
        """Computes it, or loads it as far outside as it can. Returns an expression for it."""
        kind = "mask" if node.boolean else "vec"
        if node not in self.places:
            is_its_term = node.op in REDUCTIONS  # along an axis of which a tile has one entry
            text = (
                self.names[node.args[0]]
                if is_its_term
                else emit.expression(node, self.names, self.tiles.loop.exact)
            )
            self.innermost.append(f"const {kind} {name} = {text};")
            return name
        array, truth = self.places[node], " != 0" * node.boolean
        level = max((at + 1 for at, axis in enumerate(self.outer) if axis in array.space), default=0)
        if self.last not in array.space:
            self.before[level].append(f"const {kind} {name} = splat(*({self._address(array)})){truth};")
        elif self.length <= _HELD and level < len(self.outer):
            load = f"{self.each_vector} {name}[w] = load({self._address(array)}){truth};"
            self.before[level] += [f"{kind} {name}[vectors];", load]
            return f"{name}[w]"
        else:
            self.innermost.append(f"const {kind} {name} = load({self._address(array)}){truth};")
        return name

    def _reduce(self, node: Node, array: Array, name: str) -> None:
        tiles, op, term = self.tiles, node.op, self.names[node.args[0]]
        kept = {axis: tiles.extents[axis] for axis in self.outer if axis in array.space}
        extents = list(kept.values())
        rows, row = (
            math.prod(extents),
            self._offset({a: math.prod(extents[at + 1 :]) for at, a in enumerate(kept)}),
        )
        if self.last in array.space:
            self.before[0].append(f"Partial<{op}, {rows} * vectors> {name};")
            self.innermost.append(f"{name}.take(({row}) * vectors + w, {term});")
            self.after.append(f"{name}.store_rows<{self.length}>({array.address});")
            return

        # Along the lanes, vectors are combined first, and then their lanes, for many rows at once.
        is_ragged = self.last == tiles.loop.lane and tiles.step.graph.sizes[self.last] % self.length
        if is_ragged or self.length % PAD:
            count = "valid" if is_ragged else self.length
            term = f"select(first_lanes({count} - w * lanes), {term}, identity({op}))"
        if not kept:  # a few sums side by side, since each addition waits for the one before
            start, take, parts = (
                f"Partial<{op}, 4> {name};",
                f"{name}.take(w % 4, {term});",
                f"{name}.joined()",
            )
        elif len(kept) < len(self.outer):
            start, take, parts = (
                f"Partial<{op}, {rows}> {name};",
                f"{name}.take({row}, {term});",
                f"{name}.values",
            )
        else:  # each row is finished in one go
            start, parts = f"vec {name}[{rows}];", name
            take = f"{name}[{row}] = w ? combine({op}, {name}[{row}], {term}) : {term};"
        self.before[0].append(start)
        self.innermost.append(take)
        self.after.append(f"collapse<{op}, {rows}, {extents[-1] if kept else 1}>({parts}, {array.address});")

    def _offset(self, strides: Mapping[str, int]) -> str:
        terms = [f"{strides[axis]} * i{at}" for at, axis in enumerate(self.outer) if axis in strides]
        return " + ".join(terms) or "0"

    def _address(self, array: Array) -> str:
        along_lanes = " + w * lanes" * (self.last in array.space)
        return f"{array.address} + {self._offset(self.tiles.strides(array.space))}{along_lanes}"
