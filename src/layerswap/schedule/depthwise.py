"""Split a convolution into work on the weights alone, done once in PyTorch, and the kernel's work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from layerswap.ir import Graph, Node, Ref, Trace, walk
from layerswap.ir.interpret import evaluate
from layerswap.ir.rewrite import exact_nodes, invert_divisors, push_sums
from layerswap.schedule.sweeps import Pass, plan_pass


@dataclass(frozen=True)
class DepthwiseSchedule:
    """What a kernel computes at one output position.

    Its elements are `x` and the `tables`; its slots start with `channel`, then `picks`, then, in the
    backward, the gradient of `y`. Forward has the one result `y`. Backward repeats the sweeps that it needs:

    - its last sweep stores `x`, to be added to the input's gradient at each tap, and `total[i]` for each
      of `totals` that has the axis `K`;
    - its results are `x_at[j]`, to be added at tap `j` alone, and `total[i]` for the other `totals`.

    The kernel sums each `total[i]` over all positions, and `gradients` finishes from there.
    """

    x: Node
    grad_y: Node
    tables: tuple[Node, ...]  # [C, K] each
    channel: tuple[Node, ...]  # [C] each
    picks: tuple[Node, ...]  # `x` at the tap `attr`
    totals: tuple[Node, ...]
    forward: Pass
    backward: Pass
    grads: Mapping[Ref, Node]
    taps: int

    def hoisted(self, read: Callable[[Ref], Tensor | float], weight: Tensor) -> list[Tensor]:
        """`tables` and then `channel`, each contiguous, in the dtype of `weight`, which is `[C, K]`."""
        nodes = (*self.tables, *self.channel)
        values = self._evaluate(nodes, {}, read, weight)
        return [
            value.to(weight.dtype).expand(len(weight), self.taps if "K" in node.axes else 1).contiguous()
            for node, value in zip(nodes, values, strict=True)
        ]

    def gradients(
        self, read: Callable[[Ref], Tensor | float], weight: Tensor, totals: Sequence[Tensor]
    ) -> dict[Ref, Tensor]:
        """The parameters' gradients, `[C, K]` or `[C, 1]`, from `totals` of the same shapes."""
        known = dict(zip(self.totals, totals, strict=True))
        values = self._evaluate(tuple(self.grads.values()), known, read, weight)
        return {
            ref: value.expand(len(weight), self.taps if ref.name == "weight" else 1)
            for ref, value in zip(self.grads, values, strict=True)
        }

    def _evaluate(
        self,
        roots: Sequence[Node],
        known: dict[Node, Tensor],
        read: Callable[[Ref], Tensor | float],
        weight: Tensor,
    ) -> list[Tensor]:
        def leaf(node: Node) -> Tensor | float:
            if node.op == "index":
                return torch.arange(self.taps, dtype=weight.dtype, device=weight.device)[None]
            if node.attr.name == "weight":
                return weight
            value = read(node.attr)
            return value.to(weight.dtype)[:, None] if isinstance(value, Tensor) else value

        return evaluate(roots, known, leaf, {"K": 1}, weight)


def _peel(graph: Graph, node: Node) -> tuple[Node, dict[int, Node]]:
    """Split off the terms of a gradient that belong to a single tap, as that of `x[layer.center]` does."""
    if node.op == "add":
        (left, placed), (right, more) = (_peel(graph, arg) for arg in node.args)
        for at, value in more.items():
            placed[at] = graph("add", placed.get(at, 0.0), value)
        return graph("add", left, right), placed
    if node.op == "where" and node.args[0].op == "eq" and node.args[2].holds(0):
        index, tap = node.args[0].args
        if index.op == "index" and tap.op == "const" and tap.attr in range(graph.sizes["K"]):
            return graph.const(0), {int(tap.attr): graph.tap(node.args[1], int(tap.attr))}
    return node, {}


@cache
def schedule_depthwise(trace: Trace) -> DepthwiseSchedule:
    trace = invert_divisors(push_sums(trace), "K")
    graph = trace.graph
    x, grad_y = graph.input(Ref("x"), "PK"), graph.input(Ref("grad.y"), "P")
    grads = {ref: node for ref, node in trace.grads.items() if ref.name != "x"}

    def is_total(node: Node) -> bool:
        return node.op == "sum" and "P" in node.attr

    totals = tuple(filter(is_total, walk(grads.values(), stop=is_total)))
    spread, placed = _peel(graph, trace.grads.get(Ref("x"), graph.const(0)))
    stores, results = {Ref("x"): spread}, {Ref("x_at", at): node for at, node in placed.items()}
    for index, total in enumerate(totals):
        (stores if "K" in total.axes else results)[Ref("total", index)] = total.args[0]

    def is_leaf(node: Node) -> bool:
        return "P" not in node.axes or node.op == "tap"

    roots = [*trace.outputs.values(), *stores.values(), *results.values()]
    leaves = [node for node in walk(roots, stop=is_leaf) if is_leaf(node) and node.op != "const"]
    tables = tuple(node for node in leaves if node.axes == {"K"})
    channel = tuple(node for node in leaves if not node.axes)
    picks = tuple(node for node in leaves if "P" in node.axes)
    exact = exact_nodes(roots)
    forward = plan_pass(graph, "K", [*channel, *picks], {}, trace.outputs, exact, is_leaf)
    backward = plan_pass(graph, "K", [*channel, *picks, grad_y], stores, results, exact, is_leaf, True)
    return DepthwiseSchedule(
        x, grad_y, tables, channel, picks, totals, forward, backward, grads, graph.sizes["K"]
    )
