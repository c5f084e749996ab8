"""A step whose values may have several axes. An outer product is then a broadcast, and a contraction a sum.

Besides the IR's pointwise operations and reductions there is only `input`, whose attr is a `Read`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from layerswap.engine.step import Buffer, Step, StepGraph, dependents, is_arriving, is_carry, nodes_of
from layerswap.ir import REDUCTIONS, Node, walk

Layout = tuple[str, ...]  # the axes of one of a buffer's vectors, in row-major order


class Read(NamedTuple):
    buffer: Buffer
    layout: Layout


class TileGraph(StepGraph):
    def tile(self, read: Read) -> Node:
        return self._make("input", (), read, read.layout, False)

    def eye(self, axes: Iterable[str]) -> Node:
        """The identity matrix, which only a step under construction holds."""
        axes = frozenset(axes)
        return self._make("eye", (), axes, axes, False) if len(axes) > 1 else self.const(1)


@dataclass(frozen=True, eq=False)
class TiledStep(Step):
    """Each vector is one piece, which may lack some axes of its buffer. `graph.sizes` has every axis."""

    layouts: Mapping[Buffer, Layout]  # of the buffers that the passes write
    products: tuple[int, int]  # FLOPs of the contractions for one row, forward and backward

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.graph.sizes[axis] for axis in axes)

    def writes(self, backward: bool) -> dict[Read, Node]:
        vectors = self.backward if backward else self.forward
        return {Read(buffer, self.layouts[buffer]): vector[0].node for buffer, vector in vectors.items()}

    @cached_property
    def reads(self) -> dict[Read, Node]:
        return {node.attr: node for node in walk(self.roots) if node.op == "input"}

    @cached_property
    def matrix(self) -> Layout:
        """The axes of the largest state."""
        return max((self.layouts[buffer] for buffer in self.forward if is_carry(buffer)), key=self.count)

    @cached_property
    def grid(self) -> Layout:
        """The axes of the matrix along which tiles need nothing from one another."""
        return tuple(filter(self._can_tile, self.matrix))

    @property
    def loses_grid(self) -> bool:
        """Whether work on vectors alone, such as a norm of the output, keeps an axis from being tiled."""
        reductions = [node for node in walk(nodes_of(self.forward.values())) if node.op in REDUCTIONS]
        needed = {axis for node in reductions if node.args[0].axes >= {*self.matrix} for axis in node.attr}
        return any(axis in node.attr for node in reductions for axis in {*self.matrix} - needed)

    def _can_tile(self, axis: str) -> bool:
        """Each tile computes all values without `axis` for itself, and so only its share of their gradients.

        The shares are added up after the loop, which is right if all that follows them is linear.
        """
        nodes = walk(self.roots)
        gradients = dependents(nodes, is_arriving)
        shares = {node for node in gradients if axis not in node.axes}
        for node in nodes:
            if node.op in REDUCTIONS and axis in node.attr and (node.op != "sum" or node not in gradients):
                return False
            if not shares.isdisjoint(node.args) and not (node in shares and _is_linear(node, shares)):
                return False
        return all(
            node.holds(0) or (node in shares) == (axis not in layout)
            for (_, layout), node in self.writes(backward=True).items()
        )


def _is_linear(node: Node, shares: set[Node]) -> bool:
    given = [arg in shares for arg in node.args]
    if node.op in ("add", "sub", "where"):
        is_chosen_by_share = node.op == "where" and given[0]
        return not is_chosen_by_share and all(arg in shares or arg.holds(0) for arg in node.args[-2:])
    return (
        node.op in ("neg", "sum")
        or (node.op == "mul" and not all(given))
        or (node.op == "div" and not given[1])
    )
