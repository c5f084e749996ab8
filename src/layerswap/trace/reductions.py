"""ATen's reductions, scans and sizes. Each takes the arrays, then ATen's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from layerswap.ir import Node
from layerswap.trace.arrays import Arrays, Items, NodeArray, Unsupported, along, each

_PAIRWISE = {"sum": "add", "amax": "max", "amin": "min"}


def _dims(x: NodeArray, dims: Any) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % x.items.ndim for dim in dims] if dims and x.items.ndim else list(range(x.items.ndim))


def _count(a: Arrays, x: NodeArray, dims: Any = None) -> Node:
    sizes = (a.g("mul", a.g.size(x.axes[dim]), x.items.shape[dim]) for dim in _dims(x, dims))
    return reduce(partial(a.g, "mul"), sizes, a.g.const(1))


def _reduce(
    op: str, a: Arrays, x: NodeArray, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Items:
    dims, items = _dims(x, dim), x.items
    axes = frozenset().union(*(x.axes[dim] for dim in dims))
    if axes & {"N", "C"} and "S" not in axes and any("S" in node.axes for node in items.flat):
        alone = "samples" if "N" in axes else "channels"
        raise Unsupported(f"it reduces over the {alone} alone; reduce over all of x, or over dim=1")
    for dim in dims:
        items = along(items, dim, partial(reduce, partial(a.g, _PAIRWISE[op])))
    items = each(lambda node: a.g.reduce(op, node, axes), items)
    return items if keepdim else items.squeeze(tuple(dims))


def _winner(op: str, a: Arrays, x: NodeArray, dim: int | None = None, keepdim: bool = False) -> Items:
    """The position of the first NaN, or else of the first extreme."""
    if dim is None and x.items.ndim > 1:
        raise Unsupported(f"it finds the index of an extreme; compare with {op}() instead")
    dim, g = dim or 0, a.g
    position = a.positions(x, dim, f"{op[1:]}(dim) also finds an index; use {op}(dim)")

    def candidate(entry: Node, best: Node, at: Node) -> Node:
        return g("where", g("or", g("eq", entry, best), g("ne", entry, entry)), at, math.inf)

    found = NodeArray(each(candidate, x.items, _reduce(op, a, x, dim, True), position), x.axes)
    return _reduce("amin", a, found, dim, keepdim)


def _extreme(op: str, a: Arrays, x: NodeArray, dim: int | None = None, keepdim: bool = False) -> Any:
    best = _reduce(op, a, x, dim, keepdim)
    return best if dim is None else (best, _winner(op, a, x, dim, keepdim))


def _scan(op: str, a: Arrays, x: NodeArray, dim: int, dtype: Any = None) -> Any:
    return np.frompyfunc(partial(a.g, op), 2, 1).accumulate(a.unrolled(x, dim), dim)


def _prod(a: Arrays, x: NodeArray, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Items:
    dims = _dims(x, dim)
    if any(x.axes[dim] - {"K"} for dim in dims):
        raise Unsupported("it multiplies along an axis; sum logarithms instead")
    items = a.unrolled(x)
    for dim in dims:
        items = along(items, dim, partial(reduce, partial(a.g, "mul")))
    return items if keepdim else items.squeeze(tuple(dims))


REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{op: partial(_reduce, op) for op in _PAIRWISE},
    "any": partial(_reduce, "amax"),
    "max": partial(_extreme, "amax"),
    "min": partial(_extreme, "amin"),
    "argmax": partial(_winner, "amax"),
    "argmin": partial(_winner, "amin"),
    "cumsum": partial(_scan, "add"),
    "cumprod": partial(_scan, "mul"),
    "prod": _prod,
    "sym_size": _count,
    "sym_numel": _count,
}
