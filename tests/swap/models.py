"""Small models that misbehave as real ones do, and formulas whose effect is plain to see."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import layerswap as ls


@ls.batch_norm(params={"shift": ls.Param(init=1.0)})
def shifted_norm(x, layer):
    mean, var = (x.mean(), x.var(correction=0)) if layer.training else (layer.running_mean, layer.running_var)
    if layer.training:
        layer.track(running_mean=mean, running_var=x.var())
    return (x - mean) * torch.rsqrt(var + layer.eps) * layer.weight + layer.bias + layer.shift


@ls.depthwise_conv
def doubled_conv(x, layer):
    return 2 * ((x * layer.weight).sum() + layer.bias)


def swap(model, rules, backend="eager", **kwargs):
    """Eagerly: these tests are about which maths runs where, and a kernel costs a compile."""
    return ls.swap_layers(model, rules, backend=backend, **kwargs)


def twins(model):
    return model, copy.deepcopy(model)


def names(rows, **where):
    return [row.name for row in rows if all(getattr(row, key) == value for key, value in where.items())]


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.ReLU())


def image(*shape):
    return torch.randn(shape or (3, 4, 6, 6))


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
        return x.tanh()


class Mixer(nn.Module):
    """Never calls its convolution, and does not trace."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, groups=4)

    def forward(self, x):
        for _ in range(x.shape[0] - x.shape[0] + 1):
            x = convolve(x, self.conv.weight.squeeze(1), self.conv.bias)
        return x


def convolve(x, taps, bias):
    return F.conv1d(x, weight=taps.unsqueeze(1), bias=bias, padding=1, groups=len(taps))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(4, 1, 3, 3))
        self.dense = nn.Parameter(torch.randn(4, 4, 1, 1))
        self.gain = nn.Parameter(torch.rand(4))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("var", torch.ones(4))

    def forward(self, x):
        x = F.conv2d(F.conv2d(x, self.dense), self.taps, padding=1, groups=4)
        return F.batch_norm(x, self.mean, self.var, self.gain, training=self.training)
