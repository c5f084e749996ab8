"""`ls.unroll` under `torch.compile`.

Dynamo traces one step, so it guards what the step reads and hands over its tensors. The compiler after it
then gets not that graph but a run of `ls.unroll` with the graph as the step, which is one registered op.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from layerswap import torch_private
from layerswap.kinds.recurrent.unroll import api, nests


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _enter(xs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    """Marks where the step's graph starts."""
    return [*(x[0].clone() for x in xs), *(one.clone() for one in state)]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _leave(ys: Sequence[Tensor], state: Sequence[Tensor], x: Tensor, live: Tensor | None) -> list[Tensor]:
    """Marks where it ends, with results of the shapes that the whole loop gives."""
    stacked = [y.expand(x.shape[0], *y.shape) for y in ys]
    return [one.clone(memory_format=torch.contiguous_format) for one in (*stacked, *state)]


def through_dynamo(
    step: Any,
    xs: Any,
    state: Any,
    constants: Any,
    live: Tensor | None,
    reverse: bool,
    backend: str,
    strict: bool,
) -> tuple[Any, Sequence[Tensor]]:
    inputs, start = nests.leaves(xs), nests.leaves(state)

    def body() -> tuple[Any, Sequence[Tensor]]:
        given = iter(_enter(inputs, start))
        x, old = nests.rebuilt(nests.outline(xs), given), nests.rebuilt(nests.outline(state), given)
        y, new = nests.split_result(step(x, old, *constants), old, "ls.unroll: the step", None)
        results = _leave(nests.leaves(y), new, inputs[0], live)
        return nests.rebuilt(nests.outline(y), iter(results)), results[-len(start) :]

    wrapper = partial(_unrolled, reverse=reverse, backend=backend, strict=strict)
    return torch_private.wrapped_after_dynamo(wrapper, body)  # type: ignore[no-any-return]


def _unrolled(body: fx.GraphModule, *, reverse: bool, backend: str, strict: bool) -> Callable[..., Any]:
    if "layerswap.step" not in body.meta:
        body.meta["layerswap.step"] = _cut_out(body)
    step, used = body.meta["layerswap.step"]
    (enter,), (leave,), (output,) = (
        _calls(body, _enter),
        _calls(body, _leave),
        body.graph.find_nodes(op="output"),
    )

    def run(*operands: Any) -> tuple[Tensor, ...]:
        given = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
        xs, state, live = fx.map_arg((*enter.args, leave.args[3]), given.__getitem__)
        constants = tuple(
            given[node] if isinstance(given[node], Tensor) else int(given[node]) for node in used
        )
        ys, final = api.run(step, tuple(xs), tuple(state), constants, live, reverse, backend, strict, None)
        return tuple([*ys, *final][node.args[1]] for node in output.args[0])

    return run


def _calls(body: fx.GraphModule, function: Any) -> list[Any]:
    return [node for node in body.graph.nodes if node.target is function]


def _cut_out(body: fx.GraphModule) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The step between the two marks, and the placeholders of `body` that are its constants."""
    (enter,), (leave,), graph = _calls(body, _enter), _calls(body, _leave), fx.Graph()
    xs, state = graph.placeholder("xs"), graph.placeholder("state")
    needed, stack = set[fx.Node](), [*leave.args[0], *leave.args[1]]
    while stack:
        if (node := stack.pop()) is not enter and node not in needed:
            needed.add(node)
            stack += node.all_input_nodes
    batch = str(enter.args[0][0].meta["example_value"].shape[1])
    placeholders = [node for node in body.graph.find_nodes(op="placeholder") if node in needed]
    used = [node for node in placeholders if str(node.meta["example_value"]) != batch]
    copies = {node: graph.placeholder(f"constant{at}") for at, node in enumerate(used)}
    given = [
        graph.call_function(operator.getitem, (own, at))
        for own, group in zip((xs, state), enter.args, strict=True)
        for at in range(len(group))
    ]
    for node in body.graph.nodes:
        if node.op == "placeholder":
            copies.setdefault(node, graph.call_method("size", (given[0], 0)))
        elif node.target is operator.getitem and node.args[0] is enter:
            copies[node] = given[node.args[1]]
        elif node is leave:
            break
        elif node is not enter and all(arg in copies for arg in node.all_input_nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(tuple(copies[node] for node in group) for group in leave.args[:2]))
    return fx.GraphModule(body, graph, "step"), used
