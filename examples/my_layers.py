"""Three formulas to start from. `my_rules.yaml`, beside this file, puts them into a model."""

import torch

import layerswap as ls


@ls.batch_norm
def l1_norm(x, layer, *, l1=True, scale=1.2533):
    """Divide by the mean absolute deviation. With `l1=False` this is exactly the stock layer."""
    if layer.training:
        mean = x.mean()
        spread = scale * (x - mean).abs().mean()
        var = spread**2 if l1 else x.var(correction=0)
        layer.track(running_mean=mean, running_var=var if l1 else x.var())
    else:
        mean, var = layer.running_mean, layer.running_var
    divisor = var.sqrt() + layer.eps if l1 else (var + layer.eps).sqrt()
    return (x - mean) / divisor * layer.weight + layer.bias


@ls.lstm(gates=("i", "f", "g", "o", "k"))
def choice_lstm(gates, state, layer, *, straight_through=False):
    """A fifth gate chooses between tanh and relu for the candidate."""
    i, f, g, o, k = gates
    _, c = state
    q = torch.round(torch.sigmoid(k))
    if straight_through:  # round has no gradient, so k learns only in this form
        q = torch.sigmoid(k) + (q - torch.sigmoid(k)).detach()
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * (q * torch.tanh(g) + (1 - q) * torch.relu(g))
    return torch.sigmoid(o) * torch.tanh(c), c


@ls.depthwise_conv
def funnel(x, layer):
    """The larger of the centre tap and the convolution."""
    return torch.maximum(x[layer.center], (x * layer.weight).sum() + layer.bias)
