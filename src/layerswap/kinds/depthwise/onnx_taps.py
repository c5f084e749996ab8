"""Reductions over the taps that are no convolution: a few passes over the image for each tap."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial, reduce

import numpy as np
from onnx import TensorProto

from layerswap.ir import Node, walk
from layerswap.kinds.depthwise.geometry import Window
from layerswap.onnx.body import END, Body, Emitter

_JOINS = {"sum": "Add", "amax": "Max", "amin": "Min"}  # ONNX Runtime's faster ReduceMax loses NaN
# Elements. A tile's live tensors fit one core's cache, and ONNX Runtime splits no op on it between cores.
_TILE = 1 << 16


def moves(node: Node) -> bool:
    return "P" in node.axes


class Taps:
    """The windows of `x`. `value(node, at)` emits what does not vary by both position and tap."""

    def __init__(
        self, body: Body, x: str, windows: Sequence[Window], pad: float, value: Callable[[Node, int], str]
    ) -> None:
        self.body, self.x, self.windows, self.pad, self.value = body, x, windows, pad, value
        self.kernel = [window.size for window in windows]
        self.pads = [window.before for window in windows] + [window.after for window in windows]
        self._slices: dict[str, str] = {}
        self._emitters: dict[tuple[int, Collection[int]], Emitter] = {}

    @cached_property
    def padded(self) -> str:
        if not any(self.pads):
            return self.x
        rank = len(self.kernel)
        return self.body("Pad", self.x, [0, 0, *self.pads[:rank], 0, 0, *self.pads[rank:]], self.pad)

    def under(self, at: int, whole: Collection[int] = ()) -> str:
        """The input under tap `at`, for every output position, but not shifted along the axes in `whole`."""
        cuts = self._cuts(at, [axis for axis in range(len(self.kernel)) if axis not in whole])
        inside = [cut - pad for cut, pad in zip(cuts, self.pads, strict=True)]
        source, cuts = (self.x, inside) if min(inside) >= 0 else (self.padded, cuts)
        return self._cut(source, cuts, [window.stride for window in self.windows])

    def reduced(self, reduction: Node) -> str:
        (term,), rank = reduction.args, len(self.kernel)
        # A term that sees only its own tap can be shifted after the reduction. The rows of the kernel then
        # share their slices, and each is shifted once.
        parts = walk([term], stop=lambda part: "K" not in part.axes)
        local = not any(moves(part) and "K" not in part.axes for part in parts)
        late = tuple(axis for axis in range(rank - 1) if local and self.windows[axis].stride == 1)
        rows: dict[tuple[int, ...], list[int]] = {}
        for at in range(math.prod(self.kernel)):
            rows.setdefault(tuple(self._cuts(at, late)), []).append(at)
        join = partial(reduce, partial(self.body, _JOINS[reduction.op]))
        return join(  # type: ignore[no-any-return]
            self._cut(join(self._emitter(at, late)(term) for at in row), cuts, [1] * rank)
            for cuts, row in rows.items()
        )

    def _emitter(self, at: int, whole: Collection[int]) -> Emitter:
        def leaf(node: Node) -> str:
            return self.under(at, whole) if node.axes == {"P", "K"} else self.value(node, at)

        fresh = Emitter(self.body, leaf, lambda node: node.axes != {"P", "K"})
        return self._emitters.setdefault((at, whole), fresh)

    def _cuts(self, at: int, axes: Collection[int]) -> list[int]:
        """How much of the padded input lies before tap `at` along each axis, and then how much after it."""
        places = zip(np.unravel_index(at, self.kernel), self.windows, strict=True)
        before = [int(place) * window.dilation for place, window in places]
        after = [window.span - 1 - cut for cut, window in zip(before, self.windows, strict=True)]
        return [cut if axis in axes else 0 for side in (before, after) for axis, cut in enumerate(side)]

    def _cut(self, source: str, cuts: Sequence[int], strides: Sequence[int]) -> str:
        if not any(cuts) and max(strides) == 1:
            return source
        key, rank = repr((source, cuts, strides)), len(strides)
        if key not in self._slices:
            ends = [-cut or END for cut in cuts[rank:]]
            self._slices[key] = self.body("Slice", source, cuts[:rank], ends, [*range(2, 2 + rank)], strides)
        return self._slices[key]


class Tiles:
    """A `Scan` over groups of the planes of `x`, so that those passes stay in the CPU's cache.

    Values are `[N, C, *]` outside, and `[1, planes, *]` inside `step`.
    """

    def __init__(self, body: Body, x: str, rank: int) -> None:
        self.body, self.step, self._ones = body, Body(body.dtype, body), [1] * rank
        self._lead = body("Shape", x, end=2)
        self._scanned: dict[str, tuple[str, str, int]] = {}  # each value's tiles, one tile, and its type
        # Tiles must be equal, so their number is the least divisor of the planes that makes them small.
        planes = body("ReduceProd", self._lead, keepdims=0)
        most = body("Max", planes, 1)
        least = body("Min", body("Add", body("Div", body("Size", x), _TILE), 1), most)
        counts = body("Range", least, body("Add", most, 1), 1)
        count = body("ReduceMin", body("Where", body("Equal", body("Mod", planes, counts), 0), counts, most))
        self._split = body("Concat", count, [1], body("Div", planes, count), axis=0)

    def tile(self, value: str, by_position: bool, boolean: bool = False) -> str:
        if value not in self._scanned:
            body, whole = self.body, value
            if not by_position:
                whole = body("Expand", value, body("Concat", self._lead, self._ones, axis=0))
            shape = body("Concat", self._split, body("Shape", whole, start=2), axis=0)
            tiles = body("Reshape", whole, shape, allowzero=1)
            self._scanned[value] = tiles, self.step.name(), TensorProto.BOOL if boolean else body.type
        return self._scanned[value][1]

    def joined(self, result: str) -> str:
        """The whole value of which `step` computes the tile `result`."""
        body, scanned = self.body, self._scanned.values()
        graph = self.step.graph({name: kind for _, name, kind in scanned}, [result])
        y = body("Scan", *(tiles for tiles, _, _ in scanned), body=graph, num_scan_inputs=len(scanned))
        return body("Reshape", y, body("Concat", self._lead, body("Shape", y, start=3), axis=0), allowzero=1)
