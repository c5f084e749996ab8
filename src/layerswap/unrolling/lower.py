"""What both lowerings of a joint graph share: the tensors without a batch axis, and pointwise operations."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from layerswap.engine.step import (
    Buffer,
    OuterSum,
    Per,
    Step,
    StepGraph,
    Use,
)
from layerswap.ir import Node
from layerswap.trace.arrays import Unsupported
from layerswap.trace.lower import check_types
from layerswap.trace.pointwise import INTEGER_RULES, RULES, trunc
from layerswap.trace.tracer import is_literal
from layerswap.unrolling.batch import (
    BATCH_AS_NUMBER,
    batch_axis,
    shape_of,
    varies,
)
from layerswap.unrolling.elements import PAIRWISE
from layerswap.unrolling.joint import Joint, Leaf
from layerswap.unrolling.once import Named, Once
from layerswap.unrolling.unbatched import MOVES, Whole, whole, without_batch

FILLS = {"full": 1, "full_like": 1, "scalar_tensor": 0}  # and which argument is the value
EMPTY = {"empty", "empty_permuted", "empty_strided", "empty_like"}
_CURES = {
    **dict.fromkeys(
        ("embedding", "index", "index_select", "gather"), "look values up before the loop, as one of xs"
    ),
}
WIDE_INTEGERS = (torch.int32, torch.int64)


class Lowered(NamedTuple):
    step: Step
    once: Once
    gradients: dict[str, str]  # what holds the gradient of each input that has no batch axis


def check_operations(joint: Joint) -> None:
    """Refuse what no kernel can do to a sample, whatever the size of the batch."""
    known = {*FILLS, *EMPTY, *PAIRWISE, *RULES, *INTEGER_RULES, "mm", "bmm", "any", "_to", "copy"}
    for node in joint.module.graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        name, fake = name_of(node), node.meta.get("val")
        several = isinstance(fake, tuple | list)
        sizes = getattr(fake[0] if several else fake, "shape", ())
        if any(map(varies, sizes)) and name not in MOVES and (several or name not in known):
            raise no_operation(name, node.meta.get("stack_trace"))


def name_of(node: Any) -> str:
    return str(node.target.__name__).split(".")[0].removesuffix("_copy")


def no_operation(name: str, where: str | None = None) -> Unsupported:
    cure = _CURES.get(name, "write it with others")
    return Unsupported(f"the kernels have no operation {name!r}; {cure}", where)


class Lowering(ABC):
    """A tensor without a batch axis is `Whole`. `dtypes` are those of the maths and of products."""

    def __init__(self, dtypes: tuple[torch.dtype, torch.dtype], checks_linearity: bool) -> None:
        (self.real, self.narrow), self.checks_linearity = dtypes, checks_linearity
        self.graph, self.once = StepGraph(), Once()
        self.values: dict[fx.Node, Any] = {}
        self.sums: dict[str, Any] = {}  # over all rows, by the names under which `once` reads them
        self.matrices: dict[str, OuterSum] = {}
        self.counters: set[str] = set()  # tensors of integers that a float is known to hold

    @abstractmethod
    def run(self, joint: Joint, inputs: Sequence[Leaf], outputs: Sequence[Leaf]) -> Lowered:
        """`inputs` include the noise."""

    @abstractmethod
    def given(self, buffer: Buffer, fake: Tensor) -> Any:
        """The value of an input that has a batch axis."""

    @abstractmethod
    def constant(self, fill: float, fake: Tensor) -> Any:
        """That of a tensor with a batch axis, all of whose elements are `fill`."""

    @abstractmethod
    def per_sample(self, node: Any, name: str) -> Any: ...

    @abstractmethod
    def over_batch(self, node: Any, name: str) -> Whole:
        """An operation that reduces the batch axis away."""

    def buffer(self, use: Use, leaf: Leaf) -> Buffer:
        narrow = leaf.dtype == self.narrow != self.real and (use is not Use.GRADIENT or leaf.per is Per.ROW)
        return Buffer(use, leaf.name, math.prod(leaf.shape), leaf.per, narrow)

    def take(self, joint: Joint, inputs: Sequence[Leaf], outputs: Sequence[Leaf]) -> Sequence[fx.Node]:
        """Give each node its value. Returns the outputs, then the gradients."""
        *nodes, last = joint.module.graph.nodes
        buffers = [
            *(self.buffer(Use.INPUT, leaf) for leaf in inputs),
            *(self.buffer(Use.ARRIVING, leaf) for leaf in outputs),
        ]
        for node, buffer in zip(nodes, buffers, strict=False):
            fake = node.meta["val"]
            is_whole = buffer.per is Per.CALL
            self.values[node] = whole(Named(buffer.name), fake) if is_whole else self.given(buffer, fake)
        for node in nodes[len(buffers) :]:
            with at_line_of(node):
                self.values[node] = self.lowered(node)
        return last.args[0]  # type: ignore[no-any-return]

    def gradient(self, value: Whole) -> str:
        """A sum that is a gradient as it lies needs no operation."""
        if not value.summed and value.fill != 0 and self.checks_linearity:
            raise Unsupported("its backward gives a gradient that does not depend on the one it receives")
        is_sum = value.base in self.sums or value.base in self.matrices
        whole = value.view.is_contiguous() and value.view.nbytes == value.view.untyped_storage().nbytes()
        return value.base if is_sum and whole else value.value.name

    def lowered(self, node: Any) -> Any:
        fake = node.meta.get("val")
        if isinstance(fake, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            return fake
        if node.op == "get_attr":
            if not is_literal(node):
                raise Unsupported("an autograd.Function in it uses a tensor that is not among its arguments")
            tensor = getattr(node.graph.owning_module, node.target)
            value = self.once.add(torch.tensor, tensor.tolist(), dtype=tensor.dtype, device=tensor.device)
            return whole(value, tensor, fill=tensor.item() if tensor.numel() == 1 else None)
        if node.target is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        name = name_of(node)
        first = fake[0] if isinstance(fake, tuple | list) else fake
        if any(
            not math.prod(shape_of(one))
            for one in (fake if isinstance(fake, tuple | list) else [fake])
            if one is not None
        ):
            raise Unsupported("it makes a tensor without elements")
        if name in FILLS or name in EMPTY:
            return self.filled(node, node.args[FILLS[name]] if name in FILLS else 0)
        if batch_axis(first) is not None:
            check_types(name, [arg.meta["val"] for arg in node.all_input_nodes], fake)
            return self.per_sample(node, name)
        if any(batch_axis(arg.meta["val"]) is not None for arg in node.all_input_nodes):
            return self.over_batch(node, name)
        result = without_batch(self.once, node, name, self.values, self.checks_linearity)
        if name == "arange" and isinstance(result, Whole) and max(map(abs, node.args)) < 2**24:
            self.counters.add(result.base)
        return result

    def filled(self, node: Any, fill: Any) -> Any:
        fake = node.meta["val"]
        if isinstance(fill, fx.Node):
            raise Unsupported(BATCH_AS_NUMBER)
        fill = bool(fill) if fake.dtype == torch.bool else fill if fake.is_floating_point() else int(fill)
        if batch_axis(fake) is not None:
            return self.constant(fill, fake)
        return whole(
            self.once.add(torch.full, shape_of(fake), fill, dtype=fake.dtype, device=fake.device),
            fake,
            fill=fill,
        )

    def rule(self, node: Any, name: str) -> tuple[list[fx.Node], Callable[..., Node]]:
        """A pointwise operation's tensors, and the function that makes its node from theirs."""
        graph, fake = self.graph, node.meta["val"]
        integer = not fake.is_floating_point() and fake.dtype != torch.bool
        args, kwargs, rule = node.args, node.kwargs, INTEGER_RULES.get(name) if integer else None
        if name in ("_to", "copy"):
            args, kwargs = [node.args[name == "copy"]], {}
            rule = trunc if integer else lambda _, value: value
        elif not (rule := rule or RULES.get(name)):
            raise no_operation(name)
        if fake.dtype == torch.float64 != self.real:
            raise Unsupported("it computes in torch.float64; convert the whole model instead")
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, fx.Node)]

        def apply(*nodes: Any) -> Node:
            own_args, own_kwargs = fx.map_arg(
                (args, kwargs), dict(zip(tensors, nodes, strict=True)).__getitem__
            )
            try:
                found = rule(graph, *own_args, **own_kwargs)
            except (TypeError, ValueError) as error:  # ATen has more overloads than the table knows
                raise Unsupported(f"the kernels have {name!r}, but not with these arguments") from error
            return graph.truth(found) if fake.dtype == torch.bool else graph.number(found)

        return tensors, apply


@contextmanager
def at_line_of(node: fx.Node) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        error.where = error.where or node.meta.get("stack_trace")
        raise
