"""One sample's tensors as arrays of *codes*, each of which names one element of one node.

Moving elements, by a view, a slice or a concatenation, is then the same operation on the codes. Only
arithmetic has to find the runs of neighbouring elements again, and makes one node for each run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from layerswap.engine.step import Piece, StepGraph, Vector, length
from layerswap.ir import Node
from layerswap.trace.arrays import Unsupported

Codes = NDArray[np.int64]
PAIRWISE = {"sum": "add", "amax": "max", "amin": "min"}
_MOST_PIECES = 256
_SCATTERED = (
    f"it takes its features in over {_MOST_PIECES} runs; keep them in longer ones, as chunk and cat do"
)


class Elements:
    def __init__(self, graph: StepGraph) -> None:
        self.graph = graph
        self._nodes: dict[int, Node] = {}

    def of(self, node: Node, width: int | None = None) -> Codes:
        self._nodes[node.id] = node
        return (node.id << 32) + np.arange(width or length(node), dtype=np.int64) * bool(node.axes)

    def runs(self, *flat: Codes) -> list[tuple[int, list[Node]]]:
        """The stretches in which each of `flat` runs along one node or repeats one element: a width, and
        nodes.
        """
        gaps, count = np.diff(np.stack(flat)), len(flat[0])
        smooth = ((gaps == 0) | (gaps == 1)).all(0)
        changes = np.append(np.flatnonzero((gaps[:, 1:] != gaps[:, :-1]).any(0)) + 1, count - 1)
        found, start = list[tuple[int, list[Node]]](), 0
        while start < count:
            if len(found) == _MOST_PIECES:
                raise Unsupported(_SCATTERED)
            goes_on = start < count - 1 and smooth[start]
            width = int(changes[np.searchsorted(changes, start, "right")]) + 1 - start if goes_on else 1
            widths = [width if goes_on and gaps[at, start] else 1 for at in range(len(flat))]
            places = (divmod(int(codes[start]), 1 << 32) for codes in flat)
            found.append(
                (
                    width,
                    [
                        self.graph.part(self._nodes[n], at, w)
                        for (n, at), w in zip(places, widths, strict=True)
                    ],
                )
            )
            start += width
        return found

    def vector(self, codes: Codes) -> Vector:
        return tuple(Piece(self.graph.number(node), width) for width, (node,) in self.runs(codes.ravel()))

    def pointwise(self, rule: Callable[..., Node], operands: Sequence[Codes], shape: Sequence[int]) -> Codes:
        arrays = [np.broadcast_to(codes, shape) for codes in operands]
        inner = max((dim for codes in arrays if (dim := _inner(codes))), default=-1)
        turned = [np.moveaxis(codes, inner, -1) for codes in arrays]
        runs = self.runs(*(codes.ravel() for codes in turned))
        flat = np.concatenate([self.of(rule(*nodes), width) for width, nodes in runs])
        return np.moveaxis(flat.reshape(turned[0].shape), -1, inner)

    def reduced(self, op: str, codes: Codes, dims: Sequence[int]) -> Codes:
        """It keeps `dims`, at length 1."""
        graph, inner = self.graph, (_inner(codes) or -1) % codes.ndim
        shape = [1 if dim in dims else size for dim, size in enumerate(codes.shape)]
        order = sorted(dims, key=lambda dim: dim == inner)
        rows = np.moveaxis(codes, order, range(-len(dims), 0)).reshape(int(np.prod(shape)), -1)
        if min(rows.shape) > _MOST_PIECES or (inner in dims and len(rows) > _MOST_PIECES):
            raise Unsupported("it reduces too many short runs of features")
        pair = partial(graph, PAIRWISE[op])
        if inner not in dims:  # such as a sum over heads
            slices = [column.reshape(shape) for column in rows.T]
            return self.pointwise(lambda *nodes: reduce(pair, map(graph.number, nodes)), slices, shape)
        totals = []
        for row in rows:
            alike: dict[int, Node] = {}  # pieces of one width take one reduction
            for node, width in self.vector(row):
                alike[width] = pair(alike[width], node) if width in alike else node
            totals.append(
                self.of(reduce(pair, (graph.over(op, Piece(n, width)) for width, n in alike.items())))
            )
        return np.concatenate(totals).reshape(shape)


def _inner(codes: Codes) -> int | None:
    """The last dimension along which the elements are neighbours, counted from the end."""
    first = codes[(0,) * codes.ndim]
    for dim in range(-1, -codes.ndim - 1, -1):
        if (
            codes.shape[dim] > 1
            and codes[tuple(int(d - codes.ndim == dim) for d in range(codes.ndim))] == first + 1
        ):
            return dim
    return None
