"""Built-in formulas on group, instance, layer and RMS norms, in whole-tensor PyTorch and without layerswap.

`expected(name, layer, x, **sides)` takes its weights and settings from `layer`. Side inputs broadcast.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Norm:
    def __init__(self, layer, x):
        self.layer, self.shape = layer, x.shape
        self.eps = torch.finfo(torch.float32).eps if layer.eps is None else layer.eps
        if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
            self.count, self.along = math.prod(layer.normalized_shape), layer.normalized_shape
        else:
            groups = getattr(layer, "num_groups", x.shape[1])
            self.count, self.along = x[0].numel() // groups, (-1, *[1] * (x.ndim - 2))

    def over(self, reduction, values):
        """`reduction` of all that is normalised together, at each element."""
        rows = values.expand(self.shape).reshape(-1, self.count)
        return reduction(rows, 1, keepdim=True).expand_as(rows).reshape(self.shape)

    def __getitem__(self, name):
        return getattr(self.layer, name).reshape(self.along)

    def affine(self, y):
        y = y if self.layer.weight is None else y * self["weight"]
        return y if getattr(self.layer, "bias", None) is None else y + self["bias"]

    def centred(self, x):
        return x - self.over(torch.mean, x)

    def deviation(self, x):
        return (self.over(torch.mean, self.centred(x) ** 2) + self.eps) ** 0.5


def standard(x, norm):
    return norm.affine(norm.centred(x) / norm.deviation(x))


def l1_norm(x, norm):
    return norm.affine(norm.centred(x) / (1.2533 * norm.over(torch.mean, norm.centred(x).abs()) + norm.eps))


def range_norm(x, norm):
    spread = (
        (norm.over(torch.amax, x) - norm.over(torch.amin, x)) * 0.5402 / (2 * math.log(norm.count)) ** 0.5
    )
    return norm.affine(norm.centred(x) / (spread + norm.eps))


def masked_norm(x, norm, mask):
    count = norm.over(torch.sum, mask).clamp(min=1)
    centred = x - norm.over(torch.sum, x * mask) / count
    return mask * norm.affine(centred / (norm.over(torch.sum, mask * centred**2) / count + norm.eps) ** 0.5)


REFERENCES = {
    **dict.fromkeys(("stock_group_norm", "stock_instance_norm", "stock_layer_norm"), standard),
    "stock_rms_norm": lambda x, norm: norm.affine(x / (norm.over(torch.mean, x**2) + norm.eps) ** 0.5),
    "l1_norm": l1_norm,
    "range_norm": range_norm,
    "masked_norm": masked_norm,
    "mean_only_norm": lambda x, norm: norm.affine(norm.centred(x)),
    "norm_act": lambda x, norm: F.relu(standard(x, norm)),
    "evonorm_s0": lambda x, norm: norm.affine(x * (norm["v"] * x).sigmoid() / norm.deviation(x)),
    "dynamic_tanh": lambda x, norm: norm.affine((norm.layer.alpha * x).tanh()),
    "dice": lambda x, norm: torch.lerp(norm["alpha"] * x, x, standard(x, norm).sigmoid()),
    "modulated_norm": lambda x, norm, gain=1, shift=0: standard(x, norm) * gain + shift,
}


def expected(name, layer, x, **sides):
    return REFERENCES[name](x, Norm(layer, x), **sides)
