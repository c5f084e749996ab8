"""The models behind the stored exported programs. Loading one takes a like model: keep them as they are."""

import torch
import torch.nn.functional as F
from torch import fx, nn

import layerswap as ls
from tests.compat import models


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


class Unrolled(nn.Module):
    """Steps of each form: a module, a closure with tensors of each sample, and a function with constants."""

    def __init__(self):
        super().__init__()
        self.cell, self.gain = nn.GRUCell(6, 6), nn.Parameter(torch.randn(6))
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(12, 6))

    def forward(self, x):
        xs, start = x[0], x.new_zeros(5, 6)
        context = xs.sum(0)

        def closure(x, h):
            h = F.layer_norm(self.mix(torch.cat([x, h], 1)), (6,)) * self.gain.sigmoid() + context
            return (h, x), h.tanh()

        def spiking(x, v, leak, weights):
            fired = Spike.apply(v - 0.5)
            return fired, leak * v + x @ weights["input"] - fired

        ys, h = ls.unroll(self.cell, xs, start, lengths=torch.tensor([4, 1, 2, 4, 3]), strict=True)
        (ys, _), h = ls.unroll(closure, ys, h, reverse=True, strict=True)
        return ls.unroll(spiking, ys, h, 0.9, {"input": self.cell.weight_hh[:6]}, strict=True)[1]


class Listed(nn.Module):
    """A step whose weights have several names, of which version 2 chose by its own rule."""

    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Parameter(torch.randn(6, 6))
        self.listed = nn.ParameterList([self.first, torch.randn(6)])
        self.gain = self.listed[1]

    def step(self, x, h):
        return torch.tanh(x * self.gain + h @ self.listed[0] + x @ self.second)

    def forward(self, x):
        return ls.unroll(self.step, x[0], x.new_zeros(5, 6), strict=True)[1]


class Subclassed(ls.layer_class(nn.BatchNorm2d, "l1_norm")):
    """A pickle names it once it has been restored."""


def layers():
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.ReLU())
    folded = ls.swap_layers(fx.symbolic_trace(block).double(), ["funnel", {"use": "l1_norm", "fold": True}])
    norms = ls.swap_layers(models.OtherNorms().double(), ["evonorm_s0", "stock_all"])
    return nn.Sequential(folded, norms)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.others = models.Recurrent(), models.Gated()

    def forward(self, x):
        return self.lstm(x) + self.others(x)


EXPORTED = {
    "layers": layers,
    "cells": lambda: ls.swap_layers(Cells().double(), ["peephole", "layer_norm_gru", "stock_rnn"]),
    "unrolled": lambda: Unrolled().double(),
    "listed": lambda: Listed().double(),
}
