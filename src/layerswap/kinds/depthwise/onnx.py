"""A depthwise convolution in standard ops. Weighted sums of taps become `Conv`, and the rest slices."""

from __future__ import annotations

import math
from functools import cached_property

from onnx import AttributeProto

from layerswap.ir import POINTWISE, REDUCTIONS, Node, Ref, walk
from layerswap.kinds.depthwise.onnx_taps import Taps, Tiles, moves
from layerswap.onnx.algebra import forward_of, is_input, linear
from layerswap.onnx.body import REDUCE_OPS, Emitter, Passed
from layerswap.onnx.custom_op import FormulaOp
from layerswap.programs.formulas import FormulaCall


def _is_image(node: Node) -> bool:
    """Whether `node` is the same function of `x` at every tap, and so can be applied to the whole input."""
    parts = walk([node], stop=lambda part: not part.axes)
    return all(not part.axes or part.op in POINTWISE or is_input("x")(part) for part in parts)


class Op(FormulaOp):
    """Values that vary by position are `[N, C, *]`; tables over the taps are `[K, C, 1, ...]`.

    Those that vary along both are never stored whole, but emitted for one tap at a time.
    """

    stock = ("weight", "bias")

    def __init__(self, call: FormulaCall) -> None:
        self.windows = windows = call.geometry.windows
        self.channels, self.filters = int(call.tensors["x"].shape[1]), int(call.tensors["weight"].shape[0])
        self.kernel = [window.size for window in windows]
        self.taps = math.prod(self.kernel)
        self.pads = [window.before for window in windows] + [window.after for window in windows]
        self.steps = {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows]}
        geometry = {"kernel_shape": self.kernel, "pads": self.pads, **self.steps, "group": self.channels}
        super().__init__(call, geometry)
        self.graph, outputs = forward_of(call.program.ir, ["y"])
        self.y = outputs["y"]
        self.emit = Emitter(self.body, self._leaf, self._adds_bias)
        self.pad = float(call.program.formula.pad_value)

    def outputs(self) -> dict[str, str]:
        tiled = self.for_cpu and any(map(self._is_unrolled, walk([self.y], stop=self._is_outside)))
        y = self._tiled() if tiled else self.emit(self.y)
        if not moves(self.y):
            y = self.body("Expand", y, self.body("Shape", self._taps.under(0)))
        return {"y": y}

    def _is_unrolled(self, node: Node) -> bool:
        """Whether `node` is a reduction over the windows that `Conv` cannot compute."""
        if node.op != "sum" or not moves(node):
            return node.op in REDUCTIONS and moves(node)
        terms, _ = linear(self.graph, node.args[0], moves)
        rest = [term for term in terms if not _is_image(term)]
        # ONNX Runtime has no Conv in float64. Splitting terms could take one infinite padding from another.
        finite = len(terms) == 1 or math.isfinite(self.pad)
        return self.double or len(rest) == len(terms) or not finite or any("K" in term.axes for term in rest)

    def _is_outside(self, node: Node) -> bool:
        """Whether `node` is computed before the tiles, as work on the weights and a `Conv` are."""
        return not moves(node) or (node.op == "sum" and not self._is_unrolled(node))

    def _tiled(self) -> str:
        tiles = Tiles(self.body, self._repeated, len(self.kernel))

        def leaf(node: Node) -> str:
            if self._is_outside(node):
                return tiles.tile(self.emit(node), moves(node), node.boolean)
            return taps.under(node.attr) if node.op == "tap" else taps.reduced(node)

        def value(node: Node, at: int) -> str:
            return tiles.tile(self._tap(node, at), False, node.boolean) if "K" in node.axes else inside(node)

        inside = Emitter(tiles.step, leaf, self._is_outside)
        taps = Taps(tiles.step, tiles.tile(self._repeated, True), self.windows, self.pad, value)
        return tiles.joined(inside(self.y))

    def _adds_bias(self, node: Node) -> bool:
        if node.op != "add":
            return False
        bias, total = sorted(node.args, key=moves)
        return total.op == "sum" and not self._is_unrolled(total) and moves(total) and not bias.axes

    def _leaf(self, node: Node) -> str:
        body, ones = self.body, [1] * len(self.kernel)
        if node.op == "add":
            bias, total = sorted(node.args, key=moves)
            return self._sum(total, bias)
        if node.op == "tap":
            return self._tap(node.args[0], node.attr)
        if node.op == "index":
            return body("Reshape", body.number(body("Range", 0, self.taps, 1)), [-1, 1, *ones])
        if node.op in REDUCTIONS and not moves(node):
            return body(REDUCE_OPS[node.op], self.emit(node.args[0]), [0])
        if node.op in REDUCTIONS:
            return (
                self._taps.reduced(node) if self._is_unrolled(node) else self._sum(node, self.graph.const(0))
            )
        if node.attr == Ref("weight"):
            by_tap = body("Transpose", body("Flatten", self.read("weight")), perm=[1, 0])
            return body("Reshape", by_tap, [self.taps, -1, *ones])
        return self.per_channel(node.attr)

    def _tap(self, node: Node, at: int) -> str:
        if "K" not in node.axes:
            return self.emit(node)
        return (
            self._taps.under(at) if moves(node) else self.body("Slice", self.emit(node), [at], [at + 1], [0])
        )

    def _sum(self, reduction: Node, bias: Node) -> str:
        graph, body = self.graph, self.body
        terms, offset = linear(graph, reduction.args[0], moves)
        images = [term for term in terms if _is_image(term)]
        rest = [term for term in terms if term not in images]
        bias = graph("add", bias, graph.reduce("sum", offset, "K"))
        total = self._convolve(images[0], terms[images[0]], bias)
        for term in images[1:]:
            total = body("Add", total, self._convolve(term, terms[term], graph.const(0)))
        for term in rest:
            total = body("Add", total, self.emit(graph("mul", term, graph.reduce("sum", terms[term], "K"))))
        return total

    def _convolve(self, image: Node, table: Node, bias: Node) -> str:
        body = self.body
        if is_input("weight")(table):
            operands = [self.read("weight")]
        else:
            by_tap = body("Reshape", self.emit(table), [self.taps if table.axes else 1, -1])
            by_filter = body("Transpose", by_tap, perm=[1, 0])
            shape = body("Concat", body("Shape", "weight", end=1), [self.taps], axis=0)
            operands = [body("Reshape", body("Expand", by_filter, shape), [-1, 1, *self.kernel])]
        if not bias.holds(0):
            operands += [
                body("Expand", body("Reshape", self.emit(bias), [-1]), body("Shape", "weight", end=1))
            ]
        group = Passed("group", AttributeProto.INT)
        if image.op == "input" and self.pad == 0:
            return body("Conv", self.read("x"), *operands, group=group, pads=self.pads, **self.steps)
        whole = Emitter(
            body, lambda node: self._taps.padded if node.axes else self.emit(node), lambda node: not node.axes
        )
        groups = group if self.filters == self.channels else self.filters
        return body("Conv", whole(image), *operands, group=groups, **self.steps)

    @cached_property
    def _repeated(self) -> str:
        """`x` with one channel for each filter."""
        if self.filters == self.channels:
            return self.read("x")
        sources = self.body("Div", self.body("Range", 0, self.filters, 1), self.filters // self.channels)
        return self.body("Gather", self.read("x"), sources, axis=1)

    @cached_property
    def _taps(self) -> Taps:
        return Taps(self.body, self._repeated, self.windows, self.pad, self._tap)
