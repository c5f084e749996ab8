"""A norm in standard ops, which include ONNX's own norms where the maths is theirs."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from layerswap.ir import REDUCTIONS, Node, Ref, walk
from layerswap.kinds.norm.geometry import STOCK, Form, axes_of, form_of
from layerswap.kinds.norm.onnx_standard import Standardising
from layerswap.onnx.algebra import forward_of, is_input, linear, reached
from layerswap.onnx.body import REDUCE_OPS, Emitter
from layerswap.onnx.custom_op import FormulaOp
from layerswap.programs.formulas import FormulaCall

_NEUTRAL = {"sum": 0.0, "amax": -math.inf, "amin": math.inf}


class Op(FormulaOp):
    """Every value broadcasts against `x`."""

    stock = STOCK

    def __init__(self, call: FormulaCall) -> None:
        formula, geometry = call.program.formula, call.geometry
        self.axes, self.has_statistics = axes_of(call.program), bool(call.program.buffers)
        self.chunk = geometry.chunk_size if formula.chunk_size else 0
        self.groups, self.features = geometry.groups, geometry.features
        sizes = {"chunk_size": self.chunk, "num_groups": self.groups, "axis": -self.features}
        super().__init__(call, {name: size for name, size in sizes.items() if size})
        self.rank = call.x.ndim
        self.first = self.rank - self.features if self.features else 2  # of the positions' dimensions
        self.graph, outputs = forward_of(call.program.ir, ["y"])
        self.y = outputs["y"]
        self.is_data = is_input("x", *formula.inputs)
        self.varying = reached([self.y], lambda node: self.is_data(node) or node.op == "size")
        self.whole = reached([self.y], is_input("x"), pointwise=True)
        # Regrouping changes the last bit, which would move values that lie exactly on a step.
        steps = [node for node in walk([self.y]) if node.op in ("floor", "round", "eq", "ne")]
        self.exact = set(walk(steps))
        self.standardising = Standardising(self.graph, self.axes)
        self.emit = Emitter(
            self.body, self._leaf, lambda node: bool(self._standard(node)) or self._is_affine(node)
        )

    def outputs(self) -> dict[str, str]:
        y = self.emit(self.y)
        return {"y": y if self.y in self.whole else self.body("Expand", y, self.body("Shape", "x"))}

    def _leaf(self, node: Node) -> str:
        body = self.body
        if node.op in REDUCTIONS:
            return self._reduce(node)
        if node.op == "size":
            return body.number({"N": self._samples, "C": self._group_size, "S": self._positions}[node.attr]())
        if node.op != "input":
            return self._normalised(*found) if (found := self._standard(node)) else self._affine(node)
        if self.is_data(node):
            return self._data(node.attr.name)
        return self._per_feature(node.attr) if self.features and node.axes else self.per_channel(node.attr)

    def _data(self, name: str) -> str:
        body, value = self.body, self.read(name)
        form = Form.DENSE if name == "x" else form_of(self.call.program, name)
        if form is Form.DENSE:
            return value
        if form is Form.CHANNELS:
            return body(
                "Reshape",
                value,
                self._joined(body("Shape", "x", end=self.first), [1] * (self.rank - self.first)),
            )
        if not self.features:
            return body(
                "Reshape",
                value,
                self._joined([-1, 1], body("Shape", "x", start=2)) if self.rank > 2 else [-1, 1],
            )
        samples, positions = body("Shape", value, end=1), body("Shape", value, start=1)
        rows = body("Shape", body("Reshape", "x", self._joined(samples, [-1], positions)))
        value = body("Expand", body("Reshape", value, self._joined(samples, [1], positions)), rows)
        return body("Reshape", value, body("Shape", "x"))

    def _joined(self, *sizes: Any) -> str:
        return self.body("Concat", *filter(len, sizes), axis=0)

    def _per_feature(self, ref: Ref) -> str:
        body, value = self.body, self.read(ref)
        if ref.name in STOCK:
            return value
        if self.call.tensors[ref.name].ndim > 1:
            value = body("Gather", body("Flatten", value), ref.at, axis=1)
        return body("Reshape", value, self._row)

    @cached_property
    def _row(self) -> list[int]:
        return [int(size) for size in self.call.x.shape[self.first :]]

    def _standard(self, node: Node) -> tuple[Node, Node] | None:
        """The scale and offset with which `node` is the stock maths of a norm that has an op."""
        if "N" in self.axes or self.double or node not in self.whole or node in self.exact:
            return None
        pairs = [node.args, node.args[::-1]] if node.op == "add" else [(node, self.graph.const(0))]
        for product, offset in pairs:
            if offset not in self.varying and (scale := self.standardising.scale(product)):
                return scale, offset
        return None

    def _normalised(self, scale: Node, offset: Node) -> str:
        body, graph, x, eps = self.body, self.graph, self.read("x"), self.attribute("eps")
        fits = not self.groups and not reached([scale], lambda node: self.is_data(node) or node.op == "size")
        own = (scale, offset) if fits else (graph.const(1), graph.const(0))
        if self.features:
            terms = (body("Expand", self.emit(part), self._row) for part in own)
            y = body("LayerNormalization", x, *terms, axis=-self.features, epsilon=eps)
        elif self.groups:  # GroupNormalization needs opset 21
            grouped = body("Reshape", x, self._joined(body("Shape", "x", end=1), [self.groups, -1]))
            terms = (body("Expand", self.emit(part), [self.groups]) for part in own)
            y = body(
                "Reshape", body("InstanceNormalization", grouped, *terms, epsilon=eps), body("Shape", "x")
            )
        else:
            y = body("InstanceNormalization", x, *map(self._channel_vector, own), epsilon=eps)
        y = y if fits or scale.holds(1) else body("Mul", y, self.emit(scale))
        return y if fits or offset.holds(0) else body("Add", y, self.emit(offset))

    def _is_affine(self, node: Node) -> bool:
        if not self.has_statistics or node not in self.whole or node in self.exact:
            return False
        terms, _ = linear(self.graph, node, self.varying.__contains__)
        # One Mul or Add is no slower, and is fused as readily.
        return len(terms) == 1 and terms.keys().isdisjoint((node, *node.args))

    def _affine(self, node: Node) -> str:
        terms, offset = linear(self.graph, node, self.varying.__contains__)
        ((term, scale),) = terms.items()
        scale_, offset_, zeros = map(self._channel_vector, (scale, offset, self.graph.const(0)))
        return self.body("BatchNormalization", self.emit(term), scale_, offset_, zeros, zeros, epsilon=1.0)

    def _channel_vector(self, node: Node) -> str:
        return self.body("Expand", self.body("Reshape", self.emit(node), [-1]), self._channels)

    @cached_property
    def _channels(self) -> str:
        # Runtimes fuse a norm into a convolution only if its operands do not depend on x, even for a size.
        stored = [name for name in self.inputs[1:] if name not in self.call.program.formula.inputs]
        return self.body("Shape", stored[0], end=1) if stored else self.body("Shape", "x", start=1, end=2)

    def _reduce(self, node: Node) -> str:
        body, op, value = self.body, REDUCE_OPS[node.op], self.emit(node.args[0])
        if "S" in node.attr and self.rank > self.first:
            value = body(op, value, list(range(self.first - self.rank, 0)))
        if "C" in node.attr:
            value = body(op, body("Reshape", value, [-1, self.groups, self._members]), [2])
            channels = [-1, self.groups * self._members, *[1] * (self.rank - 2)]
            return body("Reshape", body("Expand", value, [1, 1, self._members]), channels)
        if "N" not in node.attr:
            return value
        if not self.chunk:
            return body(op, value, [0])
        # Fill up the last chunk, reduce each chunk, and hand each sample the result of its own.
        missing = body("Mod", body("Neg", body("Shape", "x", end=1)), [self.chunk])
        value = body("Pad", value, body("Concat", [0], missing, axis=0), _NEUTRAL[node.op], [0])
        shape = body("Concat", [-1, self.chunk], body("Shape", value, start=1), axis=0)
        return body("Gather", body(op, body("Reshape", value, shape), [1], keepdims=0), self._chunk_of)

    @cached_property
    def _chunk_of(self) -> str:
        """For each sample, the number of its chunk."""
        body = self.body
        return body("Div", body("Range", 0, body("Gather", body("Shape", "x"), 0), 1), self.chunk)

    def _samples(self) -> str:
        body = self.body
        count = body("Shape", "x", end=1)
        if not self.chunk:
            return count
        left = body("Sub", count, body("Mul", self._chunk_of, self.chunk))
        return body("Reshape", body("Min", left, self.chunk), [-1, *[1] * (self.rank - 1)])

    @cached_property
    def _members(self) -> int:
        return int(self.call.x.shape[1]) // int(self.groups)

    def _group_size(self) -> str:
        return self.body.constant(self._members)

    def _positions(self) -> str:
        body = self.body
        return (
            body("ReduceProd", body("Shape", "x", start=self.first))
            if self.rank > self.first
            else body.constant(1)
        )
