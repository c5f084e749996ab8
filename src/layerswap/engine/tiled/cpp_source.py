"""The C++ of a tiled step, for templates/tiled.h: a table of its tensors and a function for each pass."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from layerswap.backends.cpp import emit
from layerswap.engine.step import Per, Use, dependents, is_arriving, is_carry
from layerswap.engine.tiled.recurrence import CHUNK, TiledRecurrence
from layerswap.engine.tiled.step import Read
from layerswap.engine.tiled.sweeps import Space, Store, Sweep, reduces, schedule
from layerswap.ir import REDUCTIONS, Node, walk

_PAD = 16  # elements, which any vector's lanes divide
_HELD = 64  # the most elements along the lanes that stay in registers through a loop
_COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan", "pow"}
_TYPES = {torch.float16: 1, torch.bfloat16: 2}  # as `Element` in tiled.h takes them


class Array(NamedTuple):
    """Reals in a thread's memory. One with a `pitch` has a copy for each step of a chunk."""

    space: Space
    start: int
    pitch: int = 0

    def at(self, step: str = "t") -> str:
        return f"m + {self.start}" + f" + {self.pitch} * ({step})" * bool(self.pitch)


class Field(NamedTuple):
    """A tensor, and the array that its tile is copied to or from."""

    read: Read
    array: Array
    role: str  # one of `Role` in tiled.h


class Tiles:
    """How a step is cut up, when a tile has `width` elements along the lanes' axis."""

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

    def strides(self, space: Space) -> tuple[dict[str, int], int]:
        """Of an array, and its size."""
        axes, strides = self.ordered(space), dict[str, int]()
        size = 1 if axes else _PAD
        for axis in reversed(axes):
            strides[axis] = size
            size *= self.extents[axis] if strides.keys() - {axis} else -(-self.extents[axis] // _PAD) * _PAD
        return strides, size

    @cached_property
    def forward(self) -> Direction:
        found, writes = Direction(self), self.step.writes(backward=False)
        known = found.take_inputs(self.loop.inputs(writes.values()))
        ends = found.step("advance", writes, known)
        for state in self.loop.states:
            found.fields += [Field(state, ends[state], "first"), Field(state, ends[state], "last")]
            found.fields.append(Field(self.loop.checkpoint(state), ends[state], "checkpoint"))
        return found

    @cached_property
    def backward(self) -> Direction:
        found, step, writes = Direction(self), self.step, self.step.writes(backward=True)
        new = {state: step.writes(backward=False)[state] for state in self.loop.states}
        known = found.take_inputs(self.loop.inputs([*writes.values(), *new.values()]))
        states = {state: found.array(state.layout, CHUNK + 1) for state in new}
        known |= {step.reads[state]: array for state, array in states.items() if state in step.reads}
        following = {
            state: array._replace(start=array.start + array.pitch) for state, array in states.items()
        }
        given = {
            new[s]: array
            for s, array in following.items()
            if array.space == new[s].axes & self.axes and new[s].args
        }

        # The backward takes from the recomputation what would cost a sweep or many instructions.
        gradients = dependents(walk(step.roots), is_arriving)

        def is_kept(node: Node) -> bool:
            return node in given or (
                node not in gradients and (node.op in _COSTLY or reduces(node, self.axes))
            )

        kept = [node for node in walk(writes.values(), stop=is_kept) if is_kept(node) and node not in given]
        given |= {node: found.array(node.axes, CHUNK) for node in kept}
        stores = dict.fromkeys(
            (*((new[s], a) for s, a in following.items()), *((n, given[n]) for n in kept)), False
        )
        found.function("recompute", stores, known, given)
        for gradient, array in found.step("retreat", writes, known | given).items():
            found.fields += [Field(gradient, array, "first"), Field(gradient, array, "last")]
        found.fields += [
            Field(self.loop.checkpoint(state), array, "checkpoint") for state, array in states.items()
        ]
        return found


class Direction:
    """The forward or the backward: its fields, its memory and its functions."""

    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.size = tiles, 0
        self.fields: list[Field] = []
        self.functions: list[str] = []

    def array(self, axes: Iterable[str], copies: int = 1) -> Array:
        space = self.tiles.axes.intersection(axes)
        start, size = self.size, self.tiles.strides(space)[1]
        self.size += size * copies
        return Array(space, start, size * (copies > 1))

    def take_inputs(self, reads: Sequence[Read]) -> dict[Node, Array]:
        arrays = {read: self.array(read.layout, CHUNK if read.buffer.per is Per.ROW else 1) for read in reads}
        self.fields += [Field(read, array, "input") for read, array in arrays.items()]
        return {self.tiles.step.reads[read]: array for read, array in arrays.items()}

    def step(self, name: str, writes: Mapping[Read, Node], known: Mapping[Node, Array]) -> dict[Read, Array]:
        """Add the function for one step. Returns the carries."""
        reads = self.tiles.step.reads
        arrays = {
            read: self.array(read.layout, CHUNK if read.buffer.per is Per.ROW else 1) for read in writes
        }
        carries = {read: array for read, array in arrays.items() if is_carry(read.buffer)}
        self.fields += [Field(read, array, "output") for read, array in arrays.items() if read not in carries]
        stores = {
            (writes[read], array): read.buffer.per in (Per.SAMPLE, Per.CALL) for read, array in arrays.items()
        }
        old = {reads[read]: array for read, array in carries.items() if read in reads}
        new = {
            writes[read]: array
            for read, array in carries.items()
            if array.space == writes[read].axes & self.tiles.axes
        }
        self.function(
            name, stores, {**known, **old}, {node: array for node, array in new.items() if node.args}
        )
        return carries

    def function(
        self,
        name: str,
        stores: Mapping[tuple[Node, Array], bool],
        known: Mapping[Node, Array],
        homes: Mapping[Node, Array],
    ) -> None:
        """`stores` says whether each adds to its array. Once stored, a value is loaded from its home."""
        tiles, places = self.tiles, dict(known)
        homes = {node: array for node, array in homes.items() if node not in known}
        wanted = [
            Store(n, a.space, None if homes.get(n) == a else (a, adds)) for (n, a), adds in stores.items()
        ]
        sweeps = schedule(wanted, known, tiles.axes, tiles.axes.intersection(tiles.step.matrix))
        parts = []
        for sweep in sweeps:
            targets = {node: self.array(node.axes) for node in sweep.reductions}
            written: list[tuple[Node, Array, bool]] = []
            for node, space, target in sweep.stores:
                array, adds = target or (homes.get(node) or self.array(space), False)
                written.append((node, array, adds))
            parts.append(_Loops(tiles, sweep, dict(places), targets, written))
            places |= targets
            for store, (node, array, _) in zip(sweep.stores, written, strict=True):
                if store.target is None:
                    places.setdefault(node, array)
        # A carry is overwritten in place, unless a later sweep still needs its old value.
        copies = []
        for at, part in enumerate(parts):
            for node, array, _ in part.written:
                if any(
                    array == later.places[n] for later in parts[at + 1 :] for n in later.loads if n in known
                ):
                    spare = self.array(array.space)
                    copies.append(
                        f"memcpy({array.at()}, {spare.at()}, {tiles.strides(array.space)[1]} * sizeof(real));"
                    )
                    part.written = [(n, spare if a == array else a, adds) for n, a, adds in part.written]
                    for later in parts[at + 1 :]:
                        later.places |= (
                            {node: spare} if node not in known and later.places.get(node) == array else {}
                        )
        lines = [line for part in parts for line in part.lines()] + copies
        head = f"static INLINE void {name}(real* __restrict m, int t, int valid) {{"
        self.functions += [head, *(f"  {line}" for line in lines), "}"]

    def struct(self, name: str) -> str:
        tiles, rows = self.tiles, []
        for read, array, role in self.fields:
            buffer, strides, axes = read.buffer, tiles.loop.strides(read), tiles.ordered(array.space)
            is_sum = (
                role in ("output", "last")
                and buffer.use in (Use.GRADIENT, Use.ARRIVING)
                and tiles.is_shared(read)
            )
            dims = [(1, 0)] * (len(tiles.axes) - len(axes)) + [
                (tiles.extents[axis], strides[axis]) for axis in axes
            ]
            members = [
                f"Role::{role}",
                f"Per::{'sample' if is_carry(buffer) else buffer.per.name.lower()}",
                0 if is_sum else _TYPES.get(tiles.loop.dtype(buffer), 0),
                str(is_sum).lower(),
                str(buffer.use is Use.ARRIVING).lower(),
                str(tiles.loop.lane in axes).lower(),
                buffer.width,
                array.start,
                tiles.strides(array.space)[1],
                _braces(strides.get(axis, 0) * tiles.extents.get(axis, 1) for axis in tiles.counts),
                *map(_braces, zip(*dims, strict=True)),
            ]
            rows.append(f"    {_braces(members)},")
        lines = [f"static constexpr i64 memory = {self.size};", "static constexpr Field fields[] = {"]
        return "\n".join(
            [
                f"struct {name} {{",
                *(f"  {line}" for line in lines),
                *rows,
                "  };",
                *(f"  {line}" for line in self.functions),
                "};\n",
            ]
        )


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


class _Loops:
    """The text of one sweep. `w` counts the vectors along its last axis, and `i0`, `i1`, ... the others."""

    def __init__(
        self,
        tiles: Tiles,
        sweep: Sweep,
        places: dict[Node, Array],
        targets: Mapping[Node, Array],
        written: list[tuple[Node, Array, bool]],
    ) -> None:
        self.tiles, self.places, self.targets, self.written = tiles, places, targets, written
        *self.outer, self.last = tiles.ordered(sweep.space) or [""]
        self.length = tiles.extents.get(self.last, 1)
        self.nodes = walk([*(node.args[0] for node in targets), *(node for node, *_ in written)], stop=places)
        self.loads = [node for node in self.nodes if node in places]

    def lines(self) -> list[str]:
        held, vectors = self.length <= _HELD, f"divide_up({self.length}, lanes)"
        each_vector = f"{'UNROLLED ' * held}for (int w = 0; w < vectors; w++)"
        levels: list[list[str]] = [[] for _ in range(len(self.outer) + 2)]  # before each loop, and innermost
        names: dict[Node, str] = {}
        for at, node in enumerate(self.nodes):
            names[node], kind = f"v{at}", "mask" if node.boolean else "vec"
            if node not in self.places:
                text = (
                    names[node.args[0]]
                    if node.op in REDUCTIONS
                    else emit.expression(node, names, self.tiles.loop.exact)
                )
                levels[-1].append(f"const {kind} v{at} = {text};")
                continue
            array, level = self.places[node], self._level(self.places[node].space)
            text = (
                f"load({self._address(array)})"
                if self.last in array.space
                else f"splat(*({self._address(array)}))"
            )
            text += " != 0" * node.boolean
            if self.last in array.space and held and level < len(self.outer):
                levels[level] += [f"{kind} v{at}[vectors];", f"{each_vector} v{at}[w] = {text};"]
                names[node] = f"v{at}[w]"
            else:
                levels[-1 if self.last in array.space else level].append(f"const {kind} v{at} = {text};")
        ends = self._reductions(levels, names)
        for node, array, adds in self.written:
            value = f"select({names[node]}, splat(1), splat(0))" if node.boolean else names[node]
            levels[-1].append(
                f"store({self._address(array)}, {f'load({self._address(array)}) + ' * adds}{value});"
            )

        lines = levels[-1]
        heads = [
            f"for (int i{at} = 0; i{at} < {self.tiles.extents[axis]}; i{at}++)"
            for at, axis in enumerate(self.outer)
        ]
        for level, head in reversed([*enumerate([*heads, each_vector])]):
            lines = [*levels[level], f"{head} {{", *(f"  {line}" for line in lines), "}"]
        return ["{", *(f"  {line}" for line in (f"constexpr int vectors = {vectors};", *lines, *ends)), "}"]

    def _reductions(self, levels: list[list[str]], names: Mapping[Node, str]) -> list[str]:
        """Adds to `levels`. Returns what follows the loops."""
        ends, tiles = list[str](), self.tiles
        is_ragged = self.last == tiles.loop.lane and tiles.step.graph.sizes[self.last] % self.length
        count = "valid" if is_ragged else self.length
        for at, (node, array) in enumerate(self.targets.items()):
            op, term, kept = (
                node.op,
                names[node.args[0]],
                [axis for axis in self.outer if axis in array.space],
            )
            rows = math.prod(tiles.extents[axis] for axis in kept)
            row = self._offset(
                {
                    axis: math.prod(map(tiles.extents.__getitem__, kept[n + 1 :]))
                    for n, axis in enumerate(kept)
                }
            )
            if self.last in array.space:
                levels[0].append(f"Partial<{op}, {rows} * vectors> r{at};")
                levels[-1].append(f"r{at}.take(({row}) * vectors + w, {term});")
                ends.append(f"r{at}.store_rows<{self.length}>({array.at()});")
                continue
            if is_ragged or self.length % _PAD:
                term = f"select(first_lanes({count} - w * lanes), {term}, identity({op}))"
            if kept == self.outer and kept:  # each row is finished in one go
                levels[0].append(f"vec r{at}[{rows}];")
                levels[-1].append(f"r{at}[{row}] = w ? combine({op}, r{at}[{row}], {term}) : {term};")
                partial = f"r{at}"
            else:  # a few sums side by side, since each addition waits for the one before
                spread = 1 if kept else 4
                levels[0].append(f"Partial<{op}, {rows * spread}> r{at};")
                levels[-1].append(f"r{at}.take({row if kept else 'w % 4'}, {term});")
                partial = f"r{at}.values" if kept else f"r{at}.joined()"
            ends.append(
                f"collapse<{op}, {rows}, {tiles.extents[kept[-1]] if kept else 1}>({partial}, {array.at()});"
            )
        return ends

    def _level(self, space: Collection[str]) -> int:
        return max((at + 1 for at, axis in enumerate(self.outer) if axis in space), default=0)

    def _offset(self, strides: Mapping[str, int]) -> str:
        return (
            " + ".join(f"{strides[axis]} * i{at}" for at, axis in enumerate(self.outer) if axis in strides)
            or "0"
        )

    def _address(self, array: Array) -> str:
        return f"{array.at()} + {self._offset(self.tiles.strides(array.space)[0])}" + " + w * lanes" * (
            self.last in array.space
        )


def definitions(tiles: Tiles) -> list[str]:
    """What tiled.h takes from the generated part, before and after its own `Field`."""
    lane, counts = tiles.loop.lane, tiles.counts
    sizes = emit.integers(
        chunk=CHUNK,
        pad=_PAD,
        tile_axes=len(tiles.axes),
        grid_axes=len(counts),
        apart_axes=sum(axis in counts for axis in tiles.apart),
        lane_axis=[*counts, lane].index(lane),
        lane_size=tiles.step.graph.sizes[lane],
        tile_width=tiles.extents[lane],
    )
    return [
        sizes,
        emit.array("i64", "grid", counts.values()),
        tiles.forward.struct("Forward"),
        tiles.backward.struct("Backward"),
    ]
