"""Rewrites that save sweeps and instructions."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import reduce

from layerswap.ir.graph import Graph, Node, Role, Trace, walk

# A change in the last bit of an argument can change these by much more.
_JUMPS = {"lt", "le", "eq", "ne", "floor", "round", "amax", "amin"}
_FROM_ZERO = {"sqrt", "rsqrt", "log", "pow"}


def _rewritten(trace: Trace, change: Callable[[Node, Node], Node]) -> Trace:
    done: dict[Node, Node] = {}
    for node in walk([*trace.outputs.values(), *trace.grads.values()]):
        done[node] = change(node, trace.graph.rebuild(node, done))
    outputs = {ref: done[node] for ref, node in trace.outputs.items()}
    return Trace(trace.graph, outputs, {ref: done[node] for ref, node in trace.grads.items()})


def exact_nodes(roots: Iterable[Node]) -> set[Node]:
    """Values that must round exactly as written, with no fused multiply-add, since a jump depends on them.

    The backward of `amax` finds the winner by equality, so each sweep must compute the same bits.
    """
    nodes = walk(roots)
    feeding = [arg for node in nodes if node.op in _JUMPS for arg in node.args]
    # A difference that is exactly 0 as written, such as 1 − x / max(x), must not come out just below it.
    feeding += [node.args[0] for node in nodes if node.op in _FROM_ZERO and node.args[0].op == "sub"]
    return set(walk(feeding, stop=lambda node: node.op in ("sum", "centre", "product")))


def invert_divisors(trace: Trace, inner: str) -> Trace:
    """Multiply by a reciprocal, taken once, where the divisor is the same along `inner`."""
    graph, exact = trace.graph, exact_nodes([*trace.outputs.values(), *trace.grads.values()])

    def change(old: Node, node: Node) -> Node:
        if node.op == "div" and old not in exact and inner in node.args[0].axes - node.args[1].axes:
            return graph("mul", node.args[0], graph("div", 1.0, node.args[1]))
        return node

    return _rewritten(trace, change)


def push_sums(trace: Trace) -> Trace:
    """Move each sum in the backward as close to the data as linearity allows.

    Autograd writes Σ(a·g + b·sign(x)) with `b` itself a sum, which would take two sweeps; a·Σg + b·Σsign(x)
    takes one. In a convolution, the same step leaves all work on the weights outside the kernel. The
    formula's own sums stay as written, so a variance never becomes a difference of large numbers.
    """
    graph = trace.graph
    pushed: dict[tuple[Node, frozenset[str]], Node] = {}

    def push(node: Node, axes: frozenset[str]) -> Node:
        if node.holds(0):
            return node
        if (node, axes) not in pushed:
            outer, inner = _factor(graph, node, axes)
            # Innermost first, as autograd has them: 1 / s² overflows where d / s / s does not.
            pushed[node, axes] = reduce(
                lambda total, step: graph(step[0], total, step[1]), outer[::-1], push_into(inner, axes)
            )
        return pushed[node, axes]

    def push_into(node: Node, axes: frozenset[str]) -> Node:
        # No kernel is told the number of positions, so a term that is the same at each stays where it is.
        parts = "P" not in axes or all("P" in arg.axes or arg.holds(0) for arg in node.args[-2:])
        if node.op in ("add", "sub") and parts and _is_gradient(node):
            return graph(node.op, *(push(arg, axes) for arg in node.args))
        if node.op == "where" and parts and not node.args[0].axes & axes:
            return graph("where", node.args[0], *(push(arg, axes) for arg in node.args[1:]))
        if node.op == "sum" and axes == {"P"}:
            return graph.reduce("sum", push(node.args[0], axes), node.attr)
        if node.op == "mul" and axes == node.axes == {"P"}:
            for total, other in (node.args, node.args[::-1]):
                if total.op == "sum" and _arrives(other):
                    return graph.reduce("sum", push(graph("mul", other, total.args[0]), axes), total.attr)
        if node.op == "sum" and axes == {"N"}:
            return push(node.args[0], axes | node.attr)
        if axes == {"C"} and (term := _unsummed(graph, node)):  # or it would wait for the sweep over S
            return push(term, axes | {"S"})
        return graph.reduce("sum", node, axes)

    def change(old: Node, node: Node) -> Node:
        return push(node.args[0], node.attr) if node.op == "sum" and _is_gradient(node) else node

    return _rewritten(trace, change)


def _unsummed(graph: Graph, node: Node) -> Node | None:
    """The term whose sum over `S` is `node`, if that is linear in such sums of gradients."""
    if node.op == "sum":
        return node.args[0] if node.attr == {"S"} and _is_gradient(node) else None
    carrying = [arg for arg in node.args if _is_gradient(arg)]
    scaled = node.op in ("mul", "neg") or (node.op == "div" and carrying == [node.args[0]])
    if not (len(carrying) == 2 if node.op in ("add", "sub") else scaled and len(carrying) == 1):
        return None
    terms = {arg: term for arg in carrying if (term := _unsummed(graph, arg))}
    return graph.rebuild(node, terms) if terms.keys() == set(carrying) else None


def _is_gradient(node: Node) -> bool:
    return any(map(_arrives, walk([node])))


def _arrives(node: Node) -> bool:
    return node.op == "input" and node.attr.role is Role.GRADIENT


def is_linear(node: Node) -> bool:
    """Whether `node` is linear in the gradients that arrive, as all of autograd's own backwards are."""
    carrying: set[Node] = set()
    for part in walk([node]):
        args = [arg in carrying for arg in part.args]
        if not (any(args) or _arrives(part)):
            continue
        carrying.add(part)
        if part.op in ("add", "sub", "where"):
            linear = all(arg in carrying or is_zero(arg) for arg in part.args[-2:])
        else:
            linear = part.op in ("input", "neg", "sum") or (part.op == "mul" and not all(args))
            linear = linear or (part.op == "div" and not args[1])
        if not linear:
            return False
    return True


def _factor(graph: Graph, node: Node, axes: frozenset[str]) -> tuple[list[tuple[str, Node]], Node]:
    """The factors and divisors of `node` that are the same along `axes`, outermost first, and the rest."""
    outer, above, below = [], [], []
    queue = deque([node])
    while queue:
        part = queue.popleft()
        if not part.axes & axes:
            outer.append(("mul", part))
        elif part.op == "mul":
            queue.extend(part.args)
        elif part.op == "neg":
            queue.extend((graph.const(-1), part.args[0]))
        elif part.op == "div":
            queue.append(part.args[0])
            if part.args[1].axes & axes:
                below.append(part.args[1])
            else:
                outer.append(("div", part.args[1]))
        else:
            above.append(part)
    # Factors that vary least go first, so that their product can be taken outside the inner loop.
    above.sort(key=lambda part: (len(part.axes), part.id))
    inner = reduce(lambda a, b: graph("mul", a, b), above, graph.const(1))
    return outer, reduce(lambda a, b: graph("div", a, b), below, inner)


def is_zero(node: Node) -> bool:
    """Whether `node` is zero for all finite inputs, as the gradient through `round` is."""
    zero: set[Node] = set()
    for part in walk([node]):
        args = [arg in zero for arg in part.args]
        if (
            part.holds(0)
            or (part.op == "mul" and any(args))
            or (part.op in ("neg", "div", "sum") and args[0])
            or (part.op in ("add", "sub", "where") and all(args[-2:]))
        ):
            zero.add(part)
    return node in zero
