"""A step's graph of torch calls, which holds none of its modules or tensors.

It can be replayed in any dtype and on any device. It keeps each `autograd.Function` whole, so its derivatives
are the step's own.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from layerswap.frames import is_library
from layerswap.torch_private import dynamo
from layerswap.torch_private.tracing import modes_restored
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling import swapped
from layerswap.unrolling.batch import varies
from layerswap.unrolling.messages import innermost_line
from layerswap.unrolling.noise import Drawing, Noise
from layerswap.unrolling.stock import SPELLED_OUT, matmul_by_einsum

_CASTS = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "cpu", "cuda"}
# By the name of a call.
_REFUSED = {
    "as_strided.*": "it uses as_strided, which depends on how a tensor lies in memory; use unfold",
    "set_|shallow_copy_data_": "it assigns to a tensor's .data; keep what changes in the state",
    "check_feed.*": "a layer in it takes side inputs from ls.feed; pass them to that layer as keywords",
}
# From a node, and its arguments in the new graph, to what takes its place there.
Rule = Callable[[fx.Graph, fx.Node, Any, Any], Any]


class Size(NamedTuple):
    """Stands for a size of one of the graph's inputs."""

    input: int
    dim: int


class Example(NamedTuple):
    """A node's `meta["example"]`: its value in the survey. A size that varies is given as its expression."""

    shape: tuple[int | str, ...]  # of a tensor; or the value of a size, alone
    dtype: torch.dtype | None = None  # that the tensor has in the user's own run


def note_example(node: fx.Node, value: Any) -> None:
    if isinstance(value, Tensor | torch.SymInt) or type(value) is int:
        shape = (
            str(size.node.expr) if varies(size) else int(size) for size in getattr(value, "shape", [value])
        )
        dtype = (node.meta.get("dtype") or value.dtype) if isinstance(value, Tensor) else None
        node.meta["example"] = Example(tuple(shape), dtype)


def _dtype_at(node: fx.Node) -> torch.dtype | None:
    return (
        getattr(dynamo.example(node), "dtype", None)
        if "example_value" in node.meta
        else node.meta.get("dtype")
    )


@dataclass(frozen=True, eq=False)
class Captured:
    """`module` takes the xs, the state, then the tensors that the step reads. It gives ys and the state."""

    module: fx.GraphModule
    given: int  # how many of its inputs are xs or state
    dtypes: Sequence[torch.dtype]  # of its results
    leaves_autocast: bool
    floats: Collection[torch.dtype] = ()  # those that a replay replaces with its own
    noise: Sequence[Noise] = ()
    _copies: dict[Any, fx.GraphModule] = field(default_factory=dict, init=False)

    @cached_property
    def text(self) -> str:
        """Equal for equal graphs."""
        return repr([[part.code for part in self.module.modules()], self.dtypes, self.leaves_autocast])

    @cached_property
    def uses_autograd(self) -> bool:
        """Whether it can be replayed only on tensors that need a gradient."""
        return any(node.target is torch.autograd.grad for node in self.module.graph.nodes)

    def arguments_on(self, arguments: Any, dtype: torch.dtype, device: torch.device) -> Any:
        def actual(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return dtype if value in self.floats else value
            return device if isinstance(value, torch.device) else value

        return map_aggregate(arguments, actual)

    def on(self, dtype: torch.dtype, device: torch.device) -> fx.GraphModule:
        def rule(graph: fx.Graph, node: fx.Node, *arguments: Any) -> fx.Node:
            return graph.create_node(node.op, node.target, *self.arguments_on(arguments, dtype, device))

        if (dtype, device) not in self._copies:
            self._copies[dtype, device] = rewritten(self.module, rule)
        return self._copies[dtype, device]

    def with_weights_in_place(self) -> Captured | None:
        """The same step, once surveyed, if it multiplies by a stack of weights: that needs no copy."""

        def is_stacked(node: fx.Node) -> bool:
            if node.target not in (operator.matmul, torch.matmul, "matmul") or node.kwargs:
                return False
            examples = [arg.meta.get("example") or Example(()) for arg in node.all_input_nodes]
            return any(
                len(shape) > 2 and all(isinstance(size, int) for size in shape) for shape, _ in examples
            )

        def rule(graph: fx.Graph, node: fx.Node, args: Any, kwargs: Any) -> fx.Node:
            if is_stacked(node):
                return graph.call_function(matmul_by_einsum, args)
            return graph.create_node(node.op, node.target, args, kwargs)

        return (
            replace(self, module=rewritten(self.module, rule))
            if any(map(is_stacked, self.module.graph.nodes))
            else None
        )

    def replay(
        self, inputs: Sequence[Tensor], noise: Sequence[Tensor], dtype: torch.dtype, marking: bool = False
    ) -> list[Tensor]:
        """`marking` gives each traced operation the user's line."""
        module, draws = self.on(dtype, inputs[0].device), zip(self.noise, noise, strict=True)

        def draw(function: str, shape: Sequence[Any]) -> Tensor:
            wanted, drawn = next(draws)
            return wanted.placed(drawn, shape)

        # The graph may switch gradients on, and may change its input or its state in place.
        inputs = inputs if torch.is_grad_enabled() else [tensor.detach() for tensor in inputs]
        inputs = [*(tensor.clone() for tensor in inputs[: self.given]), *inputs[self.given :]]
        with modes_restored(), Drawing(draw) if noise else nullcontext():
            return list(Interpreter(module).run(*inputs) if marking else module(*inputs))


class Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False  # it would add the graph's text to an error's


def line_of(node: fx.Node) -> str | None:
    """The user's line, for a node of a `Captured` graph or of one traced from it."""
    return node.meta.get("stack_trace")


def rewritten(module: fx.GraphModule, rule: Rule) -> fx.GraphModule:
    """A copy in which `rule` has replaced each call, also in the bodies of Functions and hooks."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    bodies = _copy(module, module.graph.nodes, graph, copies, rule)
    return fx.GraphModule(bodies, graph)


def _copy(
    module: fx.GraphModule, nodes: Iterable[fx.Node], graph: fx.Graph, copies: dict[fx.Node, Any], rule: Rule
) -> dict[str, Any]:
    bodies: dict[str, Any] = {}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        last = next(iter(reversed(graph.nodes)), None)
        if node.op == "get_attr":
            body = getattr(module, str(node.target))
            if not isinstance(body, fx.GraphModule):
                raise Unsupported("it uses a tensor that is not in its module, its closure or its constants")
            bodies[name := f"body{len(bodies)}"] = rewritten(dynamo.differentiable_again(body), rule)
            copies[node] = graph.get_attr(name)
        elif node.op in ("placeholder", "output"):
            copies[node] = graph.placeholder(f"input{len(copies)}") if not args else graph.output(args[0])
        else:
            copies[node] = rule(graph, node, args, kwargs)
        if isinstance(copies[node], fx.Node):
            copies[node].meta["dtype"] = _dtype_at(node)
        where = innermost_line(dynamo.stack_of(node)) if "example_value" in node.meta else line_of(node)
        while last and (last := last.next).op != "root":
            last.meta["stack_trace"] = where
    return bodies


def from_dynamo(
    module: fx.GraphModule,
    calls: Sequence[fx.Node],
    inputs: Sequence[fx.Node | None],
    given: int,
    numbers: Mapping[fx.Node, Any],
    results: Sequence[fx.Node],
    portable: bool = True,
) -> Captured:
    """The `calls` of Dynamo's graph. Each of the `numbers` that they read is a constant or a `Size`.

    A graph that need not be `portable` keeps the calls as they are, and runs only as it was captured.
    """
    graph, switches = fx.Graph(), list[fx.Node]()
    placeholders = [graph.placeholder(f"input{at}") for at in range(len(inputs))]
    copies: dict[Any, Any] = dict(zip(inputs, placeholders, strict=True))
    for node, placeholder in copies.items():
        placeholder.meta["dtype"] = node and _dtype_at(node)
    for node, number in numbers.items():
        is_size = isinstance(number, Size)
        copies[node] = (
            graph.call_method("size", (placeholders[number.input], number.dim)) if is_size else number
        )

    def rule(graph: fx.Graph, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if getattr(node.target, "__name__", "") == "register_hook":
            return graph.call_function(_hooked, args)
        if not portable:
            return graph.create_node(node.op, node.target, args, kwargs)
        if dynamo.switches_autocast(node):  # a replay has one dtype throughout
            switches.append(node)
            return None
        return _portable(graph, node, args, kwargs)

    bodies = _copy(module, calls, graph, copies, rule)
    graph.output([copies[node] for node in results])
    dtypes = [dynamo.example(node).dtype for node in results]
    return Captured(fx.GraphModule(bodies, graph), given, dtypes, bool(switches))


def _portable(graph: fx.Graph, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """The call, with each dtype and device that it implies named as an argument."""
    example, target = dynamo.example(node), node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if cause := next((cause for names, cause in _REFUSED.items() if re.fullmatch(names, name)), None):
        raise Unsupported(cause, innermost_line(dynamo.stack_of(node)))
    if name == "_get_data_attr":  # `.data`, which would hide a change in place
        return graph.call_method("detach", args)
    if node.op == "call_method" and name in _CASTS and isinstance(example, Tensor):
        is_copy = example is not dynamo.example(node.all_input_nodes[0])
        return graph.call_method("to", (args[0], example.device, example.dtype), {"copy": is_copy})
    if swapped.is_call(target):
        return graph.call_function(swapped.run_formula, swapped.arguments(*args))
    home = getattr(target, "__module__", None) or "torch"
    if not (is_library(home) or home.startswith("einops")):
        text = f"it calls {name}, which PyTorch is told not to read; remove its allow_in_graph"
        raise Unsupported(text, innermost_line(dynamo.stack_of(node)))
    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": torch.device(kwargs["device"])}
    call = graph.create_node(node.op, SPELLED_OUT.get(target, target), args, kwargs)
    reads_tensors = any(isinstance(dynamo.example(arg), Tensor) for arg in node.all_input_nodes)
    if isinstance(example, Tensor) and not reads_tensors:  # such as `torch.ones(4)`
        return graph.call_method("to", (call, example.device, example.dtype))
    return call


def _hooked(tensor: Tensor, hook: Any, *captured: Any) -> Tensor:
    """In a replay the first step's state may need no gradient after all."""
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: hook(grad, *captured))
    return tensor


def ancestors(
    nodes: Iterable[fx.Node],
    arguments: Callable[[fx.Node], Iterable[fx.Node]] = operator.attrgetter("all_input_nodes"),
) -> set[fx.Node]:
    """They include `nodes`."""
    found = set(waiting := list(nodes))
    while waiting:
        earlier = set(arguments(waiting.pop())) - found
        found |= earlier
        waiting += earlier
    return found


def has_own_backward(node: fx.Node) -> bool:
    """Whether it is an `autograd.Function` or a hook."""
    return any(arg.op == "get_attr" for arg in node.all_input_nodes)
