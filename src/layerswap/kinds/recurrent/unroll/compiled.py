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

# Dynamo would give a float that it first meets in the step a node there, and then use that node outside.
_FLOATS_AS_CONSTANTS = torch_private.floats_as_constants()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _enter(xs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    """Marks where the step's graph starts."""
    # After the first step a state needs a gradient. Told otherwise, Dynamo would drop a Function's backward.
    learning = [one.detach().requires_grad_(one.is_floating_point()) for one in state]
    return [*(x[0].clone() for x in xs), *(one.clone() for one in learning)]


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

    def body(is_traced: bool = True) -> tuple[Any, Sequence[Tensor]]:
        if not is_traced:
            return api.run(step, xs, state, constants, live, reverse, backend, strict, None)
        given = iter(_enter(inputs, start))
        x, old = nests.rebuilt(nests.outline(xs), given), nests.rebuilt(nests.outline(state), given)
        with _FLOATS_AS_CONSTANTS:
            result = step(x, old, *constants)
        y, new = nests.split_result(result, old, "ls.unroll: the step", None)
        results = _leave(nests.leaves(y), new, inputs[0], live)
        return nests.rebuilt(nests.outline(y), iter(results)), results[-len(start) :]

    wrapper = partial(_unrolled, reverse=reverse, backend=backend, strict=strict)
    return torch_private.wrapped_after_dynamo(wrapper, body)  # type: ignore[no-any-return]


def _unrolled(body: Any, *, reverse: bool, backend: str, strict: bool) -> Callable[..., Any]:
    if not isinstance(body, fx.GraphModule):  # the step has a graph break
        return torch.compiler.disable(partial(body, False))  # type: ignore[no-any-return]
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
            _fixed(given[node] if node in given else given[node.args[0]].item()) for node in used
        )
        ys, final = api.run(step, tuple(xs), tuple(state), constants, live, reverse, backend, strict, None)
        return tuple([*ys, *final][node.args[1]] for node in output.args[0])

    return run


def _is_float(node: Any) -> bool:
    """Dynamo passes a float that may change as a tensor, whose `item` the graph takes."""
    value = node.meta.get("example_value")
    is_item = node.target == "item" and node.args[0].op == "placeholder"
    return is_item and isinstance(value, torch.SymFloat) and value.node.has_hint()


def _fixed(value: Any) -> Any:
    """A trace is for one value of each number."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value


def _hooked(tensor: Tensor, hook: Any, *captured: Any) -> Tensor:
    """In the Python loop the first step's state may need no gradient after all."""
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: hook(grad, *captured))
    return tensor


def _calls(body: fx.GraphModule, function: Any) -> list[Any]:
    return [node for node in body.graph.nodes if node.target is function]


def _cut_out(body: fx.GraphModule) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The step between the two marks, and the nodes of `body` that are its constants."""
    (enter,), (leave,), graph = _calls(body, _enter), _calls(body, _leave), fx.Graph()
    xs, state = graph.placeholder("xs"), graph.placeholder("state")
    nodes = list(body.graph.nodes)
    # All of them, since the results do not name a node that changes a tensor in place.
    within = [node for node in nodes[: nodes.index(leave)] if node.op != "placeholder" and node is not enter]
    within = [node for node in within if not _is_float(node)]
    read = {*leave.args[0], *leave.args[1], *(arg for node in within for arg in node.all_input_nodes)}
    outside = [node for node in nodes if node in read and node not in within and node is not enter]
    batch = enter.args[0][0].meta["example_value"].shape[1]
    used = [node for node in outside if str(node.meta["example_value"]) != str(batch)]
    copies = {node: graph.placeholder(f"constant{at}") for at, node in enumerate(used)}
    given = [
        graph.call_function(operator.getitem, (own, at))
        for own, group in zip((xs, state), enter.args, strict=True)
        for at in range(len(group))
    ]
    copies |= {node: graph.call_method("size", (given[0], 0)) for node in outside if node not in used}
    for node in within:
        is_given = node.target is operator.getitem and node.args[0] is enter
        if getattr(node.target, "__name__", None) == "register_hook":
            copies[node] = graph.call_function(_hooked, fx.map_arg(node.args, copies.__getitem__))
        else:
            copies[node] = given[node.args[1]] if is_given else graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(tuple(copies[node] for node in group) for group in leave.args[:2]))
    return fx.GraphModule(body, graph, "step"), used
