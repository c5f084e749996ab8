"""The IR: scalar operations, each of which knows the axes along which its value varies.

Axes are `N` (samples), `C` (a group's channels) and `S` (positions) in a norm, `H` (hidden units) in a cell,
and `P` (output positions) and `K` (taps) in a convolution. Short static axes, as of the gates, are unrolled.

Besides the pointwise operations and the reductions there are these leaves:

    const   attr is a float or a bool
    input   attr is a `Ref`
    size    attr is an axis: its length
    index   the position along `K`
    tap     attr is a position along `K`: the one argument, an input, read there

A norm's schedule adds one more, which no trace holds:

    centre  attr is a set of axes: a value near the mean of the one argument along them, as the kernel picks
"""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

# `max` and `min` propagate NaN, and `round` takes ties to even, as in PyTorch.
POINTWISE = (
    *("neg", "abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"),
    *("sin", "cos", "atan", "floor", "round", "add", "sub", "mul", "div", "pow", "max", "min"),
    *("lt", "le", "eq", "ne", "and", "or", "not", "where"),
)
REDUCTIONS = ("sum", "amax", "amin")  # attr is the set of axes reduced away

_BOOLEAN = {"lt", "le", "eq", "ne", "and", "or", "not"}
_COMMUTATIVE = {"add", "mul", "eq", "ne", "and", "or"}
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("neg", "add", "sub", "mul", "lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.not_},
}


class Role(StrEnum):
    OPERAND = "operand"  # a tensor or a number that the layer passes, or an output
    OPTION = "option"  # a float option of the formula
    GRADIENT = "grad"  # what arrives at the output of this name
    SAVED = "saved"  # what the forward keeps for the backward


class Ref(NamedTuple):
    """One entry of a named value; `at` counts through its static axes in row-major order."""

    name: str
    at: int = 0
    role: Role = Role.OPERAND

    def __repr__(self) -> str:
        # Part of a trace's digest, by which exported programs name their maths.
        name = self.name if self.role is Role.OPERAND else f"{self.role}.{self.name}"
        return f"Ref(name={name!r}, at={self.at})"


def gradient(name: str) -> Ref:
    return Ref(name, 0, Role.GRADIENT)


def option(name: str) -> Ref:
    return Ref(name, 0, Role.OPTION)


def saved(name: str, at: int = 0) -> Ref:
    return Ref(name, at, Role.SAVED)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One value. A graph holds each expression once, so identity is equality."""

    id: int
    op: str
    args: tuple[Node, ...]
    attr: Any
    axes: frozenset[str]
    boolean: bool

    def holds(self, value: float) -> bool:
        """Whether this is the constant `value`."""
        return self.op == "const" and bool(self.attr == value)

    def __repr__(self) -> str:
        attr = "".join(sorted(self.attr)) if self.op in REDUCTIONS else self.attr
        return f"v{self.id}={self.op}[{attr}]({', '.join(f'v{arg.id}' for arg in self.args)})"


class Graph:
    """Makes nodes, sharing equal ones and dropping operations that change nothing."""

    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self.sizes = dict(sizes or {})  # the axes whose length is fixed
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._ids = itertools.count()

    def _make(self, op: str, args: tuple[Node, ...], attr: Any, axes: Iterable[str], boolean: bool) -> Node:
        key = (op, args, repr(attr) if op == "const" else attr)  # 0.0, -0.0 and False compare equal
        # One atomic step, since two threads may schedule the same trace.
        return self._nodes.get(key) or self._nodes.setdefault(
            key, Node(next(self._ids), op, args, attr, frozenset(axes), boolean)
        )

    def const(self, value: float) -> Node:
        boolean = isinstance(value, bool)
        return self._make("const", (), value if boolean else float(value), (), boolean)

    def input(self, ref: Ref, axes: Iterable[str] = ()) -> Node:
        return self._make("input", (), ref, axes, False)

    def size(self, axes: Iterable[str]) -> Node:
        """The number of elements along all of `axes`."""
        total = self.const(1)
        for axis in sorted(axes):
            fixed = self.sizes.get(axis)
            total = self("mul", total, fixed or self._make("size", (), axis, (), False))
        return total

    def index(self) -> Node:
        return self._make("index", (), None, "K", False)

    def tap(self, node: Node, at: int) -> Node:
        """`node` at one position along `K`."""
        done: dict[Node, Node] = {}
        for part in walk([node], stop=lambda part: "K" not in part.axes):
            if "K" not in part.axes:
                done[part] = part
            elif part.op == "input":
                done[part] = self._make("tap", (part,), at, part.axes - {"K"}, False)
            else:
                done[part] = self.const(at) if part.op == "index" else self.rebuild(part, done)
        return done[node]

    def reduce(self, op: str, node: Node, axes: Iterable[str]) -> Node:
        node, axes = self.number(node), frozenset(axes)
        varying = axes & node.axes
        if varying:
            node = self._make(op, (node,), varying, node.axes - varying, False)
        return self("mul", node, self.size(axes - varying)) if op == "sum" and not node.holds(0) else node

    def total(self, node: Node, axes: Iterable[str], kept: Iterable[str] = ()) -> Node:
        """A sum that a sweep really takes, even of a constant, with a value for each place along `kept`."""
        return self._make("sum", (self.number(node),), frozenset(axes), kept, False)

    def centre(self, node: Node, axes: frozenset[str]) -> Node:
        return self._make("centre", (node,), axes, node.axes - axes, False)

    def number(self, value: Node | float) -> Node:
        node = value if isinstance(value, Node) else self.const(value)
        return self("where", node, 1.0, 0.0) if node.boolean else node

    def truth(self, value: Node | float) -> Node:
        node = value if isinstance(value, Node) else self.const(value)
        return node if node.boolean else self("ne", node, 0.0)

    def __call__(self, op: str, *values: Node | float) -> Node:
        """A pointwise operation. Arguments are converted between numbers and truth values as it needs."""
        truths = len(values) if op in ("and", "or", "not") else int(op == "where")
        args = (*map(self.truth, values[:truths]), *map(self.number, values[truths:]))
        if op in _COMMUTATIVE:
            args = tuple(sorted(args, key=lambda arg: (arg.op == "const", arg.id)))
        axes = [axis for arg in args for axis in arg.axes]
        return self._simplified(op, args) or self._make(op, args, None, axes, op in _BOOLEAN)

    def _simplified(self, op: str, args: tuple[Node, ...]) -> Node | None:
        first, last = args[0], args[-1]
        if op in _ON_CONSTANTS and all(arg.op == "const" for arg in args):
            return self.const(_ON_CONSTANTS[op](*(arg.attr for arg in args)))
        if (op in ("add", "sub", "or") and last.holds(0)) or (op in ("mul", "div", "and") and last.holds(1)):
            return first
        if op in ("neg", "not") and first.op == op:
            return first.args[0]
        if op == "where" and (first.op == "const" or args[1] is last):
            return last if first.holds(0) else args[1]
        if op == "ne" and last.holds(0) and first.op == "where" and first.args[1].holds(1):
            return first.args[0] if first.args[2].holds(0) else None
        return None

    def rebuild(self, node: Node, changed: Mapping[Node, Node]) -> Node:
        """`node` over the arguments that `changed` gives for its own."""
        args = [changed.get(arg, arg) for arg in node.args]
        if node.op in REDUCTIONS:
            return self.reduce(node.op, args[0], node.attr)
        if node.op == "centre":
            return self.centre(args[0], node.attr)
        return self(node.op, *args) if node.op in POINTWISE else node


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | Container[Node] = ()) -> list[Node]:
    """All that `roots` depend on, arguments first. Nodes at which it stops are included."""
    stops = stop if callable(stop) else stop.__contains__
    seen: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            seen[node] = None
        elif node not in seen:
            stack.append((node, True))
            if not stops(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return list(seen)


@dataclass(frozen=True, eq=False)
class Trace:
    """A formula in one mode, forward and backward.

    `outputs` are `y`, a norm's tracked buffers by name, and a cell's new states by name. `grads` holds
    the gradient of each operand that autograd reaches. A convolution's are per tap and position for
    `x`, and summed over `P` for the rest; a cell's are for one sample and step.
    """

    graph: Graph
    outputs: Mapping[Ref, Node]
    grads: Mapping[Ref, Node]

    @cached_property
    def inputs(self) -> dict[Ref, Node]:
        """The inputs that the maths reads, in either direction."""
        nodes = walk([*self.outputs.values(), *self.grads.values()])
        return dict(sorted((node.attr, node) for node in nodes if node.op == "input"))

    @cached_property
    def digest(self) -> str:
        """Equal for equal maths, in any process."""
        roots = [*self.outputs.items(), *self.grads.items()]
        text = repr([walk(node for _, node in roots), roots, self.graph.sizes])
        return hashlib.sha256(text.encode()).hexdigest()
