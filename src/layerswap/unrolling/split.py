"""Cut a step with a matrix state into the part that touches the matrix, and the work on vectors around it.

Projections of the input need no state, and a norm or a projection of the output feeds none. They run before
and after the loop, as the user's own torch calls on the rows of all steps at once.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from layerswap.unrolling.captured import Captured, Example, ancestors, has_own_backward

_IN_PLACE = [
    getattr(operator, name) for name in ("iadd", "isub", "imul", "itruediv", "ipow", "imatmul", "setitem")
]


class Parts(NamedTuple):
    """Each graph takes its own inputs, then the tensors that the step reads."""

    before: fx.GraphModule  # from the xs, to the core's xs and then more of what `after` takes
    core: Captured
    after: fx.GraphModule  # from the core's ys and that more, to the step's ys
    xs: Sequence[Example]  # the core's
    before_dtypes: Sequence[torch.dtype]


def split(graph: Captured, states: int) -> Parts | None:
    """`graph` has been surveyed. None if there is no such cut."""
    cut = _Cut(graph, states)
    if graph.leaves_autocast or any(map(_has_effect, graph.module.graph.nodes)):
        return None
    core = cut.core()
    inside = cut.following({*core, *cut.old})
    before, after = {*cut.xs, *cut.calls} - inside, inside - core - {*cut.old}
    into, out = cut.crossing(before, core, cut.new), cut.crossing({*core, *cut.old}, after, cut.ys)
    past = cut.crossing(before, after, cut.ys)
    if not (into and out and all(map(cut.has_rows, past))):
        return None
    middle = cut.part([*into, *cut.old], [*out, *cut.new])
    return Parts(
        cut.part(cut.xs, [*into, *past]),
        Captured(middle, len(into) + states, _dtypes([*out, *cut.new]), False),
        cut.part([*out, *past], cut.ys),
        [*map(_example, into)],
        _dtypes([*into, *past]),
    )


class _Cut:
    def __init__(self, graph: Captured, states: int) -> None:
        self.module, (*self.nodes, last) = graph.module, graph.module.graph.nodes
        inputs, results = graph.module.graph.find_nodes(op="placeholder"), last.args[0]
        self.xs, self.old = inputs[: graph.given - states], inputs[graph.given - states : graph.given]
        self.read, self.ys, self.new = inputs[graph.given :], results[:-states], results[-states:]
        self.batch = _example(self.new[0]).shape[0]
        # Each part can ask its own input for the batch size.
        self.lengths = {node for node in self.nodes if _example(node) == Example((self.batch,))}
        self.numbers = {node for node in self.nodes if _is_number(_example(node))}
        needed = ancestors(results, self.arguments)  # which leaves out the nodes that only ask for sizes
        self.nodes = [node for node in self.nodes if node in needed or node in inputs]
        batched = self.following({node for node in self.nodes if self.elements(node)})
        self.calls = {node for node in batched if node.op != "placeholder"}

    def arguments(self, node: fx.Node) -> list[fx.Node]:
        return [] if node in self.lengths or node in self.numbers else node.all_input_nodes

    def following(self, sources: Collection[fx.Node]) -> set[fx.Node]:
        """They, and all that depends on them."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(self.arguments(node)):
                found.add(node)
        return found

    def elements(self, node: fx.Node) -> int:
        """For each sample. It is 0 for what has no batch axis."""
        shape, dtype = _example(node)
        if dtype is None or all(isinstance(size, int) for size in shape):
            return 0
        factors = (factor for size in shape for factor in str(size).split("*"))  # as in "4*s0"
        return math.prod(int(factor) for factor in factors if factor.isdigit())

    def has_rows(self, node: fx.Node) -> bool:
        return _example(node).dtype is not None and _example(node).shape[:1] == (self.batch,)

    def core(self) -> set[fx.Node]:
        """The calls that touch a tensor as large as the state, and the least that must go with them."""
        matrix = max(map(self.elements, self.new))
        core = {
            node
            for node in self.calls
            if has_own_backward(node) or max(map(self.elements, (node, *self.arguments(node)))) >= matrix
        }
        while True:
            more = self.following({*core, *self.old}) & ancestors([*core, *self.new], self.arguments)
            # What crosses into the loop or out of it has a row for each sample.
            for node in self.calls:
                for arg in self.arguments(node):
                    if (node in core or arg in core) and not self.has_rows(arg):
                        more |= {node, arg}
            if (more & self.calls) <= core:
                return core
            core |= more & self.calls

    def crossing(
        self, source: Collection[fx.Node], users: Collection[fx.Node], results: Sequence[fx.Node]
    ) -> list[fx.Node]:
        used = {*results, *(arg for node in users for arg in self.arguments(node))}
        return [node for node in self.nodes if node in source and node in used]

    def part(self, given: Sequence[fx.Node], wanted: Sequence[fx.Node]) -> fx.GraphModule:
        graph = fx.Graph()
        copies: dict[fx.Node, Any] = {
            node: graph.placeholder(f"input{at}") for at, node in enumerate([*given, *self.read])
        }
        copies |= dict.fromkeys(self.lengths, graph.call_method("size", (copies[given[0]], 0)))
        copies |= {node: _example(node).shape[0] for node in self.numbers}
        needed = set(wanted)
        for node in reversed(self.nodes):
            needed.update(node.all_input_nodes if node in needed and node not in copies else ())
        for node in self.nodes:
            if node in needed and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in wanted])
        return fx.GraphModule(self.module, graph)


def _example(node: fx.Node) -> Example:
    return node.meta.get("example") or Example(())


def _is_number(example: Example) -> bool:
    return example.dtype is None and len(example.shape) == 1 and isinstance(example.shape[0], int)


def _dtypes(nodes: Sequence[fx.Node]) -> list[Any]:
    return [_example(node).dtype for node in nodes]


def _has_effect(node: fx.Node) -> bool:
    """Such a node would lose its place in the order."""
    if not node.op.startswith("call") or node.target in (operator.and_, operator.or_, operator.not_):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    named = dict(node.kwargs)
    if inspect.isfunction(node.target):
        named |= dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    writes = name.endswith("_") or node.target in _IN_PLACE or named.get("inplace") or "out" in named
    return bool(writes) or name.startswith(("_set", "_hooked")) or name == "grad"
