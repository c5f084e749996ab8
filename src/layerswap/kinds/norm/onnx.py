"""A norm in standard ops. What is affine for each channel becomes `BatchNormalization`."""

from __future__ import annotations

import math
from functools import cached_property

from layerswap.ir import REDUCTIONS, Node, walk
from layerswap.onnx.algebra import forward_of, is_input, linear, reached
from layerswap.onnx.body import REDUCE_OPS, Emitter
from layerswap.onnx.custom_op import CustomOp
from layerswap.runtime.call import Call

_NEUTRAL = {"sum": 0.0, "amax": -math.inf, "amin": math.inf}


class Op(CustomOp):
    """Every value has the rank of `x`, or is a number."""

    stock = ("weight", "bias", "running_mean", "running_var")

    def __init__(self, call: Call) -> None:
        self.chunk = call.geometry.chunk_size
        super().__init__(call, {"chunk_size": self.chunk} if self.chunk else {})
        self.rank = call.tensors["x"].ndim
        self.graph, outputs = forward_of(call.program.ir, ["y"])
        self.y = outputs["y"]
        self.varying = reached([self.y], lambda node: bool(node.axes) or node.op == "size")
        self.whole = reached([self.y], is_input("x"), pointwise=True)
        # Regrouping changes the last bit, which would move values that lie exactly on a step.
        steps = [node for node in walk([self.y]) if node.op in ("floor", "round", "eq", "ne")]
        self.exact = set(walk(steps))
        self.emit = Emitter(self.body, self._leaf, self._is_affine)

    def outputs(self) -> dict[str, str]:
        y = self.emit(self.y)
        return {"y": y if self.y in self.whole else self.body("Expand", y, self.body("Shape", "x"))}

    def _is_affine(self, node: Node) -> bool:
        if node not in self.whole or node in self.exact:
            return False
        terms, _ = linear(self.graph, node, self.varying.__contains__)
        # One Mul or Add is no slower, and is fused as readily.
        return len(terms) == 1 and terms.keys().isdisjoint((node, *node.args))

    def _leaf(self, node: Node) -> str:
        body = self.body
        if node.op in REDUCTIONS:
            return self._reduce(node)
        if node.op == "size":
            return body.number(self._samples() if node.attr == "N" else self._positions())
        if node.op != "input":
            return self._affine(node)
        if not node.axes:
            return self.per_channel(node.attr)
        if node.attr.name == "x":
            return self.read("x")
        shape = body("Concat", [-1, 1], body("Shape", "x", start=2), axis=0) if self.rank > 2 else [-1, 1]
        return body("Reshape", self.read(node.attr.name), shape)

    def _affine(self, node: Node) -> str:
        body = self.body
        terms, offset = linear(self.graph, node, self.varying.__contains__)
        ((term, scale),) = terms.items()
        # Runtimes fuse the op into a convolution only if its operands do not depend on x, even for a size.
        stored = [name for name in self.inputs[1:] if name not in self.call.program.formula.inputs]
        channels = body("Shape", stored[0], end=1) if stored else body("Shape", "x", start=1, end=2)
        scale_, offset_, zeros = (
            body("Expand", body("Reshape", self.emit(part), [-1]), channels)
            for part in (scale, offset, self.graph.const(0))
        )
        return body("BatchNormalization", self.emit(term), scale_, offset_, zeros, zeros, epsilon=1.0)

    def _reduce(self, node: Node) -> str:
        body, op, value = self.body, REDUCE_OPS[node.op], self.emit(node.args[0])
        if "S" in node.attr and self.rank > 2:
            value = body(op, value, list(range(2, self.rank)))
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

    def _positions(self) -> str:
        body = self.body
        return body("ReduceProd", body("Shape", "x", start=2)) if self.rank > 2 else body.constant(1)
