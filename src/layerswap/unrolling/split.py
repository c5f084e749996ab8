"""Cut a step with a matrix state into the part that touches the matrix, and the work on vectors around it.

Projections of the input need no state, and a norm or a projection of the output feeds none. They run before
and after the loop, as the user's own torch calls on the rows of all steps at once.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from layerswap.unrolling.captured import Captured, Example, ancestors, has_own_backward

_IN_PLACE = {
    operator.iadd,
    operator.isub,
    operator.imul,
    operator.itruediv,
    operator.ipow,
    operator.imatmul,
    operator.setitem,
}


class Parts(NamedTuple):
    """Each graph takes its own inputs, then the tensors that the step reads."""

    before: fx.GraphModule  # from the xs, to the core's xs and then more of what `after` takes
    core: Captured
    after: fx.GraphModule  # from the core's ys and that more, to the step's ys
    xs: Sequence[Example]  # the core's
    before_dtypes: Sequence[torch.dtype]


def split(graph: Captured, states: int) -> Parts | None:
    """None if there is no such cut."""
    *nodes, last = graph.module.graph.nodes
    inputs = [node for node in nodes if node.op == "placeholder"]
    xs, old, read = (
        inputs[: graph.given - states],
        inputs[graph.given - states : graph.given],
        inputs[graph.given :],
    )
    results: Any = last.args[0]
    ys, new = results[:-states], results[-states:]
    batch = _example(new[0]).shape[0]
    if graph.leaves_autocast or isinstance(batch, int) or any(map(_has_effect, nodes)):
        return None
    lengths = {node for node in nodes if node.meta.get("example") == Example((batch,))}

    def elements(node: fx.Node) -> int:
        sizes = _example(node).shape if node not in lengths else ()
        return math.prod(1 if size == batch else _per_sample(size) for size in sizes) * any(
            isinstance(s, str) for s in sizes
        )

    def starts_with_batch(node: fx.Node) -> bool:
        return _example(node).dtype is not None and _example(node).shape[:1] == (batch,)

    def arguments(node: fx.Node) -> list[fx.Node]:
        return [] if node in lengths else node.all_input_nodes

    matrix, batched, stateful = max(map(elements, new)), set[fx.Node](), set(old)
    for node in nodes:
        batched |= {node} if elements(node) or not batched.isdisjoint(arguments(node)) else set()
        stateful |= {node} if not stateful.isdisjoint(arguments(node)) else set()
    calls = [node for node in nodes if node in batched and node.op != "placeholder"]
    core = {
        node
        for node in calls
        if has_own_backward(node) or max(map(elements, (node, *arguments(node)))) >= matrix
    }
    core |= {node for node in ancestors(new) if node in stateful and node in calls}
    while True:
        inside = {*core, *old}
        for node in calls:  # what follows the core
            inside |= {node} if not inside.isdisjoint(arguments(node)) else set()
        more = (inside & ancestors([*core, *new])) - {*old}
        # What crosses into the loop or out of it has a row for each sample.
        more |= {
            arg for node in core for arg in arguments(node) if arg in calls and not starts_with_batch(arg)
        }
        more |= {
            node
            for node in calls
            if any(arg in core and not starts_with_batch(arg) for arg in arguments(node))
        }
        if more <= core:
            break
        core |= more
    after = inside - core - {*old}
    before = {*xs, *calls} - inside

    def crossing(
        source: Collection[fx.Node], users: Collection[fx.Node], also: Sequence[fx.Node]
    ) -> list[fx.Node]:
        used = {*also, *(arg for node in users for arg in arguments(node))}
        return [node for node in nodes if node in source and node in used]

    into, out = crossing(before, core, new), crossing({*core, *old}, after, ys)
    past = crossing(before, after, ys)
    if not (into and out) or not all(map(starts_with_batch, past)):
        return None

    def part(given: Sequence[fx.Node], wanted: Sequence[fx.Node]) -> fx.GraphModule:
        new_graph = fx.Graph()
        copies = {node: new_graph.placeholder(f"input{at}") for at, node in enumerate([*given, *read])}
        first = next(copies[node] for node in given if node in xs or node in old or starts_with_batch(node))
        copies |= dict.fromkeys(lengths, new_graph.call_method("size", (first, 0)))
        needed = set(wanted)
        for node in reversed(nodes):
            needed.update(node.all_input_nodes if node in needed and node not in copies else ())
        for node in nodes:
            if node in needed and node not in copies:
                copies[node] = new_graph.node_copy(node, copies.__getitem__)
        new_graph.output([copies[node] for node in wanted])
        return fx.GraphModule(graph.module, new_graph)

    dtypes: Any = [_example(node).dtype for node in (*out, *new, *into, *past)]
    middle = Captured(
        part([*into, *old], [*out, *new]), len(into) + states, dtypes[: len(out) + states], False
    )
    return Parts(
        part(xs, [*into, *past]),
        middle,
        part([*out, *past], ys),
        [*map(_example, into)],
        dtypes[len(out) + states :],
    )


def _example(node: fx.Node) -> Example:
    return node.meta.get("example") or Example(())


def _per_sample(size: int | str) -> int:
    """Such as 4 for "4*s0"."""
    return (
        size
        if isinstance(size, int)
        else math.prod(int(factor) for factor in size.split("*") if factor.isdigit())
    )


def _has_effect(node: fx.Node) -> bool:
    """Such a node would lose its place in the order."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    switches = name.endswith("_") or name.startswith(("_set", "_hooked")) or name == "grad"
    return node.op.startswith("call") and bool(
        switches or node.kwargs.get("inplace") or "out" in node.kwargs or node.target in _IN_PLACE
    )
