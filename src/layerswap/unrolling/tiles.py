"""Lower a joint graph to a `TiledStep`, whose values have named axes.

Each operation is first described as in `einsum`, which tells which dimensions are one axis. Only when all are
known can a tensor become a node.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from layerswap.engine.step import Buffer, Per, Piece, Use
from layerswap.engine.tiled.step import Layout, Read, TiledStep, TileGraph
from layerswap.ir import Node
from layerswap.torch_private.tracing import without_dispatch_modes
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling.axes import BATCH, Axis, resolved, unify
from layerswap.unrolling.batch import BATCH_AS_NUMBER, MIXES, batch_axis, batch_multiple, shape_of
from layerswap.unrolling.captured import ancestors
from layerswap.unrolling.contractions import SQUARE, Contractions, is_square, original
from layerswap.unrolling.elements import PAIRWISE
from layerswap.unrolling.joint import Joint, Leaf
from layerswap.unrolling.lower import WIDE_INTEGERS, Lowered, Lowering, at_line_of
from layerswap.unrolling.once import Named
from layerswap.unrolling.unbatched import MOVES, Whole, whole

_WEIGHTS = "its state goes through a product with shared weights"
_LARGEST_EYE = 4096


class _Operand(NamedTuple):
    node: fx.Node
    axes: Sequence[Axis]


class _Described(NamedTuple):
    """A tensor with a batch axis. The axes that only its operands have are reduced by `reduction`."""

    axes: Sequence[Axis]
    apply: Callable[..., Node] | Buffer
    operands: Sequence[_Operand] = ()
    reduction: str = "sum"


class TileLowering(Lowering):
    graph: TileGraph

    def __init__(self, dtypes: tuple[torch.dtype, torch.dtype], checks_linearity: bool) -> None:
        super().__init__(dtypes, checks_linearity)
        self.graph = TileGraph()
        self.contractions = Contractions(self.graph)
        self.names: dict[Axis, str] = {}
        self.nodes: dict[tuple[fx.Node, Layout], Node] = {}
        self.products: dict[fx.Node, int] = {}  # the FLOPs of each, for one sample

    def run(self, joint: Joint, inputs: Sequence[Leaf], outputs: Sequence[Leaf]) -> Lowered:
        results = self.take(joint, inputs, outputs)
        leaves = [*((Use.INPUT, leaf) for leaf in inputs), *((Use.ARRIVING, leaf) for leaf in outputs)]
        given = {
            (use, leaf.name): node
            for (use, leaf), node in zip(leaves, joint.module.graph.nodes, strict=False)
        }
        own = {leaf.name: leaf for leaf in inputs}
        grads = {leaf.name: node for leaf, node in zip(joint.reached, results[len(outputs) :], strict=True)}

        # What is written, from which tensor, and in the layout of which input.
        written: list[tuple[Buffer, fx.Node | None, fx.Node]] = []
        for leaf, node in zip(outputs, results, strict=False):
            arriving = given[Use.ARRIVING, leaf.name]
            if leaf.per is Per.CARRY:
                unify(self.values[arriving].axes, self.values[given[Use.INPUT, leaf.name]].axes)
                written.append((self.buffer(Use.INPUT, own[leaf.name]), node, arriving))
                written.append((self.buffer(Use.ARRIVING, leaf), grads.get(leaf.name), arriving))
            else:
                written.append((self.buffer(Use.OUTPUT, leaf), node, arriving))
        written += [
            (self.buffer(Use.GRADIENT, leaf), grads[leaf.name], given[Use.INPUT, leaf.name])
            for leaf in joint.reached
            if leaf.per in (Per.ROW, Per.SAMPLE)
        ]
        for _, result, like in written:
            if result is not None:
                self.operand(result, self.values[like].axes)
        gradients = {
            leaf.name: self.gradient(self.values[grads[leaf.name]])
            for leaf in joint.reached
            if leaf.per is Per.CALL
        }

        layouts, passes = dict[Buffer, Layout](), (dict[Buffer, Any](), dict[Buffer, Any]())

        def write(buffer: Buffer, axes: Sequence[Axis], value: Callable[[Layout], Node]) -> None:
            if is_square(layout := self.layout(axes)):
                raise Unsupported(SQUARE)
            layouts[buffer] = layout
            passes[buffer.use in (Use.ARRIVING, Use.GRADIENT)][buffer] = (
                Piece(self.graph.number(value(layout)), buffer.width),
            )

        for buffer, result, like in written:
            write(
                buffer,
                self.values[like].axes,
                partial(self.node, result) if result else lambda _: self.graph.const(0),
            )
        for name in filter(self.sums.__contains__, self.once.plan(gradients.values())[1]):
            total = self.sums[name]
            width = math.prod(axis.size for axis in total.axes)
            write(Buffer(Use.GRADIENT, name, width, Per.CALL), total.axes, partial(self.evaluated, total))
        forward = ancestors(results[: len(outputs)])
        flops = [
            sum(n for node, n in self.products.items() if (node in forward) == is_it)
            for is_it in (True, False)
        ]
        if not any(layouts[buffer] for buffer in passes[0] if buffer.per is Per.CARRY):
            raise Unsupported("its state is one number for each sample")
        step = TiledStep(self.graph, *passes, {}, self.real, self.narrow, layouts, (flops[0], flops[1]))
        return Lowered(step, self.once, gradients)

    def given(self, buffer: Buffer, fake: Tensor) -> _Described:
        if fake.dtype in WIDE_INTEGERS:
            raise Unsupported(
                "it computes with integers that a float may not hold; convert them to floats first"
            )
        return _Described(_axes(fake), buffer)

    def constant(self, fill: float, fake: Tensor) -> _Described:
        return _Described(_axes(fake), partial(self.graph.const, fill))

    def operand(self, node: Any, axes: Sequence[Axis]) -> _Operand:
        value = self.values[node]
        if isinstance(value, _Described):
            unify(value.axes, axes)
        elif not isinstance(value, Whole):
            raise Unsupported(BATCH_AS_NUMBER)
        elif value.summed:
            raise Unsupported(MIXES)
        elif (
            node.meta["val"].dtype in WIDE_INTEGERS and value.fill is None and value.base not in self.counters
        ):
            raise Unsupported(
                "it computes with integers that a float may not hold; convert them to floats first"
            )
        return _Operand(node, axes)

    def broadcast(self, node: Any, axes: Sequence[Axis]) -> _Operand:
        shape = shape_of(node.meta["val"], BATCH) if isinstance(node.meta["val"], Tensor) else ()
        return self.operand(
            node, [axis for axis, size in zip(axes[len(axes) - len(shape) :], shape, strict=True) if size > 1]
        )

    def per_sample(self, node: Any, name: str) -> _Described:
        fake, source = node.meta["val"], node.args[name.endswith("_scatter")]
        if name == "permute":
            axes = _axes(source.meta["val"])
            return _Described([axes[dim] for dim in node.args[1]], _same, [self.operand(source, axes)])
        if name in ("mm", "bmm"):
            return self.multiplied(node)
        if name in PAIRWISE or name == "any":
            axes, dims = _axes(source.meta["val"]), node.args[1] if node.args[1:] else []
            dims = [
                dim % len(axes) for dim in ([dims] if isinstance(dims, int) else dims or range(len(axes)))
            ]
            kept = [axis for dim, axis in enumerate(axes) if dim not in dims]
            return _Described(
                kept, self.graph.number, [self.operand(source, axes)], "amax" if name == "any" else name
            )
        if name == "expand":
            return _Described(axes := _axes(fake), _same, [self.broadcast(source, axes)])
        if name == "repeat":
            own = _axes(source.meta["val"])
            padded = [*(Axis(1) for _ in node.args[1][len(own) :]), *own]
            axes = [
                axis
                for count, inner in zip(node.args[1], padded, strict=True)
                for axis in (Axis(_count(count)), inner)
            ]
            return _Described(axes, _same, [self.operand(source, own)])
        if name in MOVES:
            moves = name in ("cat", "flip", "roll", "diagonal", "constant_pad_nd", "split_with_sizes")
            if moves or math.prod(shape_of(fake, BATCH)) != math.prod(shape_of(source.meta["val"], BATCH)):
                raise Unsupported("it cuts or joins a matrix state; keep its parts as states of their own")
            return _Described(
                axes := [Axis(math.prod(shape_of(fake, BATCH)))], _same, [self.operand(source, axes)]
            )
        tensors, apply = self.rule(node, name)
        return _Described(axes := _axes(fake), apply, [self.broadcast(arg, axes) for arg in tensors])

    def multiplied(self, node: Any) -> _Described:
        a, b = (arg.meta["val"] for arg in node.args)
        if any(batch_axis(factor) is None and min(factor.shape[-2:]) > 1 for factor in (a, b)):
            raise Unsupported(_WEIGHTS)
        *lead, rows, inner = _axes(a)
        columns = _axes(b)[-1]
        self.products[node] = 2 * math.prod(shape_of(a)) * shape_of(b)[-1]
        operands = [
            self.operand(node.args[0], [*lead, rows, inner]),
            self.operand(node.args[1], [*lead, inner, columns]),
        ]
        return _Described([*lead, rows, columns], partial(self.graph, "mul"), operands)

    def over_batch(self, node: Any, name: str) -> Whole:
        if name not in ("sum", "mm", "bmm"):
            raise Unsupported(MIXES)
        self.sums[key := f"sum {len(self.sums)}"] = self.per_sample(node, name)
        fake = node.meta["val"]
        return replace(
            whole(Named(key), fake, True), value=self.once.add(Tensor.view, Named(key), shape_of(fake))
        )

    def layout(self, axes: Sequence[Axis]) -> Layout:
        """Without the batch axis, since a node is one sample's."""
        parts = [axis for axis in resolved(axes) if axis.size != BATCH]
        for axis in parts:
            if axis.size % BATCH == 0:
                raise Unsupported(MIXES)
            self.graph.sizes[self.names.setdefault(axis, f"a{len(self.names)}")] = axis.size
        return tuple(map(self.names.__getitem__, parts))

    def node(self, source: fx.Node, layout: Layout) -> Node:
        """The value of `source`, whose axes have these names. One that is there twice has a copy's."""
        if (source, layout) not in self.nodes:
            value = self.values[source]
            with at_line_of(source):
                is_whole = isinstance(value, Whole)
                self.nodes[source, layout] = (
                    self.shared(value, layout) if is_whole else self.evaluated(value, layout)
                )
        return self.nodes[source, layout]

    def evaluated(self, value: _Described, layout: Layout) -> Node:
        if isinstance(value.apply, Buffer):
            return self.graph.tile(Read(value.apply, layout))
        remaining = iter(layout)
        names = {axis: tuple(next(remaining) for _ in self.layout([axis])) for axis in value.axes}
        taken, reduced = list(layout), list[str]()
        for axis in (axis for operand in value.operands for axis in operand.axes if axis not in names):
            for name in self.layout([axis]):
                taken.append(self.contractions.copy_of(name) if name in map(original, taken) else name)
                names[axis] = (*names.get(axis, ()), taken[-1])
            reduced += names.setdefault(axis, ())
        operands = [
            self.node(source, sum(map(names.__getitem__, axes), ())) for source, axes in value.operands
        ]
        return (
            self.contractions.reduce(value.reduction, value.apply(*operands), reduced)
            if reduced
            else value.apply(*operands)
        )

    def shared(self, value: Whole, layout: Layout) -> Node:
        if value.fill is not None:
            return self.graph.const(value.fill)
        if (
            len(layout) == 2
            and is_square(layout)
            and self.is_identity(value.value.name, self.graph.sizes[layout[0]])
        ):
            return self.graph.eye(layout)
        # A view that keeps the order of its elements is read where it lies.
        lies = value.view.is_contiguous() and value.view.nbytes == value.view.untyped_storage().nbytes()
        name = value.base if lies else value.value.name
        return self.graph.tile(Read(Buffer(Use.INPUT, name, value.view.numel(), Per.CALL), layout))

    def is_identity(self, name: str, size: int) -> bool:
        order, reads = self.once.plan([name])
        if reads or size > _LARGEST_EYE:
            return False
        with without_dispatch_modes():
            (matrix,) = self.once.evaluate(order, [name], {}, torch.device("cpu"))
            return torch.equal(matrix.view(size, size), torch.eye(size, dtype=matrix.dtype, device="cpu"))


def _axes(fake: Tensor) -> list[Axis]:
    """One for each dimension."""
    return [*map(Axis, shape_of(fake, BATCH))]


def _count(repeats: Any) -> int:
    return repeats if isinstance(repeats, int) else BATCH * batch_multiple(repeats.meta["val"])


def _same(node: Node) -> Node:
    return node
