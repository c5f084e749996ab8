"""Swapped copies of stock layers, and comparisons between the two."""

import copy

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import layerswap as ls
from layerswap import layers, runtime
from tests.references import cells, convs, norms


def swapped(stock, formula, *, backend="auto", restart_states=False, **options):
    layer = copy.deepcopy(stock)
    settings = layers.Settings(runtime.Binding(formula, options, backend=backend), restart_states)
    layers.check(layer, settings)
    layers.convert(layer, settings)
    return layer


def shaken(model):
    """The model with no tensor left at a start value that could hide a fault."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 4)
    return model


def unmarked(state):
    """A model's tensors by name, without the keys that name its formulas."""
    return {key: value for key, value in dict(state).items() if ".formula_" not in f".{key}"}


def tensors_in(value):
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, ls.State):
        return [value.h, value.c, *value.extra.values()]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [] if value is None else [value]


def loss_of(result):
    """A loss to which each element adds in its own way."""
    return sum((t * torch.arange(t.numel()).sin().view(t.shape)).sum() for t in tensors_in(result))


def step(model, *args, call=None):
    """All that a forward and a backward pass leave behind."""
    result = (model if call is None else call)(*args)
    leaves = [t for t in (*tensors_in(args), *model.parameters()) if t.requires_grad]
    grads = torch.autograd.grad(loss_of(result), leaves, materialize_grads=True)
    buffers = [buffer.clone() for buffer in unmarked(model.named_buffers()).values()]
    return {"result": tensors_in(result), "grads": grads, "buffers": buffers}


def assert_same_step(layer, stock, *args):
    torch.manual_seed(1)
    found = step(layer, *args)
    torch.manual_seed(1)
    assert_close(found, step(stock, *args))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


class Net(nn.Module):
    """One layer of each kind."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1, groups=4)
        self.norm = nn.BatchNorm1d(4)
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    def forward(self, x):
        return self.lstm(self.norm(self.conv(x)).transpose(1, 2))[0]


def swapped_net(backend="auto", dtype=torch.float64):
    rules = [
        {"match": {"kind": "depthwise_conv"}, "use": "funnel"},
        {"match": {"kind": "batch_norm"}, "use": "l1_norm"},
        {"match": {"kind": "lstm"}, "use": "peephole"},
    ]
    return shaken(ls.swap_layers(Net().to(dtype), rules, backend=backend))


def reference_net(net, x, tensors=None):
    """What `swapped_net` must compute, in plain PyTorch. It leaves the buffers alone."""
    tensors = {**net.state_dict(keep_vars=True), **(tensors or {})}
    conv, norm, lstm = (
        {key.partition(".")[2].removesuffix("_l0"): t for key, t in tensors.items() if key.startswith(name)}
        for name in ("conv", "norm", "lstm")
    )
    x = convs.REFERENCES["funnel"](x, conv, {}, stride=1, padding=1, dilation=1)
    settings = {"training": net.training, "inputs": {}}
    x, _ = norms.REFERENCES["l1_norm"](x, norm, dict(net.norm.options), eps=1e-5, momentum=0.1, **settings)
    zeros = x.new_zeros(len(x), 5)
    y, _ = cells.REFERENCES["peephole"](x.permute(2, 0, 1), (zeros, zeros), lstm, {}, noise={}, **settings)
    return y.transpose(0, 1)
