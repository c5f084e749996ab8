"""Tensors as arrays of IR nodes.

A short static dimension keeps its length in the array. One that runs along the IR's axes has length 1, or
`G` where `[G, H]` was flattened.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layerswap.ir import Graph, Node

Items = NDArray[Any]  # of nodes
Axes = tuple[frozenset[str], ...]

_MOST_UNROLLED = 64


class Unsupported(Exception):
    """The formula is sound, but outside the language of the kernels."""

    def __init__(self, reason: str, where: str | None = None) -> None:
        super().__init__(reason)
        self.where = where


@dataclass(frozen=True)
class NodeArray:
    items: Items
    axes: Axes  # for each dimension, the axes along which it runs
    size: torch.SymInt | None = None  # if it is one


def array(node: Any) -> Items:
    return np.asarray(node, dtype=object)


def each(fn: Callable[..., Any], *items: Any) -> Items:
    """`fn` entry by entry, with broadcasting."""
    with np.errstate(all="ignore"):  # folding constants can raise the CPU's flags
        return array(np.frompyfunc(fn, len(items), 1)(*items))


def along(items: Items, dim: int, fn: Callable[[Sequence[Node]], Node]) -> Items:
    """`fn` of each row along `dim`, which keeps the length 1."""
    rows = np.moveaxis(items, dim, -1)
    joined = [fn(list(row)) for row in rows.reshape(-1, rows.shape[-1])]
    return np.expand_dims(array(joined).reshape(rows.shape[:-1]), dim)


class Arrays:
    """`symbols` names the axis of each symbolic size. Any dimension as long as `K` is the axis `K`."""

    def __init__(self, graph: Graph, symbols: Mapping[Any, str]) -> None:
        self.g = graph
        self.symbols = symbols
        self.taps = graph.sizes.get("K", 0)
        self.result: Any = None  # the fake result of the operation being lowered

    def layout(self, shape: Sequence[Any]) -> tuple[tuple[int, ...], Axes]:
        """The shape of the array of nodes for a tensor of `shape`, and the axes of each dimension."""
        counts, axes = [], []
        for size in shape:
            if isinstance(size, torch.SymInt):
                count, rest = size.node.expr.as_coeff_Mul()
                factors = [factor for factor in rest.as_ordered_factors() if factor != 1]
                if any(factor not in self.symbols for factor in factors):
                    raise Unsupported("it takes a part of an axis; keep axes whole")
                count, runs = int(count), {self.symbols[factor] for factor in factors}
            else:
                count, runs = (1, {"K"}) if size == self.taps > 1 else (size, set())
            counts.append(count)
            axes.append(frozenset(runs))
        if sum(map(len, axes)) > len(frozenset().union(*axes)):
            raise Unsupported("it pairs each element of an axis with each other one; use reductions")
        if math.prod(counts) > max(_MOST_UNROLLED**2, self.taps):
            raise Unsupported("it builds a tensor that is too large to unroll")
        return tuple(counts), tuple(axes)

    def value(self, items: Any, shape: Sequence[Any]) -> NodeArray:
        """`items`, broadcast to a tensor of `shape`, with separate taps joined into the axis `K`."""
        counts, axes = self.layout(shape)
        items = array(items)
        items = items.reshape((1,) * (len(counts) - items.ndim) + items.shape)
        for dim, runs in enumerate(axes):
            if "K" in runs and items.shape[dim] > 1:
                items = along(items, dim, self._join)
        return NodeArray(np.broadcast_to(items, counts), axes)

    def _join(self, taps: Sequence[Node]) -> Node:
        g = self.g
        if len(set(taps)) == 1:
            return taps[0]
        placed = (g("where", g("eq", g.index(), at), tap, 0) for at, tap in enumerate(taps))
        return reduce(partial(g, "add"), placed)

    def unrolled(self, value: NodeArray, *dims: int) -> Items:
        """The items, with a node for each tap. Each of `dims` must then be static."""
        if any(value.axes[dim] - {"K"} for dim in dims):
            raise Unsupported("it picks or moves elements along an axis; use pointwise maths and reductions")
        items = value.items
        for dim, runs in enumerate(value.axes):
            if "K" in runs:
                if self.taps > _MOST_UNROLLED:
                    raise Unsupported(f"it treats more than {_MOST_UNROLLED} taps one by one")
                taps = [each(partial(self.g.tap, at=at), items) for at in range(self.taps)]
                items = np.concatenate(taps, dim)
        return items

    def positions(self, x: NodeArray, dim: int, refusal: str) -> Items:
        """The position of each entry along `dim`, to be broadcast against `x`."""
        if x.axes[dim] - {"K"}:
            raise Unsupported(refusal)
        count = x.items.shape[dim]
        positions = [self.g.index()] if x.axes[dim] else [self.g.const(at) for at in range(count)]
        return array(positions).reshape(-1, *[1] * (x.items.ndim - 1 - dim % x.items.ndim))
