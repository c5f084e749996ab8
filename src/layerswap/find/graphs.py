"""The layers of a `GraphModule` that are nodes and not modules: all of them, after `torch.export`."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from layerswap.find.calls import FunctionCall
from layerswap.find.candidate import Candidate
from layerswap.find.inventory import Inventory
from layerswap.layers import settings_of
from layerswap.layers.calls import CALLABLE, STOCK_FUNCTIONS, Lineage, is_weight, name_arguments
from layerswap.layers.kind import LayerKind, is_container

_LAYER_OPS = {op: kind for kind in LayerKind.all() for op in kind.graph_ops}


def search(inventory: Inventory, host: Candidate) -> None:
    sites: dict[object, Any] = {}
    for call in _calls(host.module):
        assert call.node is not None
        key = (call.node.target, call.origins) if call.origins else call.node
        if call.on_weights:
            inventory.add_call_on_weights(host, call)
        elif CALLABLE[call.kind].lacks_shapes(call.attributes):
            reason = "the graph does not give the shape of its weight; swap the model before tracing it"
            inventory.add_doubt(host, call.kind, call.function, reason)
        else:
            if key not in sites:
                sites[key] = _add_site(inventory, host, call).site
            sites[key].nodes.append(call.node)
    _search_layers(inventory, host)


def _add_site(inventory: Inventory, host: Candidate, call: FunctionCall) -> Candidate:
    path, former = inventory.owner(host, call.origins[0] if call.origins else "")
    if is_container(host.module, path) and not former.claimed:
        former.claimed = True
        return inventory.add_site(host, call, path)
    found = inventory.add_site(host, call)
    found.aliases.append(former.name)
    return found


def _search_layers(inventory: Inventory, host: Candidate) -> None:
    nodes: dict[str, list[fx.Node]] = {}
    for node in host.module.graph.nodes:
        if node.op != "call_function" or node.target not in _LAYER_OPS:
            continue
        kind = _LAYER_OPS[node.target]
        if (lifted := kind.graph_ops[node.target].lifted(host.module, node)) is None:
            reason = "its input is packed or its weights are computed; swap the model before exporting it"
            found = inventory.add_doubt(host, kind.name, kind.name, reason)
            found.refusal, found.doubt = reason, None
            continue
        path, layer = lifted
        if path not in nodes:
            former = inventory.modules[host.module.get_submodule(path)]
            former.claimed = True
            found = Candidate(former.name, kind.name, layer, type(layer).__name__, inventory.neighbours)
            found.lifted = (host.module, path, nodes.setdefault(path, []))
            inventory.calls[host.module].append(found)
        nodes[path].append(node)


def _calls(host: fx.GraphModule) -> Iterator[FunctionCall]:
    """Each node that calls a norm or a depthwise convolution."""
    nodes = [
        node for node in host.graph.nodes if node.op == "call_function" and node.target in STOCK_FUNCTIONS
    ]
    if not nodes:
        return
    values, lineage = _weights(host)

    for node in nodes:
        kind, named = name_arguments(node.target, node.args, node.kwargs)
        arguments = fx.node.map_arg(named, lambda source: values.get(source, _noted(source)))
        call = FunctionCall(
            kind,
            node.target.__name__.partition(".")[0],
            dict(arguments),
            tuple(map(str, lineage.origins(values.get(CALLABLE[kind].anchor(named))) or ())),
            on_weights=values.get(named["input"]) in lineage.weights and not _was_layer(node, kind),
            node=node,
        )
        if CALLABLE[kind].may_be_layer(call.arguments):
            yield call


def _was_layer(node: fx.Node, kind: str) -> bool:
    """torch.export notes which module a node came from."""
    classes = [str(cls) for _, cls in node.meta.get("nn_module_stack", {}).values()][-1:]
    return any(f"{stock.__module__}.{stock.__name__}" in classes for stock in LayerKind.named(kind).layers)


def _noted(node: fx.Node) -> Any:
    """What export recorded of a node's value, or the node."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return torch.empty(
            [n if isinstance(n, int) else 0 for n in value.shape], dtype=value.dtype, device="meta"
        )
    return node


def _weights(host: fx.GraphModule) -> tuple[dict[fx.Node, Any], Lineage]:
    """The value, on the meta device, of each node that does not depend on the input."""
    values: dict[fx.Node, Any] = {}
    lineage = Lineage()
    for node in host.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(host)
            if isinstance(value, torch.Tensor):
                values[node] = torch.empty(value.shape, dtype=value.dtype, device="meta")
                path, _, name = node.target.rpartition(".")
                lineage.add(values[node], node.target, is_weight(host.get_submodule(path), name))
        elif node.op.startswith("call_") and node.all_input_nodes and node.op != "call_module":
            with suppress(Exception):  # it reads the input, or needs real values
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                function = getattr(type(args[0]), node.target) if node.op == "call_method" else node.target
                values[node] = function(*args, **kwargs)
                lineage.follow(function, args, kwargs, values[node])
    return values, lineage


def is_training(host: fx.GraphModule) -> bool:
    """An exported graph says it is training whatever it was exported as, so ask its nodes."""
    if not any("val" in node.meta for node in host.graph.nodes):
        return host.training
    modes = []
    for node in host.graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        modes.append(node.args[2])
    for node in host.graph.nodes:
        if node.op == "call_function" and node.target in STOCK_FUNCTIONS:
            _, arguments = name_arguments(node.target, node.args, node.kwargs)
            modes.append(arguments.get("training") and arguments.get("running_mean") is not None)
        elif node.op == "call_function" and node.target in _LAYER_OPS:
            modes.append(_LAYER_OPS[node.target].graph_ops[node.target].is_training(node))
        elif node.op == "call_module" and settings_of(layer := host.get_submodule(node.target)):
            modes.append(layer.training)
    return any(modes)
