"""A step as an ONNX `Scan`. What depends on no state is computed before the loop, for all steps at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

from onnx import TensorProto

from layerswap.engine.products import Merged, side_by_side
from layerswap.engine.step import (
    Block,
    Buffer,
    Per,
    Piece,
    Step,
    Vector,
    dependents,
    is_carry,
    length,
    nodes_of,
)
from layerswap.ir import REDUCTIONS, Node, walk
from layerswap.onnx.body import REDUCE_OPS, Body, Emitter


class Scan:
    """Emits into `body`, whose input `x` is `[T, B, ...]`.

    `read` gives a buffer as `[T, B, width]`, `[B, width]` or `[width]`. `weight` gives the tensor that
    a block lies in, with its shape.
    """

    def __init__(
        self,
        body: Body,
        step: Step,
        read: Callable[[Buffer], str],
        weight: Callable[[str], tuple[str, Sequence[int]]],
    ) -> None:
        self.body, self.loop, self.results = body, Body(body.dtype, body), step.forward
        self.read, self.weight, nodes = cache(read), weight, walk(nodes_of(step.forward.values()))
        self.carried, self.timed = dependents(nodes, is_carry), dependents(nodes, lambda b: b.per is Per.ROW)
        self.old = {buffer: self.loop.name() for buffer in self.results if is_carry(buffer)}
        self.scanned: dict[str, str] = {}  # the name of each sequence's slice inside the loop
        self.types = dict.fromkeys(self.old.values(), body.type)
        products = side_by_side(node for node in nodes if node.op == "product")
        owners = {node: product for product in products for node in product.members}
        self.merged = {node: owners[node] for node in nodes if node in owners}  # arguments first
        self.users: dict[Node, list[Node | None]] = defaultdict(list)
        for user, args in [*((node, node.args) for node in nodes), (None, nodes_of(self.results.values()))]:
            for arg in args:
                self.users[arg].append(user)
        self.batch, self.rows = body("Shape", "x", start=1, end=2), body("Shape", "x", end=2)
        self.outside: Emitter = Emitter(body, lambda node: self._leaf(self.outside, node))
        self.inside: Emitter = Emitter(self.loop, self._within, lambda node: node not in self.carried)

    def outputs(self, reverse: bool) -> dict[str, str]:
        """Each output as `[T, B, width]`, and each last state as `[B, width]`."""
        order = sorted(self.results, key=lambda buffer: not is_carry(buffer))
        for node in self.merged:  # first, since a product may take in the sums that follow it
            if node in self.carried:
                self.inside(node)
        new = [self._joined(self.inside, self.results[buffer], self.batch) for buffer in order]
        if not self.scanned:  # a Scan takes its length from an input
            self._sliced("x")
        found = self.body.several(
            "Scan",
            len(order),
            *map(self.read, self.old),
            *self.scanned,
            body=self.loop.graph(self.types, new),
            num_scan_inputs=len(self.scanned),
            scan_input_directions=[int(reverse)] * len(self.scanned),
            scan_output_directions=[int(reverse)] * (len(order) - len(self.old)),
        )
        return {buffer.name: value for buffer, value in zip(order, found, strict=True)}

    def _sliced(self, sequence: str, boolean: bool = False) -> str:
        name = self.scanned.setdefault(sequence, self.loop.name())
        self.types[name] = TensorProto.BOOL if boolean else self.body.type
        return name

    def _within(self, node: Node) -> str:
        if node in self.carried:
            return self._leaf(self.inside, node)
        return self._sliced(self.outside(node), node.boolean) if node in self.timed else self.outside(node)

    def _leaf(self, emit: Emitter, node: Node) -> str:
        if node.op in REDUCTIONS:
            return emit.body(REDUCE_OPS[node.op], emit(node.args[0]), [-1])
        if node.op == "size":
            return self.body.constant(float(node.attr))
        if node.op == "input":
            buffer, start, width = node.attr
            return _columns(emit.body, self.old.get(buffer) or self.read(buffer), start, width, buffer.width)
        return self._product(emit, self.merged[node])[node]

    def _product(self, emit: Emitter, product: Merged) -> dict[Node, str]:
        """The value of each member. A runtime pays for each node of each step, so the loop gets few."""
        own, members, is_inside = emit.body, product.members, emit is self.inside
        operands = [
            self._joined(emit, v, self.batch if is_inside and v[1:] else None) for v, _ in product.terms
        ]
        terms = (own("MatMul", x, self._matrix(w)) for x, (_, w) in zip(operands, product.terms, strict=True))
        whole, widths = reduce(partial(own, "Add"), terms), [*map(length, members)]
        if len(members) == 1 or sum(widths) != product.width:
            values = {n: _columns(own, whole, at, length(n), product.width) for n, at in members.items()}
        else:
            addends = {node: found for node in members if is_inside and (found := self._addend(node))}
            if takes_sums := len(addends) == len(members):  # such as the input's share of each gate
                vector = tuple(Piece(other, length(node)) for node, (_, other) in addends.items())
                is_timed = any(piece.node in self.timed for piece in vector)
                added = self._joined(self.outside, vector, None)
                whole = own("Add", whole, self._sliced(added) if is_timed else added)
            values = dict(
                zip(members, own.several("Split", len(members), whole, widths, axis=-1), strict=True)
            )
            if takes_sums:
                emit.values |= {total: values[node] for node, (total, _) in addends.items()}
        emit.values |= values
        return values

    def _addend(self, member: Node) -> tuple[Node, Node] | None:
        """If its only use is a sum with a value from outside the loop: the sum, and that value."""
        total, *others = self.users[member]
        if others or total is None or total.op != "add":
            return None
        other = total.args[total.args[0] is member]
        return None if other in self.carried else (total, other)

    def _joined(self, emit: Emitter, vector: Vector, lead: str | None) -> str:
        """With the axes `lead`, or with those that its pieces have in common."""
        parts = [emit(node) for node, _ in vector]
        if lead is None and len(vector) == 1 and length(vector[0].node) == vector[0].width > 1:
            return parts[0]
        lead = lead or (self.rows if any(node in self.timed for node, _ in vector) else self.batch)
        for at, (node, width) in enumerate(vector):
            has_lead = node in (self.carried if emit is self.inside else self.timed)
            if not (has_lead and length(node) == width):
                parts[at] = emit.body("Expand", parts[at], self.body("Concat", lead, [width], axis=0))
        return emit.body("Concat", *parts, axis=-1) if len(parts) > 1 else parts[0]

    def _matrix(self, block: Block) -> str:
        body, turned = self.body, block.across != 1
        name, start, rows, width, pitch, _ = block.T if turned else block
        matrix, shape = self.weight(name)
        if start or width != pitch or [rows, width] != [*shape]:
            flat = body("Pad", body("Reshape", matrix, [-1]), [0, pitch - width])
            matrix = body("Reshape", body("Slice", flat, [start], [start + rows * pitch]), [rows, pitch])
            matrix = _columns(body, matrix, 0, width, pitch)
        return body("Transpose", matrix, perm=[1, 0]) if turned else matrix


def _columns(body: Body, value: str, start: int, width: int, whole: int) -> str:
    return value if width == whole else body("Slice", value, [start], [start + width], [-1])
