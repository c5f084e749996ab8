"""Split a convolution into work on the weights alone, done once for each call, and the kernel's work."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerswap.ir import POINTWISE, Graph, Node, Ref, Role, gradient, walk
from layerswap.ir.interpret import evaluate
from layerswap.ir.rewrite import exact_nodes, invert_divisors, push_sums
from layerswap.programs.call import stacked
from layerswap.programs.formulas import FormulaCall, FormulaProgram, per_program
from layerswap.programs.stages import Stages, Value
from layerswap.schedule import Pass, plan_pass


@dataclass(frozen=True)
class DepthwiseSchedule:
    """What a kernel computes at one output position.

    Its elements are `x` and the `tables`; its slots start with `channel`, then `picks`, then, in the
    backward, the gradient of `y`. The pass `per_channel` computes `channel` from `numbers` and `operands`,
    once for each channel. Forward has the one result `y`. Backward repeats the sweeps that it needs:

    - its last sweep stores `x`, to be added to the input's gradient at each tap, and `total[i]` for each
      of `totals` that has the axis `K`;
    - its results are `x_at[j]`, to be added at tap `j` alone, and `total[i]` for the other `totals`.

    The kernel sums each `total[i]` over all positions, and `gradients` finishes from there.
    """

    x: Node
    grad_y: Node
    tables: tuple[Node, ...]  # [C, K] each
    numbers: tuple[Node, ...]  # the float options
    operands: tuple[Node, ...]  # [C] each: parameters, and what is reduced or picked from the weights
    channel: tuple[Node, ...]
    picks: tuple[Node, ...]  # `x` at the tap `attr`
    totals: tuple[Node, ...]
    per_channel: Pass
    forward: Pass
    backward: Pass
    grads: Mapping[Ref, Node]
    taps: int
    whole_gradients: tuple[
        str, ...
    ]  # if each total is a parameter's whole gradient, as most are: their names

    def hoisted(self, call: FormulaCall) -> list[Tensor]:
        """`tables` and then `operands`, each contiguous, in the dtype of the maths."""
        nodes, real = (*self.tables, *self.operands), call.program.dtype
        return [
            value.to(real)
            .expand(len(call.tensors["weight"]), self.taps if "K" in node.axes else 1)
            .contiguous()
            for node, value in zip(nodes, self._evaluate(call, nodes, {}), strict=True)
        ]

    def total_shapes(self, call: FormulaCall) -> list[Sequence[int]]:
        """The shapes in which `gradients` takes the totals."""
        if names := self.whole_gradients:
            return [call.tensors[name].shape for name in names]
        return [(len(call.tensors["weight"]), self.taps if total.axes else 1) for total in self.totals]

    def gradients(self, stages: Stages, totals: Sequence[Value], needs: Collection[str]) -> dict[str, Value]:
        """Those of the parameters."""
        if self.whole_gradients:
            return dict(zip(self.whole_gradients, totals, strict=True))
        names = [name for name in needs if name != "x"]
        found = (
            stages.unpack(stages.add(self._finish, stages.live_call(), totals, names), len(names))
            if names
            else []
        )
        return dict(zip(names, found, strict=True))

    def _finish(self, call: FormulaCall, totals: Sequence[Tensor], names: Sequence[str]) -> list[Tensor]:
        values = self._evaluate(call, tuple(self.grads.values()), dict(zip(self.totals, totals, strict=True)))
        columns = {
            ref: value.expand(len(call.tensors["weight"]), self.taps if ref.name == "weight" else 1)
            for ref, value in zip(self.grads, values, strict=True)
        }
        return stacked(call, columns, names)

    def _evaluate(self, call: FormulaCall, roots: Sequence[Node], known: dict[Node, Tensor]) -> list[Tensor]:
        weight = call.tensors["weight"].flatten(1).to(call.program.dtype)

        def leaf(node: Node) -> Tensor | float:
            if node.op == "index":
                return torch.arange(self.taps, dtype=weight.dtype, device=weight.device)[None]
            if node.attr == Ref("weight"):
                return weight
            value = call.per_channel(node.attr)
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


@per_program
def schedule_of(program: FormulaProgram) -> DepthwiseSchedule:
    trace = invert_divisors(push_sums(program.ir), "K")
    graph = trace.graph
    x, grad_y = graph.input(Ref("x"), "PK"), graph.input(gradient("y"), "P")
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
    given = [node for node in walk(channel, stop=_is_given) if _is_given(node)]
    numbers = tuple(node for node in given if node.op == "input" and node.attr.role is Role.OPTION)
    operands = tuple(node for node in given if node not in numbers)
    values = {Ref("channel", at): node for at, node in enumerate(channel)}
    passes = plan_pass(graph, "K", [*numbers, *operands], {}, values, exact), forward, backward
    taps, whole = graph.sizes["K"], _whole_gradients(program, grads, totals)
    return DepthwiseSchedule(
        x, grad_y, tables, numbers, operands, channel, picks, totals, *passes, grads, taps, whole
    )


def entries_of(program: FormulaProgram, name: str) -> int:
    """How many values an operand has for each channel."""
    if name in program.formula.params:
        return math.prod(program.formula.params[name].lead)
    return program.ir.graph.sizes["K"] if name == "weight" else 1


def _whole_gradients(
    program: FormulaProgram, grads: Mapping[Ref, Node], totals: Sequence[Node]
) -> tuple[str, ...]:
    whole = {
        node: ref.name
        for ref, node in grads.items()
        if entries_of(program, ref.name) == entries_of(program, "weight" if node.axes else "bias")
    }
    is_whole = len(whole) == len(grads) and whole.keys() == set(totals)
    return tuple(whole[total] for total in totals) if is_whole else ()


def _is_given(node: Node) -> bool:
    return node.op not in (*POINTWISE, "const")
