"""`ls.unroll` under `torch.compile`.

Dynamo traces one step, so it guards what the step reads and hands over its tensors. The compiler after it
then gets not that graph but its kernel, which is one registered op.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from layerswap.torch_private.compiling import floats_as_constants, wrapped_after_dynamo
from layerswap.torch_private.dynamo import example
from layerswap.torch_private.tracing import modes_restored
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling import nests
from layerswap.unrolling.batch import varies
from layerswap.unrolling.cache import Refusal
from layerswap.unrolling.capture import HOOKS_AN_INPUT, Request
from layerswap.unrolling.captured import Captured, Size, from_dynamo
from layerswap.unrolling.running import (
    Settings,
    autocast_dtype,
    fall_back,
    fix_widths,
    python_loop,
    run,
    run_traced,
    runner_for,
    wants_loop,
)
from layerswap.unrolling.tracing import Operands, Split, Traced, operands_of, trace

# Dynamo would give a float that it first meets in the step a node there, and then use that node outside.
_FLOATS_AS_CONSTANTS = floats_as_constants()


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
            return run(step, xs, state, constants, Settings(live, reverse, backend, strict))
        given = iter(_enter(inputs, start))
        x, old = nests.rebuilt(nests.outline(xs), given), nests.rebuilt(nests.outline(state), given)
        with _FLOATS_AS_CONSTANTS:
            result = step(x, old, *constants)
        y, new = nests.split_result(result, old, "ls.unroll: the step")
        results = _leave(nests.leaves(y), new, inputs[0], live)
        return nests.rebuilt(nests.outline(y), iter(results)), results[-len(start) :]

    wrapper = partial(_unrolled, reverse=reverse, backend=backend, strict=strict)
    return wrapped_after_dynamo(wrapper, body)  # type: ignore[no-any-return]


def _unrolled(body: Any, *, reverse: bool, backend: str, strict: bool) -> Callable[..., Any]:
    if not isinstance(body, fx.GraphModule):  # the step has a graph break
        return torch.compiler.disable(partial(body, False))  # type: ignore[no-any-return]
    if "layerswap.step" not in body.meta:
        body.meta["layerswap.step"] = _MarkedStep(body)
    return partial(body.meta["layerswap.step"].run, reverse, backend, strict)


class _MarkedStep:
    """The part of Dynamo's graph that lies between the two marks."""

    def __init__(self, body: fx.GraphModule) -> None:
        nodes, self.body = list(body.graph.nodes), body
        self.enter, self.leave = (next(n for n in nodes if n.target is mark) for mark in (_enter, _leave))
        self.given: list[fx.Node | None] = [None] * len(nests.leaves(self.enter.args))
        for node in self.enter.users:
            self.given[node.args[1]] = node
        # All of them, since the results do not name a node that changes a tensor in place.
        calls = [node for node in nodes[: nodes.index(self.leave)] if node.op != "placeholder"]
        self.calls = [n for n in calls if not (n is self.enter or n in self.given or _is_float(n))]
        self.results = nests.leaves(self.leave.args[:2])
        used = dict.fromkeys([*(arg for node in self.calls for arg in node.all_input_nodes), *self.results])
        outside = [node for node in used if node not in self.calls and node not in self.given]
        self.tensors = [node for node in outside if isinstance(example(node), Tensor)]
        self.batch = example(nests.leaves(self.enter.args)[0]).shape[1]
        self.lengths = [n for n in outside if n not in self.tensors and str(example(n)) == str(self.batch)]
        self.numbers = [node for node in outside if node not in (*self.tensors, *self.lengths)]
        self.known: dict[Hashable, tuple[Captured, Traced | Split | Refusal]] = {}

    def run(self, reverse: bool, backend: str, strict: bool, *arguments: Any) -> tuple[Tensor, ...]:
        values = dict(zip(self.body.graph.find_nodes(op="placeholder"), arguments, strict=True))
        xs, state, live = fx.map_arg((*self.enter.args, self.leave.args[3]), values.__getitem__)
        tensors, settings = [values[node] for node in self.tensors], Settings(live, reverse, backend, strict)
        # A trace is for one value of each number.
        numbers = [_fixed(values[n] if n in values else values[n.args[0]].item()) for n in self.numbers]
        read = {f"tensor.{at}": tensor for at, tensor in enumerate(tensors)}
        operands = operands_of(xs, state, read, not varies(self.batch), autocast_dtype(xs[0]))
        if (key := (operands, *numbers)) not in self.known:
            self.known[key] = self._traced(operands, numbers)
        graph, outcome = self.known[key]

        def step(x: Sequence[Tensor], old: Sequence[Tensor]) -> Any:
            with modes_restored():
                results = graph.module(*x, *old, *tensors)
            return results[: -len(old)], results[-len(old) :]

        request = Request(step, tuple(xs), tuple(state), (), operands.autocast)
        if wants_loop(xs[0], settings):
            results = nests.leaves(python_loop(request, settings))
        elif isinstance(outcome, Refusal):
            results = nests.leaves(fall_back(outcome, request, settings))
        else:
            fix_widths(outcome, given := [*xs, *state, *tensors])
            results = [*run_traced(runner_for(outcome, step, settings), outcome, given, settings)]
        return tuple(results[node.args[1]] for node in self.body.graph.output_node().args[0])  # type: ignore[union-attr,index]

    def _traced(self, operands: Operands, values: Sequence[Any]) -> tuple[Captured, Traced | Split | Refusal]:
        numbers = dict(zip(self.numbers, values, strict=True)) | dict.fromkeys(self.lengths, Size(0, 0))
        cut = partial(
            from_dynamo,
            self.body,
            self.calls,
            [*self.given, *self.tensors],
            len(self.given),
            numbers,
            self.results,
        )
        try:
            if any(
                getattr(n.target, "__name__", "") == "register_hook"
                and n.args[0] in (*self.given, *self.tensors)
                for n in self.calls
            ):
                raise Unsupported(HOOKS_AN_INPUT)
            outcome: Traced | Split | Refusal = trace(cut(), operands)
        except Unsupported as error:
            outcome = Refusal(f"{error.where or 'ls.unroll'}: step cannot run as a kernel: {error}")
        return cut(portable=False), outcome


def _is_float(node: Any) -> bool:
    """Dynamo passes a float that may change as a tensor, whose `item` the graph takes."""
    is_item = node.target == "item" and node.args[0].op == "placeholder"
    return is_item and isinstance(example(node), torch.SymFloat) and example(node).node.has_hint()


def _fixed(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value
