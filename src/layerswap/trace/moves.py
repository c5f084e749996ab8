"""ATen's operations that make tensors or move their entries. Each takes the arrays, then ATen's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from layerswap.trace.arrays import Arrays, Axes, Items, NodeArray, Unsupported, array, each


def _full(a: Arrays, size: Any, fill: Any, **_: Any) -> Any:
    return fill.items if isinstance(fill, NodeArray) else a.g.const(fill)


def _arange(a: Arrays, *bounds: Any, **_: Any) -> Any:
    if any(isinstance(bound, NodeArray) for bound in bounds):
        raise Unsupported("it counts along an axis; pass positions as a side input or a parameter")
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if len(a.result) == a.taps > 1:
        return a.g("add", a.g("mul", a.g.index(), step), start)
    return [a.g.const(start + at * step) for at in range(len(a.result))]


def _reshape(a: Arrays, x: NodeArray, *_: Any) -> Items:
    counts, axes = a.layout(a.result.shape)

    def order(counts: Sequence[int], axes: Axes) -> list[Any]:
        # Each axis in turn, with the number of static entries that come before it.
        return [(axis, math.prod(counts[: d + 1])) for d, runs in enumerate(axes) for axis in sorted(runs)]

    if order(x.items.shape, x.axes) == order(counts, axes):
        return x.items.reshape(counts)
    if a.taps:
        return a.unrolled(x).reshape(a.result.shape)
    raise Unsupported("it reshapes across an axis; keep axes whole and in order")


def _fixed(*numbers: Any) -> None:
    if any(isinstance(number, NodeArray) for number in numbers):
        raise Unsupported("it takes a part of an axis, or indexes by a computed number; keep axes whole")


def _select(a: Arrays, x: NodeArray, dim: int, at: int) -> Any:
    _fixed(at)
    if "K" in x.axes[dim]:
        return each(partial(a.g.tap, at=at % a.taps), x.items.take(0, dim))
    return a.unrolled(x, dim).take(at, dim)


def _blocks(a: Arrays, x: NodeArray, dim: int, length: Any) -> Any:
    """`length` as a number of items along `dim`: in gates flattened to `[4·H]`, 2·H is 2."""
    runs = x.axes[dim] - {"K"}
    if isinstance(length, NodeArray) and length.size is not None:
        (count,), (own,) = a.layout([length.size])
        if own == runs:
            return count
    elif not isinstance(length, NodeArray) and (not runs or not length or length >= 2**62):
        return length
    raise Unsupported("it picks or moves elements along an axis; use pointwise maths and reductions")


def _span(a: Arrays, x: NodeArray, dim: int, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """The index for a slice, or None if it takes everything."""
    start, end = (_blocks(a, x, dim, bound) for bound in (start, end))
    if step != 1:
        _fixed(step)
        a.unrolled(x, dim)
    whole = not start and step == 1 and (end is None or end >= 2**62)
    return None if whole else (slice(None),) * (dim % x.items.ndim) + (slice(start, end, step),)


def _slice(a: Arrays, x: NodeArray, dim: int = 0, *bounds: Any) -> Any:
    span = _span(a, x, dim, *bounds)
    return x.items if span is None else a.unrolled(x)[span]


def _slice_scatter(a: Arrays, x: NodeArray, part: NodeArray, dim: int = 0, *bounds: Any) -> Items:
    span = _span(a, x, dim, *bounds)
    if span is None:
        return part.items
    items = a.unrolled(x).copy()
    items[span] = a.unrolled(part)
    return items


def _select_scatter(a: Arrays, x: NodeArray, part: NodeArray, dim: int, at: int) -> Items:
    _fixed(at)
    dim %= x.items.ndim
    entry = NodeArray(np.expand_dims(part.items, dim), (*part.axes[:dim], frozenset(), *part.axes[dim:]))
    if "K" in x.axes[dim]:
        return each(partial(a.g, "where", a.g("eq", a.g.index(), at % a.taps)), entry.items, x.items)
    at %= a.unrolled(x, dim).shape[dim]
    return _slice_scatter(a, x, entry, dim, at, at + 1)


def _cat(a: Arrays, parts: Sequence[NodeArray], dim: int = 0) -> Items:
    if any(part.axes[dim] - {"K"} != parts[0].axes[dim] - {"K"} for part in parts):
        raise Unsupported("it joins tensors along an axis")
    return np.concatenate([a.unrolled(part) for part in parts], dim)


def _split(a: Arrays, x: NodeArray, sizes: Sequence[int], dim: int = 0) -> list[Items]:
    ends = np.cumsum([_blocks(a, x, dim, size) for size in sizes])
    return list(np.split(a.unrolled(x), ends[:-1], dim))


def _roll(a: Arrays, x: NodeArray, shifts: Sequence[int], dims: Sequence[int] = ()) -> Items:
    items = a.unrolled(x, *(dims or range(x.items.ndim)))
    return np.roll(items, shifts, tuple(dims) or None)


def _repeat(a: Arrays, x: NodeArray, counts: Sequence[int]) -> Items:
    _fixed(*counts)
    return np.tile(a.unrolled(x), counts)


def _pad(a: Arrays, x: NodeArray, pads: Sequence[int], fill: Any = 0) -> Items:
    _fixed(*pads)
    sides = {-1 - at // 2: pads[at : at + 2] for at in range(0, len(pads), 2) if any(pads[at : at + 2])}
    items = a.unrolled(x, *sides)
    for dim, (before, after) in sides.items():
        count = items.shape[dim]
        items = np.insert(items, count, _full(a, (), fill), dim)
        items = items.take([at if 0 <= at < count else count for at in range(-before, count + after)], dim)
    return items


def _constant_index(
    a: Arrays, x: NodeArray, indices: Sequence[NodeArray | None]
) -> tuple[Items, tuple[Any, ...]]:
    """The items of `x`, and `indices` as NumPy takes them."""
    index: list[Any] = []
    for part in indices:
        if part is not None and any(runs - {"K"} for runs in part.axes):
            raise Unsupported("it indexes by the values of a tensor; use torch.where")
        nodes = array([]) if part is None else a.unrolled(part)
        if any(node.op != "const" or node.boolean for node in nodes.flat):
            raise Unsupported("it indexes by the values of a tensor; use torch.where")
        index.append(slice(None) if part is None else each(lambda node: node.attr, nodes).astype(int))
    return a.unrolled(x, *(dim for dim, part in enumerate(indices) if part is not None)), tuple(index)


def _index(a: Arrays, x: NodeArray, indices: Sequence[NodeArray | None]) -> Any:
    items, index = _constant_index(a, x, indices)
    return items[index]


def _index_put(
    a: Arrays, x: NodeArray, indices: Sequence[Any], new: NodeArray, accumulate: bool = False
) -> Items:
    mask = indices[0]
    is_mask = len(indices) == 1 and mask.items.ndim == x.items.ndim and mask.items.flat[0].boolean
    if is_mask and not new.items.ndim and not accumulate:
        return each(partial(a.g, "where"), mask.items, new.items, x.items)
    items, index = _constant_index(a, x, indices)
    places, entries = np.arange(items.size).reshape(items.shape)[index], items.flatten()
    for place, node in np.broadcast(places, a.unrolled(new)):
        entries[place] = a.g("add", entries[place], node) if accumulate else node
    return entries.reshape(items.shape)


def _scatter(a: Arrays, x: NodeArray, dim: int, at: NodeArray, new: Any) -> Items:
    """One entry for each row, as in the backward of `max(dim)`."""
    refusal = "the kernels have no operation 'scatter'"
    dim %= x.items.ndim
    row = [(1, frozenset()) if d == dim else (x.items.shape[d], runs) for d, runs in enumerate(x.axes)]
    for part in (at, new):
        if not isinstance(part, NodeArray) or list(zip(part.items.shape, part.axes, strict=True)) != row:
            raise Unsupported(refusal)
    here = each(partial(a.g, "eq"), a.positions(x, dim, refusal), at.items)
    return each(partial(a.g, "where"), here, new.items, x.items)


RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("alias", "detach", "clone", "lift_fresh", "expand"), lambda a, x, *_, **__: x.items),
    **dict.fromkeys(("_to", "_local_scalar_dense"), lambda a, x, **_: x.items),
    **dict.fromkeys(("empty", "empty_permuted", "empty_strided"), lambda a, *_, **__: a.g.const(0)),
    "copy": lambda a, old, new, *_: new.items,
    "full": _full,
    "full_like": _full,
    "scalar_tensor": lambda a, fill, **_: _full(a, (), fill),
    "arange": _arange,
    "permute": lambda a, x, dims: x.items.transpose(dims),
    "flip": lambda a, x, dims: np.flip(a.unrolled(x, *dims), tuple(dims)),
    "diagonal": lambda a, x, offset=0, dim1=0, dim2=1: a.unrolled(x, dim1, dim2).diagonal(offset, dim1, dim2),
    "select": _select,
    "select_scatter": _select_scatter,
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "cat": _cat,
    "split_with_sizes": _split,
    "roll": _roll,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "index": _index,
    "index_select": lambda a, x, dim, at: _index(a, x, [*[None] * (dim % x.items.ndim), at]),
    "index_put": _index_put,
    "scatter": _scatter,
}
