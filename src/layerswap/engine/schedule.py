"""Turn each pass of a step into stages: sweeps and products before the loop, in it and after it.

A product that needs no carry runs before the loop, for many steps at once, and one that no carry needs runs
after it. Pointwise values are computed by the sweep that stores something of them. A reduction's result is
stored like any other value, and read by a later sweep.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from layerswap.engine.products import Merged, side_by_side
from layerswap.engine.stages import Outer, Pass, Product, Stage, Store, sweeps_of
from layerswap.engine.step import (
    Block,
    Buffer,
    OuterSum,
    Per,
    Piece,
    Slice,
    Step,
    Use,
    Vector,
    dependents,
    is_carry,
    length,
    nodes_of,
    placed,
    width_of,
)
from layerswap.ir import REDUCTIONS, Node, walk
from layerswap.schedule import is_costly

BEFORE, LOOP, AFTER = range(3)
_LAST = 1 << 30


class Time(NamedTuple):
    """The sweeps of `(part, products, 0)` follow that many rounds of products.

    Each reduction takes another.
    """

    part: int
    products: int = 0
    reductions: int = 0


@dataclass(frozen=True)
class _Wanted:
    """A store, and the times at which it may happen."""

    store: Store
    first: Time
    last: Time


def schedule(
    step: Step,
    results: Mapping[Buffer, Vector],
    matrices: Mapping[str, OuterSum],
    known: Mapping[Node, Slice],
    narrow_states: Collection[str],
    on_gpu: bool,
) -> Pass:
    """The stages that compute `results` and `matrices`. The values in `known` are read, not computed."""
    return _Scheduler(step, results, matrices, known, narrow_states, on_gpu).run()


class _Scheduler:
    def __init__(
        self,
        step: Step,
        results: Mapping[Buffer, Vector],
        matrices: Mapping[str, OuterSum],
        known: Mapping[Node, Slice],
        narrow_states: Collection[str],
        on_gpu: bool,
    ) -> None:
        self.step, self.matrices, self.on_gpu = step, matrices, on_gpu

        def stored(buffer: Buffer) -> Buffer:
            return buffer._replace(narrow=buffer.name in narrow_states) if is_carry(buffer) else buffer

        self.results = {stored(buffer): vector for buffer, vector in results.items()}
        self.roots = nodes_of([*results.values(), *(side for both in matrices.values() for side in both)])
        self.nodes = walk(self.roots, stop=known)
        self.places: dict[Node, Slice] = {  # of what is in memory whenever a stage needs it
            node: known.get(node) or node.attr._replace(buffer=stored(node.attr.buffer))
            for node in self.nodes
            if node in known or node.op == "input"
        }
        self.ready = self._times()
        self.wanted: list[_Wanted] = []
        self.scratch = 0

    def _times(self) -> dict[Node, Time]:
        """When each value can first be read."""
        computed = [node for node in self.nodes if node not in self.places]
        carries = [node for node, place in self.places.items() if is_carry(place.buffer)]
        carried = dependents([*carries, *computed], is_carry)
        new = nodes_of(vector for buffer, vector in self.results.items() if is_carry(buffer))
        feeding, early = set(walk(new, stop=self.places)), set[Node]()
        for node in reversed(computed):
            if node in early or (node.op == "product" and node not in carried):
                early.update(node.args)
        # On a GPU a reduction costs the loop a grid barrier, so it stays only if another must.
        lifts = self.on_gpu and not any(node.op in REDUCTIONS for node in carried & feeding)
        loops = any(map(is_carry, self.results))

        ready = {node: Time(LOOP if node in carried else BEFORE) for node in self.places}
        for node in computed:
            time = max((ready[arg] for arg in node.args), default=Time(BEFORE))
            leaves = node in carried and node not in feeding
            if node.op == "product":
                part, products, _ = max(time, Time(AFTER)) if leaves else time
                time = Time(part, products + 1)
            elif node.op in REDUCTIONS:
                if lifts and leaves:
                    time = max(time, Time(AFTER))
                elif loops and not lifts and node not in early:
                    time = max(time, Time(LOOP))
                time = time._replace(reductions=time.reductions + 1)
            ready[node] = time
        return ready

    def _buffer(self, width: int, in_step: bool, narrow: bool = False) -> Buffer:
        self.scratch += 1
        narrow &= self.step.narrow != self.step.real
        return Buffer(Use.SCRATCH, str(self.scratch), width, Per.STEP if in_step else Per.ROW, narrow)

    def run(self) -> Pass:
        computed = [node for node in self.nodes if node not in self.places]
        for node in computed:
            if node.op in REDUCTIONS:
                time = self.ready[node]._replace(reductions=self.ready[node].reductions - 1)
                self.places[node] = Slice(self._buffer(1, time.part == LOOP), 0, 1)
                self.wanted.append(_Wanted(Store(self.places[node], node.args[0], node.op), time, time))
        by_time = defaultdict[Time, list[Node]](list)
        for node in computed:
            if node.op == "product":
                by_time[self.ready[node]].append(node)
        merged = [(time, one) for time, products in by_time.items() for one in side_by_side(products)]
        uses = Counter([*self.roots, *(arg for node in computed for arg in node.args)])
        written = [self._place_result(time, one, uses) for time, one in merged]

        blocks = {name: self._blocks(name, both) for name, both in self.matrices.items()}
        users = [(term.operand, time) for time, one in merged for term in one.terms]
        users += [
            (side, Time(AFTER, _LAST)) for split in blocks.values() for _, *both in split for side in both
        ]
        operands = self._place_operands(users)
        aliases = self._want_results(set(written))

        stages = defaultdict[Time, list[Stage]](list)
        for (time, one), result in zip(merged, written, strict=True):
            stages[time].append(
                Product(result, tuple((operands[v, time], weight) for v, weight in one.terms))
            )
        for time, (stores, reads) in self._sweeps().items():
            stages[time] += sweeps_of(stores, reads)
        before, loop, after = (
            tuple(stage for time in sorted(stages) if time.part == part for stage in stages[time])
            for part in (BEFORE, LOOP, AFTER)
        )
        outers = tuple(
            Outer(block, *(operands[side, Time(AFTER, _LAST)] for side in both))
            for split in blocks.values()
            for block, *both in split
        )
        return Pass(before, loop, after, outers, aliases)

    def _place_result(self, time: Time, product: Merged, uses: Mapping[Node, int]) -> Slice:
        """A product that is nothing but a result goes straight there. Only cuBLAS writes 16 bits."""
        node, *others = product.members
        places = [
            Slice(buffer, start, width)
            for buffer, vector in self.results.items()
            if buffer.per is Per.ROW and buffer.use is not Use.SAVED and (self.on_gpu or not buffer.narrow)
            for start, (own, width) in placed(vector)
            if own is node and width == product.width and not others and uses[node] == 1 and time.part != LOOP
        ]
        result = (
            places[0] if places else Slice(self._buffer(product.width, time.part == LOOP), 0, product.width)
        )
        self.places |= {node: result.part(column, length(node)) for node, column in product.members.items()}
        return result

    def _in_place(self, vector: Vector, in_loop: bool) -> Slice | None:
        """Where a product can read `vector` as it lies."""
        first = self.places.get(vector[0].node)
        if first is None or self.step.dtype(first.buffer) != self.step.narrow:
            return None
        pers = (Per.ROW, Per.CARRY, Per.STEP) if in_loop else (Per.ROW,)
        whole = all(
            self.places.get(node) == first.part(start, width) for start, (node, width) in placed(vector)
        )
        usable = first.buffer.per in pers and (first.buffer.use, first.buffer.per) != (Use.ARRIVING, Per.ROW)
        return first.part(0, width_of(vector)) if whole and usable else None

    def _blocks(self, name: str, both: OuterSum) -> list[tuple[Block, Vector, Vector]]:
        """An outer sum in parts, so that inputs which were joined need not be copied."""

        def runs(vector: Vector) -> Iterable[tuple[int, Vector]]:
            if self._in_place(vector, False):
                yield 0, vector
                return
            for in_place, run in groupby(placed(vector), lambda each: self._in_place(each[1:], False)):
                starts, pieces = zip(*run, strict=True)
                yield from zip(starts, zip(pieces), strict=True) if in_place else [(starts[0], pieces)]

        whole = Block(name, 0, width_of(both.left), width_of(both.right), width_of(both.right), 1)
        return [
            (whole.rows(top, width_of(left)).columns(column, width_of(right)), left, right)
            for top, left in runs(both.left)
            for column, right in runs(both.right)
        ]

    def _place_operands(self, users: Sequence[tuple[Vector, Time]]) -> dict[tuple[Vector, Time], Slice]:
        """Each operand is stored once, in a buffer of its own or within a longer one."""
        found, hosts = {}, dict[Vector, list[tuple[Vector, Time, int]]]()
        for vector, time in sorted(users, key=lambda user: -len(user[0])):
            if place := self._in_place(vector, time.part == LOOP):
                found[vector, time] = place
                continue
            within = (
                (host, at) for host in hosts for at in range(len(host)) if host[at:][: len(vector)] == vector
            )
            host, at = next(within, (vector, 0))
            hosts.setdefault(host, []).append((vector, time, at))
        for host, guests in hosts.items():
            deadlines = [
                min(time for vector, time, first in guests if 0 <= at - first < len(vector))
                for at in range(len(host))
            ]
            in_step = all(time.part == LOOP for _, time, _ in guests)
            whole = Slice(self._buffer(width_of(host), in_step, True), 0, width_of(host))
            for (start, piece), (part, products, _) in zip(placed(host), deadlines, strict=True):
                self._want(
                    whole, start, piece, Time(LOOP if in_step else BEFORE), Time(part, products - 1, _LAST)
                )
            found |= {
                (vector, time): whole.part(width_of(host[:at]), width_of(vector))
                for vector, time, at in guests
            }
        return found

    def _want_results(self, written: Collection[Slice]) -> dict[Buffer, Slice | Buffer]:
        """Returns the sums that need no sweep: they equal another, or the column sums of what is stored
        anyway.
        """
        aliases, sums = dict[Buffer, Slice | Buffer](), dict[tuple[Per, Vector], Buffer]()
        stored = {want.store.place: want.store.node for want in self.wanted if not want.store.reduction}
        for buffer, vector in sorted(self.results.items(), key=lambda result: not is_carry(result[0])):
            if buffer.is_sum and sums.setdefault((buffer.per, vector), buffer) != buffer:
                aliases[buffer] = sums[buffer.per, vector]
            elif self.on_gpu and buffer.is_sum and (rows := _rows_holding(vector, stored)):
                aliases[buffer] = rows
            else:
                first, last = (LOOP, LOOP) if is_carry(buffer) else (BEFORE, AFTER)
                for start, piece in placed(vector):
                    if Slice(buffer, start, piece.width) not in written:
                        self._want(
                            Slice(buffer, 0, buffer.width), start, piece, Time(first), Time(last, _LAST)
                        )
        return aliases

    def _want(self, whole: Slice, start: int, piece: Piece, first: Time, last: Time) -> None:
        first = max(first, self.ready[piece.node])
        last = min(last, Time(LOOP, _LAST)) if first.part == LOOP else last
        self.wanted.append(_Wanted(Store(whole.part(start, piece.width), piece.node), first, last))

    def _sweeps(self) -> dict[Time, tuple[list[Store], dict[Node, Slice]]]:
        """What is stored at each time, and what is read. There are as few times as the deadlines allow."""
        times: list[Time] = []
        for want in sorted(self.wanted, key=lambda want: (want.last, [-field for field in want.first])):
            if not any(want.first <= time <= want.last for time in times):
                times.append(want.first)
        times.sort()
        stores: dict[Time, list[Store]] = {time: [] for time in times}
        for want in self.wanted:
            stores[next(time for time in times if want.first <= time <= want.last)].append(want.store)

        # From the last sweep to the first, each takes from earlier ones what they are better placed to
        # compute.
        found, passed = {}, dict[tuple[Node, bool], Slice]()
        while later := [time for time in stores if time not in found]:
            time, reads = max(later), dict[Node, Slice]()

            def is_read(node: Node, time: Time = time, reads: dict[Node, Slice] = reads) -> bool:
                source = None if node in reads else self._source(node, time, stores)
                if source is not None:
                    key = node, source.part == time.part == LOOP
                    if key not in passed:
                        passed[key] = Slice(self._buffer(length(node), key[1]), 0, length(node))
                        stores.setdefault(source, []).append(Store(passed[key], node))
                    reads[node] = passed[key]
                elif node in self.places:
                    reads.setdefault(node, self.places[node])
                return node in reads

            walk([store.node for store in stores[time]], stop=is_read)
            found[time] = stores[time], reads
        return found

    def _source(self, node: Node, time: Time, stores: Mapping[Time, list[Store]]) -> Time | None:
        """The earlier sweep that should hand `node` to the one at `time`, if any."""
        ready = self.ready[node]
        if node.boolean or ready >= time or node.op in ("const", "size"):
            return None
        earlier = min((other for other in stores if ready <= other < time), default=None)
        if ready.part == LOOP and time.part == AFTER:  # the loop's own buffers are gone by then
            return earlier if earlier and earlier.part == LOOP else ready
        if earlier is None or node in self.places or not node.axes:
            return None
        needed = walk([node], stop=self.places)
        there = set(walk([store.node for store in stores[earlier]], stop=self.places))
        shared = [part for part in needed if part in there and part.axes and part not in self.places]
        return earlier if any(map(is_costly, shared)) or (shared and earlier.part == LOOP) else None


def _rows_holding(vector: Vector, stored: Mapping[Slice, Node]) -> Slice | None:
    for first, node in stored.items():
        pieces = (stored.get(first.part(start, width)) is own for start, (own, width) in placed(vector))
        if node is vector[0].node and first.buffer.per is Per.ROW and all(pieces):
            return first.part(0, width_of(vector))
    return None
