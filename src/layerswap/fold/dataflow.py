"""A model's operations in the order of their running: the traces of its modules, each inlined."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from layerswap import layers, torch_private
from layerswap.find.calls import FunctionCall
from layerswap.find.trace import Trace, paths
from layerswap.fold.sequences import runs_in_turn
from layerswap.fold.steps import ACTIVATIONS, step_of
from layerswap.layers.reach import reach_of, users_class
from layerswap.layers.site import CallSite

_LOOKED_INTO: tuple[type, ...] = (nn.Identity, *(module for module, _ in ACTIVATIONS.values()))
_SHAPE = {"shape", "ndim", "dim", "numel", "size"}  # what a pending tensor knows of itself


@dataclass(eq=False)
class Frame:
    """One call of a module."""

    module: nn.Module
    path: tuple[str, ...]  # from the root of its flow
    caller: Frame | None

    @property
    def stack(self) -> list[Frame]:
        return [*self.caller.stack, self] if self.caller else [self]


@dataclass(eq=False)
class Value:
    maker: Op | None = None
    readers: list[Op] = field(default_factory=list)
    crossed: list[tuple[Frame, bool]] = field(default_factory=list)  # each frame, and whether on the way in
    overwritten: Value | None = None  # by a step in place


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
    result: Value = field(default_factory=Value)
    is_barrier: bool = False  # nothing may stay pending across it
    touches: nn.Module | None = None  # it is only a use of one of this module's tensors
    enters: bool = False  # it is only the start of its frame


class Traces:
    """The ways through each module's `forward`. None, for one that is taken whole."""

    def __init__(self, whole: Container[nn.Module]) -> None:
        self._whole = whole
        self._known: dict[tuple[nn.Module, bool | None], list[Trace] | None] = {}
        self.most = 1  # ways through any one module so far

    def of(self, module: nn.Module, training: bool) -> list[Trace] | None:
        reach = reach_of(module)
        has_modes = "training" in reach.names or any("training" in path for path in reach.attributes)
        key = (module, training if has_modes else None)
        if key not in self._known:
            self._known[key] = found = self._trace(module, training, reach.defined)
            self.most = max(self.most, len(found or ()))
        return self._known[key]

    def _trace(self, module: nn.Module, training: bool, has_code: bool) -> list[Trace] | None:
        if module in self._whole or isinstance(module, fx.GraphModule | torch.jit.ScriptModule | CallSite):
            return None
        if "forward" in vars(module) and not layers.is_plain_forward(module, module.forward):
            return []
        if runs_in_turn(users_class(module)):
            return [_in_turn(module._modules)]
        has_children = module._modules.keys() - {"parametrizations"}
        if not (has_code or has_children or isinstance(module, _LOOKED_INTO)):
            return None
        return [trace for trace in paths(module, training=training) if trace.finished]


def _in_turn(children: Iterable[str]) -> Trace:
    graph = fx.Graph()
    node = graph.placeholder("input")
    for name in children:
        node = graph.call_module(name, (node,))
    graph.output(node)
    return Trace(graph, [], finished=True, guessed=False)


class Flow:
    """Takes the `way`th path through each module that branches on a tensor, or its last."""

    def __init__(self, model: nn.Module, traces: Traces, training: bool, way: int) -> None:
        self.ops: list[Op] = []
        self._traces, self._training, self._way = traces, training, way
        self._reached: set[nn.Module] = set()
        self._start(model, "it is returned")

    def _start(self, module: nn.Module, beyond: str) -> None:
        """Follow on its own what no trace has reached. `beyond` says why its result is not followed."""
        if module not in self._reached and users_class(module).forward is not nn.Module.forward:
            frame = Frame(module, (), None)
            self._emit(beyond, frame, self._call(frame, (Value(),), {}), is_barrier=True)
            name = users_class(module).__name__
            traces = self._traces.of(module, self._training)
            beyond = f"the forward of {name} " + (
                "does not trace" if traces == [] else "is not seen to call it"
            )
        elif module in self._reached and self._traces.of(module, self._training) == []:
            beyond = f"the forward of {users_class(module).__name__} does not trace"
        self._reached.add(module)
        for child in module.children():
            self._start(child, beyond)

    def _emit(self, name: str, frame: Frame, reads: Any = (), **fields: Any) -> Op:
        self.ops.append(op := Op(name, frame, len(self.ops), **fields))
        op.result.maker = op
        for value in _values(reads):
            value.readers.append(op)
        return op

    def _call(self, frame: Frame, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        module = frame.module
        self._reached.add(module)
        for value in _values((args, kwargs)):
            value.crossed.append((frame, True))
        traces = self._traces.of(module, self._training)
        if traces and all(outer.module is not module for outer in frame.stack[:-1]):
            self._emit(users_class(module).__name__, frame, enters=True)
            result = self._inline(frame, traces[min(self._way, len(traces) - 1)], args, kwargs)
        else:
            layer = module if traces is None and layers.kind_of(module) else None
            name = users_class(module).__name__ + (", whose forward does not trace," if traces == [] else "")
            result = self._emit(name, frame, (args, kwargs), args=args, layer=layer).result
        for value in _values(result):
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
                env[node] = given.pop(0) if given else kwargs.pop(node.target, Value())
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
        if func in (operator.getitem, getattr) and not isinstance(args[0], Value):
            with suppress(LookupError, TypeError, AttributeError):  # one of several results
                return args[0][args[1]] if isinstance(args[0], dict) else func(*args)
        layer = None if call is None else _layer_of(frame.module, call)
        op = self._emit(name, frame, (args, kwargs), func=func, args=args, kwargs=kwargs, layer=layer)
        found = step_of(func, args, kwargs)
        if (found[1] if found else name.endswith("_")) and args and isinstance(args[0], Value):
            args[0].overwritten = op.result
        return op.result


def _owner(module: nn.Module, origin: str) -> nn.Module:
    return module.get_submodule(origin.rpartition(".")[0])


def _layer_of(host: nn.Module, call: FunctionCall) -> Any:
    for origin in call.origins or [""]:
        if layers.kind_of(owner := _owner(host, origin)) == call.kind:
            return owner
    return host, (call.origins or [""])[0]


def _values(nest: Any) -> list[Value]:
    return [leaf for leaf in torch_private.tree_leaves(nest) if isinstance(leaf, Value)]


def _latest(nest: Any) -> Any:
    def latest(value: Any) -> Any:
        while isinstance(value, Value) and value.overwritten:
            value = value.overwritten
        return value

    return fx.node.map_aggregate(nest, latest)
