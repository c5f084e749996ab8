"""Rewriting the nodes of a `GraphModule`. The caller recompiles it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from layerswap.find.graphs import is_training
from layerswap.layers.site import CallSite, spelling


def call_site(graph: fx.GraphModule, path: str, nodes: list[fx.Node]) -> CallSite:
    """Have `nodes` call a `CallSite` with the arguments that they gave their function.

    The bare module in which the graph keeps a former layer's tensors becomes that site, so its name and the
    keys of added tensors are what they would be in the model.
    """
    site: Any = dict(graph.named_modules()).get(path)
    if site is None:
        graph.add_module(path, site := nn.Module())
    site.__class__ = CallSite
    site.function = spelling(nodes[0].target)
    site.training = is_training(graph)
    for node in nodes:
        retarget(node, "call_module", path)
    return site  # type: ignore[no-any-return]


def callers(model: nn.Module, layer: nn.Module) -> Iterator[tuple[fx.GraphModule, fx.Node]]:
    """Each node in `model` that calls `layer`."""
    for graph in model.modules():
        if isinstance(graph, fx.GraphModule):
            for node in graph.graph.find_nodes(op="call_module"):
                if graph.get_submodule(node.target) is layer:
                    yield graph, node


def retarget(node: fx.Node, op: str, target: Any) -> None:
    """Put a node with another target in the place of `node`. A graph indexes its nodes by their ops."""
    graph = node.graph
    with graph.inserting_after(node):
        new = graph.create_node(op, target, node.args, node.kwargs, name=node.name)
    new.meta = node.meta
    node.replace_all_uses_with(new)
    graph.erase_node(node)
