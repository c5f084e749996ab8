"""IR to Triton text. Only op names, positions and numbers reach the source, never a name of the user's."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence

from layerswap.ir import Node, walk
from layerswap.ir.listing import Dialect
from layerswap.schedule import Pass

# Functions without `tl.` are in templates/maths.py.
OPS = {
    "neg": "-{0}",
    **{op: f"tl.{op}({{0}})" for op in ("abs", "sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos", "floor")},
    **{op: f"{op}({{0}})" for op in ("expm1", "log1p", "tanh", "sigmoid", "atan")},
    "round": "round_even({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "power({0}, {1})",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "tl.where({0}, {1}, {0})",  # the interpreter cannot take a scalar & a tile
    "or": "tl.where({0}, {0}, {1})",
    "not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
}
# Triton's own float32 division and roots are off by up to two units in the last place.
_EXACT = {"div": "exact_div({0}, {1})", "sqrt": "exact_sqrt({0})", "rsqrt": "exact_rsqrt({0})"}
_MAY_END_IN_PRODUCT = {
    "mul",
    "pow",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sigmoid",
    "erf",
    "sin",
    "cos",
    "atan",
    "tanh",
}
REDUCTION_CODES = {"sum": 0, "amax": 1, "amin": 2}  # as SUM, AMAX and AMIN in templates/maths.py

Case = tuple[Mapping[str, Sequence[Node]], Sequence[Sequence[Node]]]  # arguments and results


def literal(value: object) -> str:
    """A number, a truth value or a nested sequence of them."""
    if isinstance(value, tuple | list):
        return as_tuple(map(literal, value))
    if not isinstance(value, int | float):
        raise TypeError(f"a kernel's source cannot hold {value!r}")
    return repr(value) if math.isfinite(value) else f'float("{value}")'


DIALECT = Dialect(OPS, literal, comment="# {}", head="def {}({}):", assignment="{} = {}", tail="")


def as_tuple(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def constants(**values: object) -> str:
    """Compile-time constants of the module."""
    return "".join(f"{name} = tl.constexpr({literal(value)})\n" for name, value in values.items())


class Body:
    """Straight-line code that computes each node once, starting from the expressions in `known`."""

    def __init__(self, known: Mapping[Node, str], exact: Container[Node] = (), prefix: str = "v") -> None:
        self.lines: list[str] = []
        self._names, self._exact, self._prefix = dict(known), exact, prefix

    def value(self, root: Node) -> str:
        for node in walk([root], stop=self._names):
            if node not in self._names:
                self._names[node] = f"{self._prefix}{len(self.lines)}"
                self.lines.append(f"{self._names[node]} = {self._expression(node)}")
        return self._names[root]

    def values(self, roots: Iterable[Node]) -> str:
        return as_tuple(map(self.value, roots))

    def _expression(self, node: Node) -> str:
        if node.op == "const":
            # A bare literal would be float32 wherever no tensor gives it a type.
            return f"tl.full((), {literal(node.attr)}, {'tl.int1' if node.boolean else 'DTYPE'})"
        text = _EXACT[node.op] if node in self._exact and node.op in _EXACT else OPS[node.op]
        return text.format(*(self._names[arg] for arg in node.args))


def entries(arguments: Mapping[str, Sequence[Node]]) -> dict[Node, str]:
    """Each node as an entry of the tuple that holds it. A truth value may arrive as a number."""
    return {
        node: f"({name}[{at}] != 0)" if node.boolean else f"{name}[{at}]"
        for name, nodes in arguments.items()
        for at, node in enumerate(nodes)
    }


def define(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    return f"@triton.jit\ndef {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)


def function(
    name: str,
    arguments: Mapping[str, Sequence[Node]],
    *results: Sequence[Node],
    exact: Container[Node] = (),
) -> str:
    """A function from one tuple for each of `arguments` to one tuple for each of `results`.

    Values are of `DTYPE`, or `tl.int1` for a boolean node. A result has only the shape of what it depends on.
    """
    return define(name, arguments, _lines(arguments, results, exact))


def switch(name: str, cases: Sequence[Case], exact: Container[Node]) -> str:
    """Several functions with the same arguments as one, whose last argument picks at compile time."""
    lines = []
    for index, (arguments, results) in enumerate(cases):
        lines.append(f"{'elif' if index else 'if'} CASE == {index}:")
        lines += [f"    {line}" for line in _lines(arguments, results, exact)]
    return define(name, [*(cases[0][0] if cases else ()), "CASE: tl.constexpr"], lines or ["pass"])


def _lines(
    arguments: Mapping[str, Sequence[Node]], results: Sequence[Sequence[Node]], exact: Container[Node]
) -> list[str]:
    body = Body(entries(arguments), exact)
    returned = ", ".join([body.values(nodes) for nodes in results])
    return [*body.lines, f"return {returned}"]


def may_contract(*passes: Pass) -> bool:
    """The launch option `enable_fp_fusion`: whether a product may be fused into the sum that follows it."""
    return may_contract_with(node for each in passes for node in each.exact)


def may_contract_with(exact: Iterable[Node]) -> bool:
    return not any(_may_be_product(arg) for node in exact if node.op in ("add", "sub") for arg in node.args)


def _may_be_product(node: Node) -> bool:
    return _may_be_product(node.args[0]) if node.op == "neg" else node.op in _MAY_END_IN_PRODUCT
