"""Reorder a sum of products so that no value has one axis twice.

RWKV-7 writes `S @ (a @ bᵀ)`, and DeltaNet `(I − β k kᵀ) @ S`. The inner matrix is *square*: it runs along the
keys' axis and along a copy of that axis. As `(S @ a) @ bᵀ`, it is never made, and the work is that of one
pass over `S`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from layerswap.engine.tiled.step import Read, TileGraph
from layerswap.ir import Node, walk
from layerswap.trace.arrays import Unsupported

SQUARE = (
    "it multiplies two matrices, or uses one axis for both the rows and the columns of one; "
    "the kernels take products of a matrix with vectors"
)
_MOST_TERMS = 64


class _Term(NamedTuple):
    factors: tuple[Node, ...]
    summed: frozenset[str] = frozenset()


def original(axis: str) -> str:
    return axis.partition("'")[0]


def is_square(axes: Iterable[str]) -> bool:
    axes = list(axes)
    return len({*map(original, axes)}) < len(axes)


class Contractions:
    """In what it returns, a value that is not square depends on none that is."""

    def __init__(self, graph: TileGraph) -> None:
        self.graph, self._copies = graph, itertools.count()

    def copy_of(self, axis: str) -> str:
        self.graph.sizes[copy := f"{original(axis)}'{next(self._copies)}"] = self.graph.sizes[axis]
        return copy

    def reduce(self, op: str, body: Node, axes: Sequence[str]) -> Node:
        graph = self.graph
        if not is_square(body.axes):
            constant, varying = {*axes} - body.axes, body.axes & {*axes}
            for axis in sorted(varying):
                body = self._renamed(body, axis, original(axis))
            total = graph.reduce(op, body, map(original, varying))
            return graph("mul", total, graph.size(constant)) if op == "sum" and not total.holds(0) else total
        if op != "sum":
            raise Unsupported(SQUARE)
        if is_square(body.axes - {*axes}):  # a later sum will take it apart
            return graph.reduce(op, body, axes)
        terms = (self._summed(term.factors, term.summed | {*axes}) for term in self._terms(body))
        return reduce(partial(graph, "add"), terms)

    def _terms(self, node: Node) -> list[_Term]:
        """`node` as a sum of products whose factors are not square, or are the identity matrix."""
        if not is_square(node.axes) or node.op == "eye":
            return [_Term((node,))]
        graph, (first, *rest) = self.graph, node.args or (node,)
        if node.op == "sum":  # its axes get new names, which no other factor can have
            copies = {axis: self.copy_of(axis) for axis in sorted(node.attr)}
            body = reduce(lambda body, pair: self._renamed(body, *pair), copies.items(), first)
            return [_Term(factors, summed | {*copies.values()}) for factors, summed in self._terms(body)]
        if node.op in ("add", "sub", "neg"):
            negative = [
                _Term((*t.factors, graph.const(-1 if node.op != "add" else 1)), t.summed)
                for t in self._terms(node.args[-1])
            ]
            return (self._terms(first) if rest else []) + negative
        if node.op == "mul" or (node.op == "div" and not is_square(rest[0].axes)):
            other = rest[0] if node.op == "mul" else graph("div", 1.0, rest[0])
            pairs = list(itertools.product(self._terms(first), self._terms(other)))
            if len(pairs) <= _MOST_TERMS:
                return [_Term(a.factors + b.factors, a.summed | b.summed) for a, b in pairs]
        raise Unsupported(SQUARE)

    def _summed(self, factors: Sequence[Node], summed: frozenset[str]) -> Node:
        if not summed:
            # Those with fewest axes first, so that their product is taken outside the inner loop.
            return reduce(
                partial(self.graph, "mul"),
                sorted(factors, key=lambda node: len(node.axes)),
                self.graph.const(1),
            )
        for at, eye in enumerate(factors):
            if eye.op == "eye" and eye.axes & summed:
                gone = max(eye.axes & summed)
                (kept,) = eye.axes - {gone}
                others = [self._renamed(node, gone, kept) for node in (*factors[:at], *factors[at + 1 :])]
                return self._summed(others, summed - {gone})
        groups = {axis: [node for node in factors if axis in node.axes] for axis in sorted(summed)}
        spans = {axis: {other for node in group for other in node.axes} for axis, group in groups.items()}
        if not (free := [axis for axis, span in spans.items() if not is_square(span)]):
            raise Unsupported(SQUARE)
        axis = min(free, key=lambda axis: len(spans[axis]))
        total = self.reduce("sum", self._summed(groups[axis], frozenset()), [axis])
        return self._summed([*(node for node in factors if axis not in node.axes), total], summed - {axis})

    def _renamed(self, root: Node, old: str, new: str) -> Node:
        graph, done = self.graph, dict[Node, Node]()
        for node in walk([root], stop=lambda node: old not in node.axes):
            if old not in node.axes:
                done[node] = node
            elif node.op == "input":
                done[node] = graph.tile(
                    Read(node.attr.buffer, tuple(new if a == old else a for a in node.attr.layout))
                )
            elif node.op == "eye":
                done[node] = graph.eye(node.axes - {old} | {new})
            else:
                done[node] = graph.rebuild(node, done)
        return done[root]
