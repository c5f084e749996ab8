"""The C++ of a tiled step, for templates/tiled.h: a table of its tensors and a function for each pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from layerswap.backends.cpp import emit
from layerswap.engine.step import Per, Use, dependents, is_arriving, is_carry
from layerswap.engine.tiled.cpp_loops import Loops, Write, indented
from layerswap.engine.tiled.cpp_tiles import PAD, Array, Tiles
from layerswap.engine.tiled.recurrence import CHUNK
from layerswap.engine.tiled.step import Read
from layerswap.engine.tiled.sweeps import Store, reduces, schedule
from layerswap.ir import Node, walk

_COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan", "pow"}
_TYPES = {torch.float16: 1, torch.bfloat16: 2}  # as `Element` in tiled.h takes them


class Field(NamedTuple):
    """A tensor, and the array that its tile is copied to or from."""

    read: Read
    array: Array
    role: str  # one of `Role` in tiled.h


class Direction:
    """The forward or the backward: its fields, its memory and its functions."""

    def __init__(self, tiles: Tiles, backward: bool) -> None:
        self.tiles, self.loop, self.size = tiles, tiles.loop, 0
        self.fields: list[Field] = []
        self.functions: list[str] = []
        writes = tiles.step.writes(backward)
        new = {state: tiles.step.writes(backward=False)[state] for state in self.loop.states}
        inputs = self._arrays(self.loop.inputs([*writes.values(), *new.values()]))
        self.fields += [Field(read, array, "input") for read, array in inputs.items()]
        known = self._by_node(inputs)
        if backward:
            states = {state: self._array(state.layout, CHUNK + 1) for state in new}
            known |= self._by_node(states)
            known |= self._recompute(new, states, known, writes.values())
        carries = self._step("retreat" if backward else "advance", writes, known)
        self.fields += [
            Field(read, array, role) for read, array in carries.items() for role in ("first", "last")
        ]
        saved = states if backward else carries
        self.fields += [
            Field(self.loop.checkpoint(state), array, "checkpoint") for state, array in saved.items()
        ]

    def _array(self, axes: Iterable[str], copies: int = 1) -> Array:
        space = self.tiles.axes.intersection(axes)
        start, size = self.size, self.tiles.size(space)
        self.size += size * copies
        return Array(space, start, size * (copies > 1))

    def _arrays(self, reads: Iterable[Read]) -> dict[Read, Array]:
        return {read: self._array(read.layout, CHUNK if read.buffer.per is Per.ROW else 1) for read in reads}

    def _by_node(self, arrays: Mapping[Read, Array]) -> dict[Node, Array]:
        nodes = self.tiles.step.reads
        return {nodes[read]: array for read, array in arrays.items() if read in nodes}

    def _homes(self, writes: Iterable[Write]) -> dict[Node, Array]:
        """The values that can be loaded from where they are written, as they have that array's axes."""
        return {
            node: array
            for node, array, _ in writes
            if node.args and array.space == node.axes & self.tiles.axes
        }

    def _recompute(
        self,
        new: Mapping[Read, Node],
        states: Mapping[Read, Array],
        known: Mapping[Node, Array],
        wanted: Iterable[Node],
    ) -> dict[Node, Array]:
        """Returns what it leaves for the backward: the next states, and what would cost much to redo."""
        writes = [
            Write(new[state], array._replace(start=array.start + array.pitch))
            for state, array in states.items()
        ]
        homes, gradients = self._homes(writes), dependents(walk(self.tiles.step.roots), is_arriving)

        def is_kept(node: Node) -> bool:
            is_costly = node.op in _COSTLY or reduces(node, self.tiles.axes)
            return node in homes or (is_costly and node not in gradients)

        kept = [node for node in walk(wanted, stop=is_kept) if is_kept(node) and node not in homes]
        writes += [Write(node, self._array(node.axes, CHUNK)) for node in kept]
        self._function("recompute", writes, known, homes := self._homes(writes))
        return homes

    def _step(
        self, name: str, results: Mapping[Read, Node], known: Mapping[Node, Array]
    ) -> dict[Read, Array]:
        """Returns the arrays of the carries."""
        arrays = self._arrays(results)
        carries = {read: array for read, array in arrays.items() if is_carry(read.buffer)}
        self.fields += [Field(read, array, "output") for read, array in arrays.items() if read not in carries]
        writes = {
            read: Write(results[read], array, read.buffer.per in (Per.SAMPLE, Per.CALL))
            for read, array in arrays.items()
        }
        homes = self._homes(writes[read] for read in carries)
        self._function(name, writes.values(), {**known, **self._by_node(carries)}, homes)
        return carries

    def _function(
        self, name: str, writes: Iterable[Write], known: Mapping[Node, Array], homes: Mapping[Node, Array]
    ) -> None:
        tiles, places, parts = self.tiles, dict(known), list[Loops]()
        homes = {node: array for node, array in homes.items() if node not in known}
        wanted = [Store(w.node, w.array.space, None if homes.get(w.node) == w.array else w) for w in writes]
        for sweep in schedule(wanted, known, tiles.axes, tiles.axes.intersection(tiles.step.matrix)):
            reductions = {node: self._array(node.axes) for node in sweep.reductions}
            loadable = {
                n: homes.get(n) or self._array(space) for n, space, target in sweep.stores if target is None
            }
            written = [target or Write(node, loadable[node]) for node, _, target in sweep.stores]
            parts.append(Loops(tiles, sweep.space, dict(places), reductions, written))
            places = loadable | places | reductions
        copies = self._spare_copies(parts, known)
        head = f"static INLINE void {name}(real* __restrict m, int t, int valid) {{"
        self.functions += [
            head,
            *indented([*(line for part in parts for line in part.lines()), *copies]),
            "}",
        ]

    def _spare_copies(self, parts: Sequence[Loops], known: Mapping[Node, Array]) -> list[str]:
        """A carry is overwritten in place. If a later sweep needs its old value, it goes by a spare array."""
        copies = []
        for at, part in enumerate(parts):
            needed = {known[node] for later in parts[at + 1 :] for node in later.nodes if node in known}
            for place, (node, array, _) in enumerate(part.writes):
                if array in needed:
                    part.writes[place] = Write(node, spare := self._array(array.space))
                    size = self.tiles.size(array.space)
                    copies.append(f"memcpy({array.address}, {spare.address}, {size} * sizeof(real));")
                    for later in parts[at + 1 :]:
                        if node not in known and later.places.get(node) == array:
                            later.places[node] = spare
        return copies

    def struct(self, name: str) -> str:
        table = indented(f"{_braces(self._members(*field))}," for field in self.fields)
        lines = [
            f"static constexpr i64 memory = {self.size};",
            "static constexpr Field fields[] = {",
            *table,
            "};",
        ]
        return "\n".join([f"struct {name} {{", *indented([*lines, *self.functions]), "};\n"])

    def _members(self, read: Read, array: Array, role: str) -> list[object]:
        """Those of a `Field` in fields.h."""
        tiles, buffer = self.tiles, read.buffer
        strides, axes = self.loop.strides(read), tiles.ordered(array.space)
        is_gradient = role in ("output", "last") and buffer.use in (Use.GRADIENT, Use.ARRIVING)
        is_summed, absent = is_gradient and tiles.is_shared(read), len(tiles.axes) - len(axes)
        return [
            f"Role::{role}",
            f"Per::{'sample' if is_carry(buffer) else buffer.per.name.lower()}",
            0 if is_summed else _TYPES.get(self.loop.dtype(buffer), 0),
            *map(emit.literal, (is_summed, buffer.use is Use.ARRIVING, self.loop.lane in axes)),
            buffer.width,
            array.start,
            tiles.size(array.space),
            _braces(strides.get(axis, 0) * tiles.extents.get(axis, 1) for axis in tiles.counts),
            _braces([1] * absent + [tiles.extents[axis] for axis in axes]),
            _braces([0] * absent + [strides[axis] for axis in axes]),
        ]


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def constants(tiles: Tiles) -> list[str]:
    """The constants that fields.h and tiled.h take."""
    lane, counts = tiles.loop.lane, tiles.counts
    sizes = emit.integers(
        chunk=CHUNK,
        pad=PAD,
        tile_axes=len(tiles.axes),
        grid_axes=len(counts),
        apart_axes=sum(axis in counts for axis in tiles.apart),
        lane_axis=[*counts, lane].index(lane),
        lane_size=tiles.step.graph.sizes[lane],
        tile_width=tiles.extents[lane],
    )
    return [sizes, emit.array("i64", "grid", counts.values())]
