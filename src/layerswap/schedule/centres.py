"""Take a centred sum of squares in the same sweep as its mean.

Σ(x − m)² must wait for `m`, and Σx² − n·m² loses all its digits on data far from zero. But for any `k`,

    Σ(x − m)² = Σ(x − k)² + (k − m) · (2 Σ(x − k) + n (k − m))

and little cancels if `k` lies within a few standard deviations of the mean. Such a `k` is a *centre*. The
kernel picks it from a few elements, and the sums then show whether it was near enough. If it was not, the
kernel moves it to the mean that they give and sweeps again. The formula's own `m` is computed as written.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from layerswap.ir import REDUCTIONS, Graph, Node, Trace, walk

# A centre is near enough if at most this share of Σ(x − k)² cancels, which costs four bits.
MOST_CANCELLED = 15 / 16


class Centre(NamedTuple):
    """A centre `k`, and the reductions that are taken about it."""

    node: Node
    deviations: Node  # Σ(x − k)
    squares: Mapping[Node, float]  # each Σ((x − k) · scale)², with its scale


def about_centres(trace: Trace, inner: str, kept: str, lowest: float) -> Trace:
    """`trace` with the forward's sums of squares taken about centres, where they would wait for another sum.

    A centre may vary along the axes `kept`. `lowest` is the most negative finite number.
    """
    graph, forward = trace.graph, set(walk(trace.outputs.values()))
    done: dict[Node, Node] = {}
    for old in walk([*trace.outputs.values(), *trace.grads.values()]):
        node = done[old] = graph.rebuild(old, done)
        if old in forward and node.op == "sum" and inner in node.attr and node.axes <= set(kept):
            done[old] = _about_centre(graph, node, lowest)
    outputs = {ref: done[node] for ref, node in trace.outputs.items()}
    return Trace(graph, outputs, {ref: done[node] for ref, node in trace.grads.items()})


def _about_centre(graph: Graph, total: Node, lowest: float) -> Node:
    difference, scale = _squared(total.args[0])
    if difference is None:
        return total
    x, mean = sorted(difference.args, key=lambda arg: not arg.axes & total.attr)
    if mean.axes & total.attr or _depth(mean) <= _depth(x):
        return total
    centre = graph.centre(x, total.attr)
    deviation, offset = graph("sub", x, centre), graph("sub", centre, mean)
    scaled = graph("mul", deviation, scale)
    squares = graph.reduce("sum", graph("mul", scaled, scaled), total.attr)
    twice = graph("mul", graph.reduce("sum", deviation, total.attr), 2)
    factor = graph("add", twice, graph("mul", graph.size(total.attr), offset))
    correction = graph("mul", graph("mul", offset, scale), graph("mul", factor, scale))
    # Squares that overflow must stay infinite, and rounding must not make their sum negative.
    return graph("max", graph("add", squares, graph("max", correction, lowest)), 0)


def _squared(term: Node) -> tuple[Node | None, float]:
    """The difference `d` and the constant `scale`, if `term` is (d · scale)²."""
    if term.op != "mul" or term.args[0] is not term.args[1]:
        return None, 1.0
    root, scale = term.args[0], 1.0
    if root.op == "mul" and root.args[1].op == "const":
        root, scale = root.args[0], root.args[1].attr
    while root.op in ("abs", "neg"):
        root = root.args[0]
    return root if root.op == "sub" else None, scale


def _depth(root: Node) -> int:
    """How many sweeps must end before `root` exists."""
    depths: dict[Node, int] = {}
    for node in walk([root]):
        depths[node] = max(map(depths.__getitem__, node.args), default=0) + (node.op in REDUCTIONS)
    return depths[root]


def centres_of(reductions: Iterable[Node]) -> tuple[Centre, ...]:
    """Those about which the `reductions` of one sweep are taken."""
    totals = {node: _squared(node.args[0]) for node in reductions}
    return tuple(
        Centre(term.args[1], node, {other: scale for other, (root, scale) in totals.items() if root is term})
        for node in totals
        if (term := node.args[0]).op == "sub" and term.args[1].op == "centre"
    )
