"""Which layer feeds which, for the `after` and `before` of a rule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from torch import fx, nn

from layerswap.find.calls import join
from layerswap.find.dataflow import Edge, Flow, Op
from layerswap.find.trace import Trace, trace

_SHAPE_ONLY = {"getattr", "sym_size", "assert", "assert_tensor_metadata"}


class Neighbour(NamedTuple):
    """One call of a leaf module or of a function."""

    name: str
    types: tuple[str, ...]
    node: fx.Node | None = None  # if it is a function


def function_name(node: fx.Node) -> str:
    """`relu` for `F.relu`, `x.relu_()` and `aten.relu.default` alike."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    name = name.partition(".")[0].strip("_")
    return "add" if name == "iadd" else name


class Neighbours:
    """A key is a module, a graph's node, or a call site as (host, origin). Nothing is traced until asked."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def after(self, keys: Iterable[object]) -> list[Neighbour]:
        reads = [edge for key in keys for edges, _ in self._edges[key] for edge in edges]
        return [*self._next_to(reads, forwards=False)]

    def before(self, keys: Iterable[object]) -> list[Neighbour]:
        results = [edge for key in keys for _, edges in self._edges[key] for edge in edges]
        return [*self._next_to(results, forwards=True)]

    @cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self._model.named_modules()}

    @cached_property
    def _edges(self) -> dict[object, list[tuple[list[Edge], list[Edge]]]]:
        """What each call of a key reads, and what it makes."""
        flow, edges = Flow(self._model, cache(_traces)), defaultdict[object, Any](list)
        for frame in flow.frames:
            edges[frame.module].append((frame.reads, frame.results))
        for op in flow.ops:
            sites = [(op.frame.module, origin) for origin in _origins(op)]
            for key in (op.node, *sites, _owner(op)):
                edges[key].append((op.reads, [op.result]))
        return edges

    def _next_to(self, edges: Iterable[Edge], forwards: bool) -> Iterator[Neighbour]:
        for op in (op for edge in edges for op in (edge.readers if forwards else [edge.maker]) if op):
            if op.is_module:
                yield Neighbour(self._names[op.frame.module], _class_names(op.frame.module))
            elif op.name == "getitem":
                yield from self._next_to([op.result] if forwards else op.reads, forwards)
            elif op.node and function_name(op.node) not in _SHAPE_ONLY:
                yield self._function(op, op.node)

    def _function(self, op: Op, node: fx.Node) -> Neighbour:
        host, function = self._names[op.frame.module], function_name(node)
        if (owner := _owner(op)) is not None:
            return Neighbour(self._names[owner], (*_class_names(owner), function))
        # torch.export notes which layer a node came from.
        path, cls = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        if str(cls).startswith("torch.nn.modules."):
            return Neighbour(join(host, path), (cls.rpartition(".")[2], function), node)
        return Neighbour(join(host, node.name), (function,), node)


def _traces(module: nn.Module) -> Trace | None:
    """A module counts as one neighbour unless it has children or makes a stock layer's call."""
    is_stock = str(getattr(type(module).forward, "__module__", "")).startswith(("torch.nn.", "layerswap."))
    is_identity = type(module) is nn.Identity
    if is_stock and not (is_identity or module._modules.keys() - {"parametrizations"}):
        return None
    found = trace(module)
    return (
        found if is_identity or found.calls or module._modules or isinstance(module, fx.GraphModule) else None
    )


def _origins(op: Op) -> list[str]:
    return [*(op.call.origins or [""])] if op.call else []


def _owner(op: Op) -> nn.Module | None:
    """A stock function stands for the layer whose weights it takes."""
    return op.frame.module.get_submodule(_origins(op)[0].rpartition(".")[0]) if op.call else None


def _class_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(cls.__name__ for cls in type(module).__mro__)
