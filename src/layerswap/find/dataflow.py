"""A model's operations in the order of their running: the traces of its modules, each inlined."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from layerswap.find.calls import FunctionCall
from layerswap.find.trace import Trace
from layerswap.layers.reach import users_class
from layerswap.torch_private.trees import tree_leaves

_SHAPE = {"shape", "ndim", "dim", "numel", "size"}  # these read no values


@dataclass(eq=False)
class Frame:
    """One call of a module."""

    module: nn.Module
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
    overwritten: Edge | None = None  # by a step in place


@dataclass(eq=False)
class Op:
    """One call of a function, or of a module that is taken whole."""

    name: str
    frame: Frame  # a module's own, or that of the code that calls the function
    reads: list[Edge] = field(default_factory=list)
    node: fx.Node | None = None  # of a function
    call: FunctionCall | None = None  # if the function is a stock layer's
    is_module: bool = False
    result: Edge = field(default_factory=Edge)


class Flow:
    """`traces` gives a path through a module, or None if it is to be taken whole."""

    def __init__(self, model: nn.Module, traces: Callable[[nn.Module], Trace | None]) -> None:
        self.ops: list[Op] = []
        self.frames: list[Frame] = []
        self._traces = traces
        self._reached: set[nn.Module] = set()
        for module in model.modules():  # what no trace has reached is followed on its own
            if module not in self._reached and users_class(module).forward is not nn.Module.forward:
                self._call(Frame(module, None), (Edge(),), {})

    def _emit(self, name: str, frame: Frame, reads: Any = (), **fields: Any) -> Op:
        self.ops.append(op := Op(name, frame, reads=_values(reads), **fields))
        op.result.maker = op
        for value in op.reads:
            value.readers.append(op)
        return op

    def _call(self, frame: Frame, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        module = frame.module
        self._reached.add(module)
        self.frames.append(frame)
        frame.reads = _values((args, kwargs))
        is_recursive = any(outer.module is module for outer in frame.stack[:-1])
        trace = None if is_recursive else self._traces(module)
        if trace:
            result = self._inline(frame, trace, args, kwargs)
        if not (trace and trace.finished):
            result = self._emit(users_class(module).__name__, frame, (args, kwargs), is_module=True).result
        frame.results = _values(result)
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
            elif node.op == "output":
                return read(node.args[0])
            elif node.op == "get_attr":
                env[node] = None
            elif node.op == "call_module":
                child = Frame(module.get_submodule(node.target), frame)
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
        op = self._emit(name, frame, (args, kwargs), node=node, call=call)
        in_place = name.endswith("_") or func is operator.iadd or kwargs.get("inplace")
        if in_place and args and isinstance(args[0], Edge):
            args[0].overwritten = op.result
        return op.result


def _values(nest: Any) -> list[Edge]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Edge)]


def _latest(nest: Any) -> Any:
    def latest(value: Any) -> Any:
        while isinstance(value, Edge) and value.overwritten:
            value = value.overwritten
        return value

    return fx.node.map_aggregate(nest, latest)
