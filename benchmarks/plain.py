"""The benchmarked maths as one would write it without layerswap, in whole-tensor PyTorch.

Each function takes a swapped layer, for its weights alone, and the input.
"""

import torch
import torch.nn.functional as F

from layerswap.checks.plain import choice_lstm, funnel, l1_norm  # noqa: F401


def causal_conv_silu(layer, x):
    return F.silu(
        F.conv1d(F.pad(x, (layer.kernel_size[0] - 1, 0)), layer.weight, layer.bias, groups=layer.groups)
    )


def stock_lstm(layer, from_input, h, c):
    i, f, g, o = torch.addmm(from_input, h, layer.weight_hh_l0.t()).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def peephole(layer, from_input, h, c):
    i, f, g, o = torch.addmm(from_input, h, layer.weight_hh_l0.t()).chunk(4, 1)
    c = (f + layer.peep_l0[1] * c).sigmoid() * c + (i + layer.peep_l0[0] * c).sigmoid() * g.tanh()
    return (o + layer.peep_l0[2] * c).sigmoid() * c.tanh(), c


def zoneout(layer, from_input, h, c):
    new_h, new_c = stock_lstm(layer, from_input, h, c)
    return torch.where(torch.rand_like(h) < 0.05, h, new_h), torch.where(torch.rand_like(c) < 0.5, c, new_c)


def layer_norm_lstm(layer, from_input, h, c):
    """Without the gains and shifts, which only favours this version."""
    from_hidden = h @ layer.weight_hh_l0.t()
    gates = F.layer_norm(from_input, from_input.shape[1:]) + F.layer_norm(from_hidden, from_hidden.shape[1:])
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * F.layer_norm(c, c.shape[1:]).tanh(), c
