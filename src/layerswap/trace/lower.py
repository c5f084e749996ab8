"""Lower a graph of ATen operations to the IR.

A tensor becomes an array of nodes. A short static dimension keeps its length there. One that runs along
the IR's axes has length 1, or `G` where `[G, H]` was flattened.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from layerswap.ir import Graph, Node
from layerswap.trace.pointwise import RULES, trunc

Items = NDArray[np.object_]
Axes = tuple[frozenset[str], ...]

_MOST_UNROLLED = 64
_COPIES = {"alias", "detach", "clone", "lift_fresh", "_to", "expand", "_local_scalar_dense"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
_CURES = {"max": "amax", "min": "amin", "index": "torch.where", "nonzero": "torch.where"}


class Unsupported(Exception):
    """The formula is sound, but outside the language of the kernels."""

    where: str | None = None


@dataclass(frozen=True)
class Value:
    items: Items
    axes: Axes  # for each dimension, the axes along which it runs


def _array(node: Any) -> Items:
    return np.asarray(node, dtype=object)


class Lowering:
    """`symbols` names the axis of each symbolic size. Any dimension as long as `K` is the axis `K`."""

    def __init__(self, graph: Graph, symbols: Mapping[Any, str]) -> None:
        self.g = graph
        self.symbols = symbols
        self.taps = graph.sizes.get("K", 0)
        self.result: Any = None  # the fake result of the operation being lowered

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Value]) -> list[Value]:
        values: dict[torch.fx.Node, Any] = dict(zip(module.graph.nodes, inputs, strict=False))
        for node in list(module.graph.nodes)[len(inputs) :]:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return list(args[0])
            try:
                if node.op == "get_attr":
                    values[node] = self._constant(getattr(module, node.target))
                else:
                    self.result = node.meta.get("val")
                    values[node] = self._call(node.target, args, kwargs)
            except Unsupported as error:
                error.where = node.meta.get("stack_trace")
                raise
        raise AssertionError("the graph has no output")

    def layout(self, shape: Sequence[Any]) -> tuple[tuple[int, ...], Axes]:
        """The shape of the array of nodes for a tensor of `shape`, and the axes of each dimension."""
        counts, axes = [], []
        for size in shape:
            if isinstance(size, torch.SymInt):
                count, rest = size.node.expr.as_coeff_Mul()
                factors = [factor for factor in rest.as_ordered_factors() if factor != 1]
                if any(factor not in self.symbols for factor in factors):
                    raise Unsupported("it takes a part of an axis; keep axes whole")
                count, along = int(count), {self.symbols[factor] for factor in factors}
            else:
                count, along = (1, {"K"}) if size == self.taps > 1 else (size, set())
            counts.append(count)
            axes.append(frozenset(along))
        if sum(map(len, axes)) > len(frozenset().union(*axes)):
            raise Unsupported("it pairs each element of an axis with each other one")
        if math.prod(counts) > max(_MOST_UNROLLED**2, self.taps):
            raise Unsupported("it builds a tensor that is too large to unroll")
        return tuple(counts), tuple(axes)

    def value(self, items: Any, shape: Sequence[Any]) -> Value:
        """`items`, broadcast to a tensor of `shape`, with separate taps joined into the axis `K`."""
        counts, axes = self.layout(shape)
        items = _array(items)
        items = items.reshape((1,) * (len(counts) - items.ndim) + items.shape)
        for dim, along in enumerate(axes):
            if "K" in along and items.shape[dim] > 1:
                items = self._along(items, dim, self.join)
        return Value(np.broadcast_to(items, counts), axes)

    def join(self, taps: Sequence[Node]) -> Node:
        g = self.g
        if len(set(taps)) == 1 < len(taps):
            return taps[0]
        placed = (g("where", g("eq", g.index(), at), tap, 0) for at, tap in enumerate(taps))
        return reduce(partial(g, "add"), placed)

    def _unrolled(self, value: Value, dim: int | None = None) -> Items:
        """The items, with a node for each tap. `dim` must then be static."""
        items = value.items
        for at, along in enumerate(value.axes):
            if "K" in along:
                if self.taps > _MOST_UNROLLED:
                    raise Unsupported(f"it rearranges more than {_MOST_UNROLLED} taps")
                taps = [self._map(partial(self.g.tap, at=tap), items) for tap in range(self.taps)]
                items = np.concatenate(taps, at)
        if dim is not None and value.axes[dim] - {"K"}:
            raise Unsupported("it picks or moves elements along an axis; use pointwise maths and reductions")
        return items

    @staticmethod
    def _map(fn: Callable[..., Any], *items: Any) -> Items:
        return _array(np.frompyfunc(fn, len(items), 1)(*items))

    @staticmethod
    def _along(items: Items, dim: int, fn: Callable[[Sequence[Node]], Node]) -> Items:
        rows = np.moveaxis(items, dim, -1)
        joined = [fn(list(row)) for row in rows.reshape(-1, rows.shape[-1])]
        return np.expand_dims(_array(joined).reshape(rows.shape[:-1]), dim)

    def _constant(self, tensor: torch.Tensor) -> Value:
        return self.value(self._map(self.g.const, np.array(tensor.tolist(), dtype=object)), tensor.shape)

    def _call(self, target: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        name = target.__name__.split(".")[0].removesuffix("_copy")
        dtype = getattr(self.result, "dtype", torch.float32)
        if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize < 4):
            raise Unsupported(f"it computes in {dtype}; leave the precision to the layer")
        if name in _COPIES or name == "copy":
            items = args[name == "copy"].items
            if not dtype.is_floating_point and dtype != torch.bool and name in ("_to", "copy"):
                items = self._map(partial(trunc, self.g), items)
        elif name in _RESHAPES:
            items = self._reshape(args[0])
        elif name in RULES and "rounding_mode" not in kwargs:
            if name.startswith("bitwise") and dtype != torch.bool:
                raise Unsupported("it works on the bits of integers")
            items = self._pointwise(partial(RULES[name], self.g), args, kwargs)
        elif lower := getattr(self, f"aten_{name.lstrip('_')}", None):
            items = lower(*args, **kwargs)
        else:
            cure = f"; use {_CURES[name]}" if name in _CURES else ""
            cure = "; declare ls.Noise in a cell" if name.startswith(("rand", "bernoulli")) else cure
            raise Unsupported(f"the kernels have no operation {name!r}{cure}")
        if isinstance(self.result, tuple | list):
            return [self._typed(*pair) for pair in zip(items, self.result, strict=True)]
        return self._typed(items, self.result)

    def _typed(self, items: Any, fake: Any) -> Value:
        value = self.value(items, getattr(fake, "shape", ()))
        convert = self.g.truth if getattr(fake, "dtype", None) == torch.bool else self.g.number
        return Value(self._map(convert, value.items), value.axes)

    def _pointwise(self, rule: Callable[..., Node], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Items:
        def one(*values: Any) -> Node:
            return rule(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        values = [*args, *kwargs.values()]
        return self._map(one, *(arg.items if isinstance(arg, Value) else _array(arg) for arg in values))

    def _reshape(self, value: Value) -> Items:
        counts, axes = self.layout(self.result.shape)

        def order(counts: Sequence[int], axes: Axes) -> list[Any]:
            # Each axis in turn, with the number of static entries that come before it.
            return [
                (axis, math.prod(counts[: d + 1])) for d, along in enumerate(axes) for axis in sorted(along)
            ]

        if order(value.items.shape, value.axes) == order(counts, axes):
            return value.items.reshape(counts)
        if self.taps:
            return self._unrolled(value).reshape(self.result.shape)
        raise Unsupported("it reshapes across an axis; keep axes whole and in order")

    # Tensors from nothing.

    def aten_full(self, size: Any, fill: Any, **_: Any) -> Any:
        return fill.items if isinstance(fill, Value) else self.g.const(fill)

    aten_full_like = aten_full

    def aten_scalar_tensor(self, fill: Any, **_: Any) -> Any:
        return self.aten_full((), fill)

    def aten_empty(self, *_: Any, **__: Any) -> Node:
        return self.g.const(0)

    aten_empty_permuted = aten_empty_strided = aten_empty

    def aten_arange(self, *bounds: Any, **_: Any) -> Any:
        if any(isinstance(bound, Value) for bound in bounds):
            raise Unsupported("it counts along an axis; pass positions as a side input or a parameter")
        start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
        if len(self.result) == self.taps > 1:
            return self.g("add", self.g("mul", self.g.index(), step), start)
        return [self.g.const(start + at * step) for at in range(len(self.result))]

    def aten_sym_size(self, x: Value, dim: int) -> Node:
        return self.g("mul", self.g.size(x.axes[dim]), x.items.shape[dim])

    def aten_sym_numel(self, x: Value) -> Node:
        return self._count(x, None)

    # Moving entries about.

    def aten_permute(self, x: Value, dims: Sequence[int]) -> Items:
        return x.items.transpose(dims)

    def aten_select(self, x: Value, dim: int, at: Any) -> Any:
        if isinstance(at, Value):
            raise Unsupported("it indexes by a size")
        if "K" in x.axes[dim]:
            return self._map(partial(self.g.tap, at=at % self.taps), x.items.take(0, dim))
        return self._unrolled(x, dim).take(at, dim)

    def _span(self, x: Value, dim: int, *bounds: Any) -> tuple[slice, ...] | None:
        """The index for a slice, or None if it takes everything."""
        if any(isinstance(bound, Value) for bound in bounds):
            raise Unsupported("it takes a part of an axis; keep axes whole")
        start, end, step = bounds
        whole = not start and step == 1 and (end is None or end >= 2**62)
        return None if whole else (slice(None),) * (dim % x.items.ndim) + (slice(start, end, step),)

    def aten_slice(self, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Items:
        span = self._span(x, dim, start, end, step)
        return x.items if span is None else self._unrolled(x, dim)[span]

    def aten_slice_scatter(
        self, x: Value, part: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Items:
        span = self._span(x, dim, start, end, step)
        if span is None:
            return part.items
        items = self._unrolled(x, dim).copy()
        items[span] = self._unrolled(part)
        return items

    def aten_select_scatter(self, x: Value, part: Value, dim: int, at: int) -> Items:
        entry = Value(np.expand_dims(part.items, dim), tuple(np.insert(_array(part.axes), dim, frozenset())))
        if "K" in x.axes[dim]:
            here = self.g("eq", self.g.index(), at % self.taps)
            return self._map(partial(self.g, "where", here), entry.items, x.items)
        at %= x.items.shape[dim]
        return self.aten_slice_scatter(x, entry, dim, at, at + 1)

    def aten_cat(self, parts: Sequence[Value], dim: int = 0) -> Items:
        if any(part.axes[dim] - {"K"} != parts[0].axes[dim] - {"K"} for part in parts):
            raise Unsupported("it joins tensors along an axis")
        return np.concatenate([self._unrolled(part) for part in parts], dim)

    def aten_split_with_sizes(self, x: Value, sizes: Sequence[int], dim: int = 0) -> list[Items]:
        return list(np.split(self._unrolled(x, dim), np.cumsum(sizes)[:-1], dim))

    def aten_flip(self, x: Value, dims: Sequence[int]) -> Items:
        for dim in dims:
            items = self._unrolled(x, dim)
        return np.flip(items, tuple(dims))

    def aten_cumsum(self, x: Value, dim: int, **_: Any) -> Items:
        return np.frompyfunc(partial(self.g, "add"), 2, 1).accumulate(self._unrolled(x, dim), dim)  # type: ignore[no-any-return]

    def aten_index_put(self, x: Value, indices: Sequence[Any], new: Value, accumulate: bool = False) -> Items:
        mask = indices[0]
        plain = len(indices) == 1 and mask.items.ndim == x.items.ndim and mask.items.flat[0].boolean
        if not plain or new.items.ndim or accumulate:
            raise Unsupported("it assigns to indexed elements; use torch.where")
        return self._map(partial(self.g, "where"), mask.items, new.items, x.items)

    # Reductions.

    def _dims(self, x: Value, dims: Any) -> list[int]:
        dims = [dims] if isinstance(dims, int) else dims
        return [dim % x.items.ndim for dim in dims] if dims and x.items.ndim else list(range(x.items.ndim))

    def _count(self, x: Value, dims: Any) -> Node:
        sizes = (self.aten_sym_size(x, dim) for dim in self._dims(x, dims))
        return reduce(partial(self.g, "mul"), sizes, self.g.const(1))

    def _fold(self, op: str, x: Value, dims: Any, keepdim: bool) -> Items:
        dims, items = self._dims(x, dims), x.items
        axes = frozenset().union(*(x.axes[dim] for dim in dims))
        if "N" in axes and "S" not in axes and any("S" in node.axes for node in items.flat):
            raise Unsupported("it reduces over the samples alone; reduce over all of x, or over dim=1")
        combine = partial(self.g, {"sum": "add", "amax": "max", "amin": "min"}[op])
        for dim in dims:
            items = self._along(items, dim, partial(reduce, combine))
        items = self._map(lambda node: self.g.fold(op, node, axes), items)
        return items if keepdim else items.squeeze(tuple(dims))

    def aten_sum(self, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Items:
        return self._fold("sum", x, dim, keepdim)

    def aten_amax(self, x: Value, dim: Any = None, keepdim: bool = False) -> Items:
        return self._fold("amax", x, dim, keepdim)

    def aten_amin(self, x: Value, dim: Any = None, keepdim: bool = False) -> Items:
        return self._fold("amin", x, dim, keepdim)

    aten_any = aten_amax

    def _extreme(self, op: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return self._fold(op, x, None, False)
        position = self._positions(x, dim, f"{op[1:]}(dim) also finds an index; use {op}(dim)")
        g = self.g

        def candidate(entry: Node, best: Node, at: Node) -> Node:
            return g("where", g("or", g("eq", entry, best), g("ne", entry, entry)), at, math.inf)

        found = Value(self._map(candidate, x.items, self._fold(op, x, dim, True), position), x.axes)
        return self._fold(op, x, dim, keepdim), self._fold("amin", found, dim, keepdim)

    def _positions(self, x: Value, dim: int, refusal: str) -> Items:
        if x.axes[dim] - {"K"}:
            raise Unsupported(refusal)
        count = x.items.shape[dim]
        positions = [self.g.index()] if x.axes[dim] else [self.g.const(at) for at in range(count)]
        return _array(positions).reshape(-1, *[1] * (x.items.ndim - 1 - dim % x.items.ndim))

    def aten_max(self, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        return self._extreme("amax", x, dim, keepdim)

    def aten_min(self, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        return self._extreme("amin", x, dim, keepdim)

    def aten_scatter(self, x: Value, dim: int, at: Value, new: Any) -> Items:
        refusal = "the kernels have no operation 'scatter'"
        one = at.items.shape[dim] == 1 and not at.axes[dim]
        if not (one and isinstance(new, Value) and new.items.shape == at.items.shape and new.axes == at.axes):
            raise Unsupported(refusal)
        here = self._map(partial(self.g, "eq"), self._positions(x, dim, refusal), at.items)
        return self._map(partial(self.g, "where"), here, new.items, x.items)
