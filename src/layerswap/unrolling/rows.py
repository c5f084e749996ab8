"""Lower a joint graph to a `Step` of vectors and their products with shared weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from layerswap.engine.step import (
    Block,
    Buffer,
    OuterSum,
    Per,
    Piece,
    Step,
    Term,
    Use,
    Vector,
    width_of,
)
from layerswap.ir import Node, walk
from layerswap.trace.arrays import Unsupported
from layerswap.trace.pointwise import INTEGER_RULES
from layerswap.unrolling.batch import (
    BATCH_AS_NUMBER,
    MIXES,
    batch_axis,
    shape_of,
)
from layerswap.unrolling.elements import PAIRWISE, Codes, Elements
from layerswap.unrolling.joint import Joint, Leaf
from layerswap.unrolling.lower import WIDE_INTEGERS, Lowered, Lowering
from layerswap.unrolling.once import Named
from layerswap.unrolling.samples import check_move, moved
from layerswap.unrolling.unbatched import MOVES, Whole, whole


class _Rows(NamedTuple):
    codes: Codes  # for a batch of one
    large: bool = False  # whether it may hold integers that a float would round


class RowLowering(Lowering):
    """A tensor with a batch axis is `_Rows`."""

    def __init__(self, dtypes: tuple[torch.dtype, torch.dtype], checks_linearity: bool) -> None:
        super().__init__(dtypes, checks_linearity)
        self.elements = Elements(self.graph)
        self.shared: dict[str, Buffer] = {}

    def run(self, joint: Joint, inputs: Sequence[Leaf], outputs: Sequence[Leaf]) -> Lowered:
        self.shared |= {leaf.name: self.buffer(Use.INPUT, leaf) for leaf in inputs if leaf.per is Per.CALL}
        results, own = self.take(joint, inputs, outputs), {leaf.name: leaf for leaf in inputs}
        if any(self.rows(node).large for node in results[: len(outputs)]):
            raise Unsupported("its output holds integers that a float may not; compute them outside the step")
        forward = {
            self.buffer(Use.INPUT, own[leaf.name])
            if leaf.per is Per.CARRY
            else self.buffer(Use.OUTPUT, leaf): self.vector(node)
            for leaf, node in zip(outputs, results, strict=False)
        }
        grads = {leaf.name: node for leaf, node in zip(joint.reached, results[len(outputs) :], strict=True)}
        backward, gradients = {}, {}
        for leaf in (leaf for leaf in outputs if leaf.per is Per.CARRY):
            nothing = (Piece(self.graph.const(0), math.prod(leaf.shape)),)
            backward[self.buffer(Use.ARRIVING, leaf)] = (
                self.vector(grads[leaf.name]) if leaf.name in grads else nothing
            )
        for leaf in joint.reached:
            if leaf.per is Per.CALL:
                gradients[leaf.name] = self.gradient(self.values[grads[leaf.name]])
            elif leaf.per is not Per.CARRY:
                backward[self.buffer(Use.GRADIENT, leaf)] = self.vector(grads[leaf.name])
        needed = self.once.plan(gradients.values())[1]
        for name in filter(self.sums.__contains__, needed):
            backward[Buffer(Use.GRADIENT, name, width_of(self.sums[name]), Per.CALL)] = self.sums[name]
        matrices = {name: self.matrices[name] for name in needed if name in self.matrices}
        return Lowered(
            Step(self.graph, forward, backward, matrices, self.real, self.narrow), self.once, gradients
        )

    def given(self, buffer: Buffer, fake: Tensor) -> _Rows:
        codes = self.elements.of(self.graph.read(buffer)).reshape(shape_of(fake))
        return _Rows(codes, fake.dtype in WIDE_INTEGERS)

    def constant(self, fill: float, fake: Tensor) -> _Rows:
        return _Rows(np.broadcast_to(self.elements.of(self.graph.const(fill))[0], shape_of(fake)))

    def rows(self, node: Any) -> _Rows:
        value = self.values[node]
        if isinstance(value, _Rows):
            return value
        if not isinstance(value, Whole):
            raise Unsupported(BATCH_AS_NUMBER)
        if value.summed:
            raise Unsupported(MIXES)
        view, dtype = value.view, node.meta["val"].dtype
        if value.fill is not None:
            return _Rows(np.broadcast_to(self.elements.of(self.graph.const(value.fill))[0], view.shape))
        size = view.untyped_storage().nbytes() // view.element_size()
        buffer = self.shared.setdefault(value.base, Buffer(Use.INPUT, value.base, size, Per.CALL))
        flat = torch.from_numpy(self.elements.of(self.graph.read(buffer)))
        large = dtype in WIDE_INTEGERS and value.base not in self.counters
        return _Rows(flat.as_strided(view.shape, view.stride(), view.storage_offset()).numpy(), large)

    def vector(self, node: fx.Node) -> Vector:
        return self.elements.vector(self.rows(node).codes)

    def over_batch(self, node: Any, name: str) -> Whole:
        fake, given = node.meta["val"], [arg.meta["val"] for arg in node.all_input_nodes]
        if name == "sum":
            codes = self.rows(node.args[0]).codes
            self.sums[key := f"sum {len(self.sums)}"] = self.elements.vector(codes)
            if codes.size == fake.numel():
                return replace(
                    whole(Named(key), fake, True),
                    value=self.once.add(Tensor.view, Named(key), shape_of(fake)),
                )
            terms = self.once.add(Tensor.view, Named(key), codes.shape)
            return whole(self.once.add(node.target, terms, *node.args[1:], **node.kwargs), fake, True)
        if name not in ("mm", "bmm") or batch_axis(node.args[0].meta["val"]) != given[0].dim() - 1:
            raise Unsupported(MIXES)
        a, b = (self.rows(arg).codes for arg in node.args)
        blocks = []
        for left, right in zip(a.reshape(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]), strict=True):
            pairs = [OuterSum(*map(self.elements.vector, pair)) for pair in zip(left.T, right, strict=True)]
            parts = []
            for pair in (pair for pair in pairs if not any(map(_is_zero, pair))):
                self.matrices[key := f"matrix {len(self.matrices)}"] = pair
                parts.append(Named(key))
            shape = (len(left), right.shape[1])
            parts = parts or [self.once.add(torch.zeros, shape, dtype=fake.dtype, device=fake.device)]
            blocks.append(parts[0] if len(parts) == 1 else self.once.add(sum, parts[1:], parts[0]))
        return whole(blocks[0] if name == "mm" else self.once.add(torch.stack, blocks), fake, True)

    def per_sample(self, node: Any, name: str) -> Any:
        fake = node.meta["val"]
        if name in MOVES:
            return self.moved(node, name)
        if name in ("mm", "bmm"):
            return _Rows(
                self.multiplied(node.args[0], node.args[1], batch_axis(fake) or 0).reshape(shape_of(fake))
            )
        if name in PAIRWISE or name == "any":
            codes, dims = self.rows(node.args[0]).codes, node.args[1]
            dims = [dim % codes.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
            if self.rows(node.args[0]).large:
                raise Unsupported("it reduces integers; convert them to floats first")
            return _Rows(
                self.elements.reduced("amax" if name == "any" else name, codes, dims).reshape(shape_of(fake))
            )
        return self.pointwise(node, name)

    def pointwise(self, node: Any, name: str) -> _Rows:
        (tensors, apply), fake = self.rule(node, name), node.meta["val"]
        integer = not fake.is_floating_point() and fake.dtype != torch.bool
        operands = [self.rows(arg) for arg in tensors]
        large = any(one.large for one in operands) and not fake.is_floating_point()
        if large and (
            len(tensors) > 1
            or any(isinstance(arg, int) and abs(arg) > 4096 for arg in node.args)
            or name in INTEGER_RULES
        ):
            raise Unsupported(
                "it computes with integers that a float may not hold; convert them to floats first"
            )

        return _Rows(
            self.elements.pointwise(apply, [one.codes for one in operands], shape_of(fake)), large and integer
        )

    def moved(self, node: Any, name: str) -> Any:
        """The same operation on the codes."""
        check_move(node, name)
        fake = node.meta["val"]
        fill = self.graph.const(node.args[2] if name == "constant_pad_nd" and len(node.args) > 2 else 0)
        results = moved(
            node,
            name,
            1,
            lambda arg: torch.from_numpy(self.rows(arg).codes.copy()),
            int(self.elements.of(fill)[0]),
        )
        large = any(
            self.rows(arg).large for arg in node.all_input_nodes if isinstance(arg.meta["val"], Tensor)
        )
        rows = [_Rows(result.numpy(), large) for result in results]
        return rows if isinstance(fake, tuple | list) else rows[0]

    def multiplied(self, a: Any, b: Any, batch_dim: int) -> Codes:
        rank = a.meta["val"].dim()
        if rank == 3 and batch_dim == 0:  # each sample has matrices of its own
            left, right = self.rows(a).codes[..., None], self.rows(b).codes[:, None]
            shape = np.broadcast_shapes(left.shape, right.shape)
            return self.elements.reduced(
                "sum", self.elements.pointwise(partial(self.graph, "mul"), [left, right], shape), [2]
            )
        turned = batch_dim == rank - 1
        codes, weights = self.rows(b if turned else a).codes, self.values[a if turned else b]
        if not isinstance(weights, Whole) or weights.summed:
            raise Unsupported(MIXES)
        view = weights.view
        if (
            not any(
                stride == 1 or size == 1
                for size, stride in zip(view.shape[-2:], view.stride()[-2:], strict=True)
            )
            or 0 in view.stride()[-2:]
        ):
            weights = whole(self.once.add(Tensor.contiguous, weights.value), view)
        views = weights.view.mT if turned else weights.view
        codes = np.swapaxes(codes, -1, -2) if turned else codes
        found = []
        for rows, view in zip(codes if rank == 3 else [codes], views if rank == 3 else [views], strict=True):
            block = _block(weights.base, view)
            for vector in map(self.elements.vector, rows):
                found.append(self.elements.of(self.product(vector, block), block.width))
        result = np.stack(found).reshape(*codes.shape[:-1], -1)
        return np.swapaxes(result, -1, -2) if turned else result

    def product(self, vector: Vector, weight: Block) -> Node:
        """One for each stretch that needs a carry or does not, as of `cat([x, h])`. Zeros are left out."""

        def kind(piece: Piece) -> bool | None:
            leaves = (node.attr.buffer for node in walk([piece.node]) if node.op == "input")
            return None if piece.node.holds(0) else any(buffer.per is Per.CARRY for buffer in leaves)

        total, start = self.graph.const(0), 0
        for carried, run in groupby(vector, kind):
            depth = width_of(pieces := tuple(run))
            if carried is not None:
                total = self.graph(
                    "add", total, self.graph.product([Term(pieces, weight.rows(start, depth))])
                )
            start += depth
        return total


def _block(name: str, view: Tensor) -> Block:
    """The stride of an axis of length 1 means nothing, so it is chosen to make the other look dense."""
    (depth, width), (down, across) = view.shape, view.stride()
    if width == 1:
        across = depth if down == 1 else 1
    elif depth == 1:
        down = width if across == 1 else 1
    return Block(name, int(view.storage_offset()), depth, width, down, across)


def _is_zero(vector: Vector) -> bool:
    return all(piece.node.holds(0) for piece in vector)
