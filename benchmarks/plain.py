"""The benchmarked maths as one would write it without layerswap, in whole-tensor PyTorch.

Each function takes a swapped layer, for its weights alone, and the input.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm


def l1_norm(layer, x):
    rows, shape = x, (-1, *[1] * (x.ndim - 2))
    dims = (0, *range(2, x.ndim))[isinstance(layer, _InstanceNorm) :]
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        dims, shape = (-1,), (-1,)
    elif isinstance(layer, nn.GroupNorm):
        rows, dims = x.unflatten(1, (layer.num_groups, -1)), tuple(range(2, x.ndim + 1))
        shape = (layer.num_groups, *shape)
    centred = rows - rows.mean(dims, keepdim=True)
    spread = 1.2533 * centred.abs().mean(dims, keepdim=True) + layer.eps
    y = centred * (layer.weight.view(shape) / spread)
    return (y + layer.bias.view(shape) if hasattr(layer, "bias") else y).reshape(x.shape)


def funnel(layer, x):
    y = torch.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, groups=layer.groups)
    return torch.maximum(x[..., :: layer.stride[0], :: layer.stride[1]], y)


def choice_lstm(layer, from_input, h, c):
    i, f, g, o, k = torch.addmm(from_input, h, layer.weight_hh_l0.T).chunk(5, 1)
    q = torch.round(k.sigmoid())
    c = f.sigmoid() * c + i.sigmoid() * (q * g.tanh() + (1 - q) * g.relu())
    return o.sigmoid() * c.tanh(), c


def whole_layer(maths, layer):
    """`maths` with the weights of `layer`. A cell runs in a loop, after the input's product."""

    def loop(x):
        is_lstm, ys = isinstance(layer, nn.LSTM), []
        state = [x.new_zeros(x.shape[1], layer.hidden_size).requires_grad_() for _ in range(1 + is_lstm)]
        bias = layer.bias_ih_l0 + layer.bias_hh_l0 if is_lstm else layer.bias_ih_l0
        for from_input in F.linear(x, layer.weight_ih_l0, bias):
            state = maths(layer, from_input, *state)
            ys.append(state[0])
        return torch.stack(ys)

    return loop if isinstance(layer, nn.RNNBase) else partial(maths, layer)


def stock_rms_norm(layer, x):
    return (
        x
        * (x.square().mean(-1, keepdim=True) + (layer.eps or torch.finfo(x.dtype).eps)).rsqrt()
        * layer.weight
    )


def stock_gru(layer, from_input, h):
    (xr, xz, xn), (hr, hz, hn) = (
        from_input.chunk(3, 1),
        F.linear(h, layer.weight_hh_l0, layer.bias_hh_l0).chunk(3, 1),
    )
    return (torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), h, (xz + hz).sigmoid()),)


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
