"""A trace as text for people: under the user's names, and without loops. It is never compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from layerswap.ir.graph import REDUCTIONS, Node, Ref, Role, Trace, walk

_LONGEST = 44  # characters: a longer expression gets a line of its own
_ATOM = 3
_BINDING = {"add": 1, "sub": 1, "mul": 2, "div": 2, "neg": 2}  # all other operators are bracketed


class Dialect(NamedTuple):
    """How a back end spells things. Each string is a format."""

    ops: Mapping[str, str]
    literal: Callable[[float], str]
    comment: str
    head: str
    assignment: str
    tail: str


class _Expression(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, least: int) -> str:
        return self.text if self.binding >= least else f"({self.text})"


class Listing:
    """The backward reads the forward's values by their names, whether a kernel saves or recomputes them."""

    def __init__(self, trace: Trace, dialect: Dialect, leads: Mapping[str, Sequence[int]]) -> None:
        """`leads` holds the static shape of each operand."""
        self.trace, self.dialect, self.leads = trace, dialect, leads
        roots = [*trace.outputs.values(), *trace.grads.values()]
        self._uses = Counter([*roots, *(arg for node in walk(roots) for arg in node.args)])
        self._known: dict[Node, _Expression] = {}
        self._taken = {*leads, *(ref.name for ref in trace.inputs)}
        self._count = 0

    def functions(self, name: str) -> list[str]:
        outputs = {
            self._entry(ref, "" if ref.name == "y" else "new_"): n for ref, n in self.trace.outputs.items()
        }
        grads = {self._entry(ref, "grad_"): node for ref, node in self.trace.grads.items()}
        return [self._function(f"{name}_forward", outputs), self._function(f"{name}_backward", grads)]

    def _function(self, name: str, results: Mapping[str, Node]) -> str:
        dialect, lines = self.dialect, []
        inputs = [node.attr for node in walk(results.values()) if node.op == "input"]
        inputs.sort(key=lambda ref: (ref.role is not Role.GRADIENT, ref.name != "x", ref.name))
        for result, root in results.items():
            for node in walk([root], stop=self._known):
                if node in self._known:
                    continue
                value = self._expression(node)
                is_leaf = node.op == "tap" or not node.args
                is_long = len(value.text) > _LONGEST and node is not root
                if not is_leaf and (self._uses[node] > 1 or is_long):
                    variable = self._variable()
                    lines.append(dialect.assignment.format(variable, value.text))
                    value = _Expression(variable)
                self._known[node] = value
            lines.append(dialect.assignment.format(result, self._known[root].text))
        parameters = dict.fromkeys(_prefix(ref) + ref.name for ref in inputs)
        body = [f"    {line}" for line in lines or [dialect.comment.format("nothing gets a gradient")]]
        return "\n".join([dialect.head.format(name, ", ".join(parameters)), *body]) + dialect.tail

    def _variable(self) -> str:
        while (name := f"v{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name

    def _entry(self, ref: Ref, prefix: str) -> str:
        at, indices = ref.at, ""
        for size in reversed(self.leads.get(ref.name, ())):
            at, index = divmod(at, size)
            indices = f"[{index}]{indices}"
        return f"{prefix}{ref.name}{indices}"

    def _expression(self, node: Node) -> _Expression:
        args = [self._known[arg] for arg in node.args]
        if node.op == "const":
            text = self.dialect.literal(node.attr)
            return _Expression(text, 0 if text.startswith("-") else _ATOM)
        if node.op == "input":
            return _Expression(self._entry(node.attr, _prefix(node.attr)))
        if node.op in ("size", "index"):
            return _Expression(node.attr or "tap")
        if node.op == "tap":
            return _Expression(f"{args[0].text}[{node.attr}]")
        if node.op in REDUCTIONS:
            return _Expression(f"{node.op}_{''.join(sorted(node.attr))}({args[0].text})")
        form, texts = self.dialect.ops[node.op], [arg.text for arg in args]
        if form.endswith(")"):
            return _Expression(form.format(*texts, all=", ".join(texts)))
        # Floats do not associate, so the right operand keeps its brackets even among equals.
        binding = _BINDING.get(node.op, 0)
        least = [binding or 1, binding + 1] if len(args) == 2 else [_ATOM]
        return _Expression(form.format(*map(_Expression.within, args, least)), binding)


def _prefix(ref: Ref) -> str:
    return "" if ref.role is not Role.GRADIENT else "grad_" if ref.name == "y" else "grad_new_"
