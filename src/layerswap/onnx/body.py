"""The body of an ONNX function under construction, and the table from IR operations to standard ops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from layerswap.ir import POINTWISE, Node, walk

OPSET = 20
END = np.iinfo(np.int64).max  # a slice's open end
TYPES = {
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
REDUCE_OPS = {"sum": "ReduceSum", "amax": "ReduceMax", "amin": "ReduceMin"}

# A value's name, or a constant: a float in the dtype of the maths, or ints as int64.
Operand = str | float | Sequence[int] | Sequence[float]


class Passed(NamedTuple):
    """An attribute whose value is that of the calling node's attribute `name`."""

    name: str
    type: Any


class Body:
    """Collects nodes. Their names start with `_`, so that they cannot meet those of a formula's tensors."""

    def __init__(self, dtype: torch.dtype, outer: Body | None = None) -> None:
        self.dtype = dtype
        self.type = TYPES[dtype]
        self.nodes: list[NodeProto] = []
        self._root: Body = outer._root if outer else self
        self._numbers = itertools.count()
        self._constants: dict[str, str] = {}

    def name(self) -> str:
        return f"_{next(self._root._numbers)}"

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        node = helper.make_node(op, names, [self.name() for _ in range(count)])
        for key, value in attributes.items():
            if isinstance(value, Passed):
                node.attribute.append(AttributeProto(name=key, ref_attr_name=value.name, type=value.type))
            else:
                node.attribute.append(helper.make_attribute(key, value))
        self.nodes.append(node)
        return list(node.output)

    def constant(self, value: float | Sequence[float]) -> str:
        root = self._root
        if repr(value) not in root._constants:
            array = np.array(value)
            if array.dtype.kind == "f":
                array = array.astype(helper.tensor_dtype_to_np_dtype(self.type))
            root._constants[repr(value)] = root("Constant", value=numpy_helper.from_array(array))
        return root._constants[repr(value)]

    def number(self, value: str) -> str:
        """`value` in the dtype of the maths."""
        return self("Cast", value, to=self.type)

    def graph(self, inputs: Mapping[str, int], outputs: Sequence[str]) -> GraphProto:
        """These nodes as a subgraph, whose `inputs` have the given element types."""
        unused = {name for node in self.nodes for name in node.output}
        results = []
        for name in outputs:  # each must be a distinct value that the subgraph itself computes
            results.append(name if name in unused else self("Identity", name))
            unused.discard(name)
        return helper.make_graph(
            self.nodes,
            self.name(),
            [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()],
            [helper.make_tensor_value_info(name, self.type, None) for name in results],
        )


class Emitter:
    """Emits IR into a body, each node once. `leaf` emits what is not pointwise, or what `claims` picks."""

    def __init__(
        self, body: Body, leaf: Callable[[Node], str], claims: Callable[[Node], bool] = lambda node: False
    ) -> None:
        self.body, self._leaf, self._claims = body, leaf, claims
        self.values: dict[Node, str] = {}

    def __call__(self, root: Node) -> str:
        for node in walk([root], stop=lambda node: node in self.values or self._is_leaf(node)):
            if node in self.values:
                continue
            if node.op == "const":
                self.values[node] = self.body.constant(node.attr)
            else:
                self.values[node] = self._leaf(node) if self._is_leaf(node) else self._pointwise(node)
        return self.values[root]

    def _is_leaf(self, node: Node) -> bool:
        return node.op not in POINTWISE or self._claims(node)

    def _pointwise(self, node: Node) -> str:
        body, args = self.body, [self.values[arg] for arg in node.args]
        if node.op in ("max", "min") and node.args[1].op == "const":
            # Runtimes fuse Relu and Clip into the op before them, but not Max and Min.
            if node.op == "min":
                return body("Clip", args[0], -math.inf, args[1])
            return body("Relu", args[0]) if node.args[1].holds(0) else body("Clip", *args, math.inf)
        return _COMPOSED[node.op](body, *args) if node.op in _COMPOSED else body(_DIRECT[node.op], *args)


def _expm1(b: Body, x: str) -> str:
    half = b("Tanh", b("Mul", x, 0.5))
    near = b("Div", b("Add", half, half), b("Sub", 1.0, half))
    return b("Where", b("Less", b("Abs", x), 0.5), near, b("Sub", b("Exp", x), 1.0))


def _log1p(b: Body, x: str) -> str:
    # The log of the rounded sum, plus what the rounding lost, which matters only near zero.
    near = b("Clip", x, -0.5, 1.0)
    lost = b("Sub", near, b("Sub", b("Add", near, 1.0), 1.0))
    return b("Add", b("Log", b("Add", x, 1.0)), lost)


_COMPOSED: dict[str, Callable[..., str]] = {
    "rsqrt": lambda b, x: b("Div", 1.0, b("Sqrt", x)),
    "ne": lambda b, x, y: b("Not", b("Equal", x, y)),
    "expm1": _expm1,
    "log1p": _log1p,
}
_DIRECT = {op: op.capitalize() for op in POINTWISE} | {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
