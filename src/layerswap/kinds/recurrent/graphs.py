"""An exported graph holds a recurrent layer as nodes. Here they become a call of the layer again."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx, nn

from layerswap.layers.kind import is_container

aten = torch.ops.aten

_RELU = {"nonlinearity": "relu"}
# The stock class of each op, its number of gates, and what else its constructor needs.
_STOCK: dict[Any, tuple[Any, int, dict[str, str]]] = {
    aten.lstm.input: (nn.LSTM, 4, {}),
    aten.gru.input: (nn.GRU, 3, {}),
    aten.rnn_tanh.input: (nn.RNN, 1, {}),
    aten.rnn_relu.input: (nn.RNN, 1, _RELU),
    aten.lstm_cell.default: (nn.LSTMCell, 4, {}),
    aten.gru_cell.default: (nn.GRUCell, 3, {}),
    aten.rnn_tanh_cell.default: (nn.RNNCell, 1, {}),
    aten.rnn_relu_cell.default: (nn.RNNCell, 1, _RELU),
}


def is_training(node: fx.Node) -> bool:
    return node.target in _STOCK and issubclass(_STOCK[node.target][0], nn.RNNBase) and bool(node.args[6])


def lifted(host: fx.GraphModule, node: fx.Node) -> tuple[str, nn.Module] | None:
    """The stock layer that a node was exported from, on the graph's own parameters, and its path."""
    if node.target not in _STOCK:  # its input is packed
        return None
    stock, gates, more = _STOCK[node.target]
    is_cell = issubclass(stock, nn.RNNCellBase)
    args: Any = node.args
    weights = [weight for weight in (args[2:] if is_cell else args[2]) if weight is not None]
    paths = {weight.target.rpartition(".")[0] if weight.op == "get_attr" else "" for weight in weights}
    if len(paths) != 1 or not is_container(host, path := paths.pop()):
        return None
    own: Any = host.get_submodule(path)._parameters
    names = [weight.target.rpartition(".")[2] for weight in weights]
    if sorted(names) != sorted(own):
        return None
    (width, inputs), fed_back = own[names[0]].shape, own[names[1]].shape[1]
    layer: nn.Module
    if is_cell:
        layer = stock(inputs, width // gates, bias=len(names) == 4, device="meta", **more)
    else:
        bias, depth, dropout, training, bidirectional, batch_first = args[3:]
        settings = {
            "bias": bias,
            "batch_first": batch_first,
            "dropout": dropout,
            "bidirectional": bidirectional,
        }
        settings |= {} if fed_back == width // gates else {"proj_size": fed_back}
        layer = stock(inputs, width // gates, depth, device="meta", **settings, **more)
        layer.train(training)
    if names != list(layer._parameters):
        return None
    for name in names:
        setattr(layer, name, own[name])
    return path, layer


def call_layer(graph: fx.GraphModule, path: str, nodes: list[fx.Node], layer: nn.Module) -> None:
    """Put `layer` where the graph keeps its parameters, and have `nodes` call it."""
    graph.set_submodule(path, layer)
    for node in nodes:
        x, state = node.args[:2]
        state = tuple(state) if isinstance(state, list | tuple) else state
        fresh = all(
            _is_untouched_zeros(part, nodes) for part in (state if isinstance(state, tuple) else [state])
        )
        with graph.graph.inserting_before(node):
            result = graph.graph.call_module(path, (x,) if fresh else (x, state))
            if isinstance(layer, nn.GRUCell | nn.RNNCell):
                node.replace_all_uses_with(result)
            parts = [graph.graph.call_function(operator.getitem, (result, index)) for index in (0, 1)]
            if isinstance(layer, nn.LSTM):
                parts[1:] = [
                    graph.graph.call_function(operator.getitem, (parts[1], index)) for index in (0, 1)
                ]
        for user in list(node.users):
            user.replace_all_uses_with(parts[user.args[1]])  # type: ignore[index]
            graph.graph.erase_node(user)
        graph.graph.erase_node(node)


def _is_untouched_zeros(node: Any, readers: list[fx.Node]) -> bool:
    return node.target in (aten.zeros.default, torch.zeros) and all(user in readers for user in node.users)
