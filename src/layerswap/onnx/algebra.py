"""What the IR shows about a formula's form, which decides where a standard op can stand for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from layerswap.ir import POINTWISE, Graph, Node, Ref, Role, Trace, walk


def forward_of(trace: Trace, names: Iterable[str]) -> tuple[Graph, dict[str, Node]]:
    """The outputs called `names`, in a graph of their own, to which nodes can be added freely."""
    graph = Graph(trace.graph.sizes)
    roots = {name: trace.outputs[Ref(name)] for name in names if Ref(name) in trace.outputs}
    done: dict[Node, Node] = {}
    for node in walk(roots.values()):
        if node.op == "const":
            done[node] = graph.const(node.attr)
        elif node.op == "input":
            done[node] = graph.input(node.attr, node.axes)
        elif node.op == "size":
            done[node] = graph.size(node.attr)
        elif node.op == "index":
            done[node] = graph.index()
        elif node.op == "tap":
            done[node] = graph.tap(done[node.args[0]], node.attr)
        else:
            done[node] = graph.rebuild(node, done)
    return graph, {name: done[node] for name, node in roots.items()}


def reached(roots: Iterable[Node], source: Callable[[Node], bool], *, pointwise: bool = False) -> set[Node]:
    """The nodes that depend on a `source`; with `pointwise`, only those that so have its whole shape."""
    found: set[Node] = set()
    for node in walk(roots):
        passes = node.op in POINTWISE or not pointwise
        if source(node) or (passes and not found.isdisjoint(node.args)):
            found.add(node)
    return found


def is_input(*names: str) -> Callable[[Node], bool]:
    return lambda node: node.op == "input" and node.attr.role is Role.OPERAND and node.attr.name in names


def linear(graph: Graph, root: Node, varies: Callable[[Node], bool]) -> tuple[dict[Node, Node], Node]:
    """`root` as Σ coefficient · term + offset, where only the terms vary: the coefficients, and the offset.

    Products of two terms are never multiplied out, so a variance stays as it was written.
    """

    def opens(node: Node) -> bool:
        moving = [varies(arg) for arg in node.args]
        scaled = (node.op == "mul" and not all(moving)) or (node.op == "div" and not moving[1])
        return varies(node) and (scaled or node.op in ("add", "sub", "neg"))

    one = graph.const(1)  # the term whose coefficient is the offset
    forms: dict[Node, dict[Node, Node]] = {}
    for node in walk([root], stop=lambda node: not opens(node)):
        if not opens(node):
            form = {node: one} if varies(node) else {one: node}
        elif node.op in ("add", "sub"):
            form = dict(forms[node.args[0]])
            for term, factor in forms[node.args[1]].items():
                form[term] = graph(node.op, form.get(term, 0.0), factor)
        else:
            moving, *others = sorted(node.args, key=lambda arg: not varies(arg))
            form = {term: graph(node.op, factor, *others) for term, factor in forms[moving].items()}
        forms[node] = form
    offset = forms[root].pop(one, graph.const(0))
    return forms[root], offset
