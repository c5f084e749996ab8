"""The stages of a pass, which both back ends run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from layerswap.engine.step import Block, Buffer, Slice, Use, is_carry, length
from layerswap.ir import Node, walk


class Store(NamedTuple):
    place: Slice
    node: Node
    reduction: str | None = None  # of the node's elements, to one number

    @property
    def width(self) -> int:
        return length(self.node) if self.reduction else self.place.width


@dataclass(frozen=True, eq=False)
class Sweep:
    """One loop along `width` elements of each row."""

    width: int
    stores: tuple[Store, ...]
    loads: Mapping[Node, Slice]

    @property
    def reads(self) -> list[Slice]:
        return list(self.loads.values())

    @property
    def writes(self) -> list[Slice]:
        return [store.place for store in self.stores]

    @property
    def reduces(self) -> bool:
        return any(store.reduction for store in self.stores)


@dataclass(frozen=True, eq=False)
class Product:
    """`result` is the sum of each operand times its weights."""

    result: Slice
    terms: tuple[tuple[Slice, Block], ...]

    @property
    def width(self) -> int:
        return self.result.width

    @property
    def reads(self) -> list[Slice]:
        return [operand for operand, _ in self.terms]

    @property
    def writes(self) -> list[Slice]:
        return [self.result]


Stage = Sweep | Product


class Outer(NamedTuple):
    """A block of a matrix's gradient: the transpose of all rows of `left`, times those of `right`."""

    result: Block
    left: Slice
    right: Slice


@dataclass(frozen=True, eq=False)
class Pass:
    before: tuple[Stage, ...]
    loop: tuple[Stage, ...]
    after: tuple[Stage, ...]
    outers: tuple[Outer, ...]
    aliases: Mapping[Buffer, Slice | Buffer]  # sums that are another sum, or that of a slice's rows

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.before, *self.loop, *self.after)

    @cached_property
    def buffers(self) -> list[Buffer]:
        places = [place for stage in self.stages for place in (*stage.reads, *stage.writes)]
        places += [place for outer in self.outers for place in (outer.left, outer.right)]
        return list(dict.fromkeys(place.buffer for place in places))

    @property
    def weights_in_loop(self) -> int:
        return weights_of(self.loop)

    def only(self, names: Collection[str]) -> Pass:
        """Without the stages that serve no carry and none of these results."""
        outers = tuple(outer for outer in self.outers if outer.result.name in names)
        aliases = {buffer: same for buffer, same in self.aliases.items() if buffer.name in names}
        names = {*names, *(same.name for same in aliases.values() if isinstance(same, Buffer))}
        aliases = {buffer: same for buffer, same in self.aliases.items() if buffer.name in names}
        live = {place.buffer for outer in outers for place in (outer.left, outer.right)}
        live |= {same.buffer for same in aliases.values() if isinstance(same, Slice)}
        live |= {b for b in self.buffers if is_carry(b) or (b.use is not Use.SCRATCH and b.name in names)}
        kept = set()
        for stage in reversed(self.stages):
            if any(place.buffer in live for place in stage.writes):
                kept.add(stage)
                live.update(place.buffer for place in stage.reads)
        before, loop, after = (
            tuple(filter(kept.__contains__, part)) for part in (self.before, self.loop, self.after)
        )
        return Pass(before, loop, after, outers, aliases)

    def computed(self, names: Collection[str]) -> list[str]:
        """The results to compute for these: of two equal sums, only one."""
        same = {
            buffer.name: other.name for buffer, other in self.aliases.items() if isinstance(other, Buffer)
        }
        return sorted({same.get(name, name) for name in names})

    def with_split_products(self) -> Pass:
        """The loop's products, cut as the sweeps read them, so that one worker can compute both."""
        reads = [place for stage in self.loop for place in stage.reads]

        def parts(stage: Stage) -> Iterable[Stage]:
            if isinstance(stage, Sweep):
                return [stage]
            own = sorted({(place.start, place.width) for place in reads if place.overlaps(stage.result)})
            if any(start + width > following for (start, width), (following, _) in pairwise(own)):
                return [stage]
            return [
                Product(
                    stage.result.part(*part), tuple((v, weight.columns(*part)) for v, weight in stage.terms)
                )
                for part in own
            ]

        return replace(self, loop=tuple(part for stage in self.loop for part in parts(stage)))


def weights_of(stages: Iterable[Stage]) -> int:
    return sum(w.depth * w.width for stage in stages if isinstance(stage, Product) for _, w in stage.terms)


def sweeps_of(stores: Sequence[Store], reads: Mapping[Node, Slice]) -> list[Sweep]:
    """A sweep for each group of stores that share elements. Heads thus get one each, with the same code."""
    groups: list[tuple[list[Store], set[Node]]] = []
    for store in stores:
        nodes = {node for node in walk([store.node], stop=reads) if length(node) == store.width}
        nodes = {node for node in nodes if node.op != "const"}
        joined = [group for group in groups if not nodes.isdisjoint(group[1])]
        groups = [group for group in groups if nodes.isdisjoint(group[1])]
        groups.append(
            ([*(one for own, _ in joined for one in own), store], nodes.union(*(n for _, n in joined)))
        )
    found = []
    for own, _ in groups:
        loads = {
            node: reads[node] for node in walk([store.node for store in own], stop=reads) if node in reads
        }
        found.append(Sweep(own[0].width, tuple(own), loads))
    return found
