"""A model's operations in the order of their running: the traces of its modules, each inlined."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from layerswap import layers
from layerswap.find.calls import FunctionCall
from layerswap.find.trace import Trace
from layerswap.layers.reach import users_class
from layerswap.torch_private.trees import tree_leaves

_SHAPE = {"shape", "ndim", "dim", "numel", "size"}  # what a pending tensor knows of itself


@dataclass(eq=False)
class Frame:
    """One call of a module."""

    module: nn.Module
    path: tuple[str, ...]  # from the root of its flow
    caller: Frame | None
    reads: list[Edge] = field(default_factory=list)
    results: list[Edge] = field(default_factory=list)

    @property
    def stack(self) -> list[Frame]:
        return [*self.caller.stack, self] if self.caller else [self]


@dataclass(eq=False)
class Edge:
    """A tensor on its way from one operation to others."""

    maker: Op | None = None
    readers: list[Op] = field(default_factory=list)
    crossed: list[tuple[Frame, bool]] = field(default_factory=list)  # each frame, and whether on the way in
    overwritten: Edge | None = None  # by a step in place


@dataclass(eq=False)
class Op:
    """A function, a module taken whole, or else an event that `name` describes."""

    name: str
    frame: Frame  # a module's own, or that of the code that calls the function
    index: int
    func: Any = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    layer: Any = None  # the module, or the site as (host, origin), whose maths this is
    reads: list[Edge] = field(default_factory=list)
    node: fx.Node | None = None  # of a function
    call: FunctionCall | None = None  # if the function is a stock layer's
    is_module: bool = False
    result: Edge = field(default_factory=Edge)
    is_barrier: bool = False  # nothing may stay pending across it
    touches: nn.Module | None = None  # it is only a use of one of this module's tensors
    enters: bool = False  # it is only the start of its frame


class Flow:
    """Takes the `way`th path through each module that branches on a tensor, or its last.

    `traces` gives the paths through a module, or None if it is to be taken whole.
    """

    def __init__(
        self, model: nn.Module, traces: Callable[[nn.Module], list[Trace] | None], way: int = 0
    ) -> None:
        self.ops: list[Op] = []
        self.frames: list[Frame] = []
        self._traces, self._way = traces, way
        self._reached: set[nn.Module] = set()
        self._start(model, "it is returned")

    def _start(self, module: nn.Module, beyond: str) -> None:
        """Follow on its own what no trace has reached. `beyond` says why its result is not followed."""
        if module not in self._reached and users_class(module).forward is not nn.Module.forward:
            frame = Frame(module, (), None)
            self._emit(beyond, frame, self._call(frame, (Edge(),), {}), is_barrier=True)
            name = users_class(module).__name__
            traces = self._traces(module)
            beyond = f"the forward of {name} " + (
                "does not trace" if traces == [] else "is not seen to call it"
            )
        elif module in self._reached and self._traces(module) == []:
            beyond = f"the forward of {users_class(module).__name__} does not trace"
        self._reached.add(module)
        for child in module.children():
            self._start(child, beyond)

    def _emit(self, name: str, frame: Frame, reads: Any = (), **fields: Any) -> Op:
        self.ops.append(op := Op(name, frame, len(self.ops), reads=_values(reads), **fields))
        op.result.maker = op
        for value in op.reads:
            value.readers.append(op)
        return op

    def _call(self, frame: Frame, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        module = frame.module
        self._reached.add(module)
        self.frames.append(frame)
        frame.reads = _values((args, kwargs))
        for value in frame.reads:
            value.crossed.append((frame, True))
        traces, is_recursive = self._traces(module), any(outer.module is module for outer in frame.stack[:-1])
        trace = traces[min(self._way, len(traces) - 1)] if traces and not is_recursive else None
        if trace:
            self._emit(users_class(module).__name__, frame, enters=True)
            result = self._inline(frame, trace, args, kwargs)
        if not (trace and trace.finished):
            layer = module if traces is None and layers.kind_of(module) else None
            name = users_class(module).__name__ + (", whose forward does not trace," if traces == [] else "")
            result = self._emit(name, frame, (args, kwargs), args=args, layer=layer, is_module=True).result
        frame.results = _values(result)
        for value in frame.results:
            value.crossed.append((frame, False))
        return result

    def _inline(self, frame: Frame, trace: Trace, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        module, env = frame.module, dict[fx.Node, Any]()
        calls = {call.node: call for call in trace.calls if not call.on_weights}
        given, kwargs = list(args), dict(kwargs)

        def read(nest: Any) -> Any:
            return _latest(fx.node.map_arg(nest, env.__getitem__))

        for node in trace.graph.nodes:
            if node.op == "placeholder":
                env[node] = given.pop(0) if given else kwargs.pop(node.target, Edge())
                continue
            if _values((given, kwargs)):  # the trace left these at their defaults
                self._emit(f"an optional argument of {users_class(module).__name__}", frame, (given, kwargs))
                given, kwargs = [], {}
            if event := node.meta.get("after"):
                self._emit(event, frame, is_barrier=True)
            for origin in node.meta.get("touched", ()):
                self._emit(origin, frame, touches=_owner(module, origin))
            if node.op == "output":
                result = read(node.args[0])
                self._emit("an attribute that keeps it", frame, read(trace.kept))
                return result
            if node.op == "get_attr":
                self._emit(node.target, frame, touches=_owner(module, node.target))
                env[node] = None
            elif node.op == "call_module":
                child = Frame(
                    module.get_submodule(node.target), (*frame.path, *node.target.split(".")), frame
                )
                env[node] = self._call(child, read(node.args), read(node.kwargs))
            else:
                env[node] = self._function(frame, node, read(node.args), read(node.kwargs), calls.get(node))

    def _function(
        self, frame: Frame, node: fx.Node, args: Any, kwargs: Any, call: FunctionCall | None
    ) -> Any:
        func: Any = getattr(torch.Tensor, str(node.target), None) if node.op == "call_method" else node.target
        name: Any = args[1] if func is getattr else getattr(node.target, "__name__", node.target)
        if name in _SHAPE or not _values((args, kwargs)):
            return None
        if func in (operator.getitem, getattr) and not isinstance(args[0], Edge):
            with suppress(LookupError, TypeError, AttributeError):  # one of several results
                return args[0][args[1]] if isinstance(args[0], dict) else func(*args)
        layer = None if call is None else _layer_of(frame.module, call)
        fields = {"func": func, "args": args, "kwargs": kwargs, "node": node, "call": call}
        op = self._emit(name, frame, (args, kwargs), layer=layer, **fields)
        in_place = name.endswith("_") or func is operator.iadd or kwargs.get("inplace")
        if in_place and args and isinstance(args[0], Edge):
            args[0].overwritten = op.result
        return op.result


def _owner(module: nn.Module, origin: str) -> nn.Module:
    return module.get_submodule(origin.rpartition(".")[0])


def _layer_of(host: nn.Module, call: FunctionCall) -> Any:
    for origin in call.origins or [""]:
        if layers.kind_of(owner := _owner(host, origin)) == call.kind:
            return owner
    return host, (call.origins or [""])[0]


def _values(nest: Any) -> list[Edge]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Edge)]


def _latest(nest: Any) -> Any:
    def latest(value: Any) -> Any:
        while isinstance(value, Edge) and value.overwritten:
            value = value.overwritten
        return value

    return fx.node.map_aggregate(nest, latest)
