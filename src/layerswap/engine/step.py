"""One step of a recurrence and its backward, for one sample, in the IR.

A vector is a row of *pieces*, each one node along an axis that is named after its width. A node without an
axis is one number. Besides the IR's pointwise operations and reductions there are:

    input     attr is a `Slice` of a `Buffer`
    size      attr is a width, for code that should not depend on it
    product   a sum of vectors times blocks of weights; see `terms`
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

import torch

from layerswap.ir import Graph, Node, walk


class Per(Enum):
    """What a buffer holds one vector for. A *row* is one sample at one step."""

    ROW = auto()
    SAMPLE = auto()
    CALL = auto()
    CARRY = auto()  # each sample; a step reads the old vector and writes the new one
    STEP = auto()  # each sample, until its step ends
    NUMBER = auto()  # the call, and it is passed by value


class Use(Enum):
    INPUT = auto()
    OUTPUT = auto()
    ARRIVING = auto()  # the gradient of the output of this name, which may be absent
    GRADIENT = auto()  # that of the input of this name, summed over all rows that read the same vector
    SAVED = auto()
    SCRATCH = auto()


class Buffer(NamedTuple):
    """A carry starts as the input or arriving gradient of its name, and ends as the output or gradient."""

    use: Use
    name: str
    width: int
    per: Per
    narrow: bool = False  # whether it holds `Step.narrow` values, where those have 16 bits

    @property
    def is_sum(self) -> bool:
        return self.use is Use.GRADIENT and self.per is not Per.ROW


class Slice(NamedTuple):
    buffer: Buffer
    start: int
    width: int

    def part(self, start: int, width: int) -> Slice:
        return Slice(self.buffer, self.start + start, width)

    def overlaps(self, other: Slice) -> bool:
        return self.buffer == other.buffer and -self.width < self.start - other.start < other.width


class Block(NamedTuple):
    """A matrix `[depth, width]` within a contiguous tensor. One of its two strides is 1."""

    name: str
    start: int
    depth: int
    width: int
    down: int
    across: int

    def rows(self, start: int, count: int) -> Block:
        return self._replace(start=self.start + start * self.down, depth=count)

    def columns(self, start: int, count: int) -> Block:
        return self._replace(start=self.start + start * self.across, width=count)

    @property
    def T(self) -> Block:
        return Block(self.name, self.start, self.width, self.depth, self.across, self.down)


class Piece(NamedTuple):
    node: Node
    width: int  # a node without an axis is repeated


Vector = tuple[Piece, ...]


class Term(NamedTuple):
    operand: Vector
    weight: Block


class OuterSum(NamedTuple):
    """The gradient of a matrix: `left` as a column times `right` as a row, summed over all rows."""

    left: Vector
    right: Vector


def width_of(vector: Vector) -> int:
    return sum(piece.width for piece in vector)


def placed(vector: Vector) -> Iterator[tuple[int, Piece]]:
    start = 0
    for piece in vector:
        yield start, piece
        start += piece.width


def axis(width: int) -> tuple[str, ...]:
    return (str(width),) if width > 1 else ()


def length(node: Node) -> int:
    return int(min(node.axes, default=1))


def terms(product: Node) -> list[Term]:
    nodes = iter(product.args)
    return [
        Term(tuple(map(Piece, islice(nodes, len(widths)), widths)), weight) for widths, weight in product.attr
    ]


def dependents(nodes: Iterable[Node], is_source: Callable[[Buffer], bool]) -> set[Node]:
    """Those of `nodes`, which come arguments first, that depend on such a buffer."""
    found: set[Node] = set()
    for node in nodes:
        if is_source(node.attr.buffer) if node.op == "input" else not found.isdisjoint(node.args):
            found.add(node)
    return found


def is_carry(buffer: Buffer) -> bool:
    return buffer.per is Per.CARRY


def is_arriving(buffer: Buffer) -> bool:
    return buffer.use is Use.ARRIVING


class StepGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._parts: dict[tuple[int, int], dict[Node, Node]] = {}

    def read(self, buffer: Buffer, start: int = 0, width: int | None = None) -> Node:
        width = width or buffer.width
        return self._make("input", (), Slice(buffer, start, width), axis(width), False)

    def count(self, width: int) -> Node:
        return self._make("size", (), width, (), False)

    def over(self, op: str, piece: Piece) -> Node:
        """A reduction over `piece`."""
        if piece.node.axes:
            return self.reduce(op, piece.node, piece.node.axes)
        return self("mul", piece.node, piece.width) if op == "sum" else self.number(piece.node)

    def product(self, summed: Sequence[Term]) -> Node:
        nodes = tuple(self.number(piece.node) for term in summed for piece in term.operand)
        shape = tuple((tuple(piece.width for piece in term.operand), term.weight) for term in summed)
        return self._make("product", nodes, shape, axis(summed[0].weight.width), False)

    def part(self, root: Node, start: int, width: int) -> Node:
        """`width` elements of `root`, computed from only as much as they need."""
        if not root.axes or (start, width) == (0, length(root)):
            return root
        done = self._parts.setdefault((start, width), {})
        for node in walk([root], stop=lambda node: node in done or not node.axes or node.op == "product"):
            if node in done or not node.axes:
                continue
            if node.op == "input":
                done[node] = self.read(node.attr.buffer, node.attr.start + start, width)
            elif node.op == "product":
                done[node] = self.product([Term(v, w.columns(start, width)) for v, w in terms(node)])
            else:
                done[node] = self.rebuild(node, done)
        return done[root]

    def rebuild(self, node: Node, changed: Mapping[Node, Node]) -> Node:
        if node.op == "product":
            return self.product([Term(mapped(operand, changed), weight) for operand, weight in terms(node)])
        return super().rebuild(node, changed)


def mapped(vector: Vector, changed: Mapping[Node, Node]) -> Vector:
    return tuple(Piece(changed.get(node, node), width) for node, width in vector)


def nodes_of(vectors: Iterable[Vector]) -> list[Node]:
    return [piece.node for vector in vectors for piece in vector]


@dataclass(frozen=True, eq=False)
class Step:
    """`forward` and `backward` give what each pass writes, the new value of each carry included."""

    graph: StepGraph
    forward: Mapping[Buffer, Vector]
    backward: Mapping[Buffer, Vector]
    matrices: Mapping[str, OuterSum]  # more gradients, by name
    real: torch.dtype  # of the maths
    narrow: torch.dtype  # of the products' operands

    @property
    def backward_roots(self) -> list[Node]:
        return nodes_of(
            [*self.backward.values(), *(side for both in self.matrices.values() for side in both)]
        )

    @property
    def roots(self) -> list[Node]:
        return [*nodes_of(self.forward.values()), *self.backward_roots]

    def dtype(self, buffer: Buffer) -> torch.dtype:
        return self.narrow if buffer.narrow else self.real

    def rewritten(self, change: Callable[[Node, Mapping[Node, Node]], Node]) -> Step:
        """`change(node, done)` gives each node's new form, given those of its arguments."""
        done: dict[Node, Node] = {}
        for node in walk(self.roots):
            done[node] = change(node, done)
        return self.with_vectors(lambda _, vector: mapped(vector, done))

    def with_vectors(self, change: Callable[[Buffer | None, Vector], Vector]) -> Step:
        return replace(
            self,
            forward={buffer: change(buffer, vector) for buffer, vector in self.forward.items()},
            backward={buffer: change(buffer, vector) for buffer, vector in self.backward.items()},
            matrices={
                name: OuterSum(change(None, left), change(None, right))
                for name, (left, right) in self.matrices.items()
            },
        )


def masked(step: Step, live: Buffer) -> Step:
    """`step`, except that a row whose `live` is zero keeps its carries, gives zeros and adds to no sum.

    Such a row is still computed. Nothing of it is multiplied by zero, since its input may be NaN.
    """
    graph = step.graph
    is_live, backward = graph.truth(graph.read(live)), dependents(walk(step.roots), is_arriving)

    def mask(buffer: Buffer | None, vector: Vector) -> Vector:
        found = []
        for start, (node, width) in placed(vector):
            is_state = node.op == "input" and is_carry(node.attr.buffer) and node not in backward
            old = graph.read(buffer, start, width) if buffer and is_carry(buffer) else 0.0
            found.append(
                Piece(node if is_state and not buffer else graph("where", is_live, node, old), width)
            )
        return tuple(found)

    def change(node: Node, done: Mapping[Node, Node]) -> Node:
        new = graph.rebuild(node, done)
        if node.op == "product" and node in backward:  # so that it shares its operand with an outer sum
            return graph.product([Term(mask(None, operand), weight) for operand, weight in terms(new)])
        return new

    return step.rewritten(change).with_vectors(mask)
