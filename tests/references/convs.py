"""The built-in depthwise convolutions on whole tensors, written without layerswap.

REFERENCES[name](x, tensors, options, *, stride, padding, dilation) -> y

x is [N, C, *] with 1, 2 or 3 spatial axes. `tensors` has weight [C_out, 1, *] and perhaps bias.
The geometry is given as the stock layer takes it: numbers, tuples, or "same" and "valid".
"""

import itertools
import math

import torch
import torch.nn.functional as F

REFERENCES = {}


class Conv:
    """One call's input, with a channel for each filter, and its geometry."""

    def __init__(self, x, weight, bias, stride, padding, dilation):
        self.axes = x.dim() - 2
        self.x = x.repeat_interleave(len(weight) // x.shape[1], dim=1)
        self.kernel, self.stride, self.dilation = weight.shape[2:], self.each(stride), self.each(dilation)
        self.bias = 0 if bias is None else bias.reshape(-1, *[1] * self.axes)
        self.reach = [d * (k - 1) for d, k in zip(self.dilation, self.kernel, strict=True)]
        if padding == "same":
            self.pads = [(r // 2, r - r // 2) for r in self.reach]
        else:
            self.pads = [(p, p) for p in self.each(0 if padding == "valid" else padding)]

    def each(self, value):
        return (value,) * self.axes if isinstance(value, int) else tuple(value)

    def padded(self, value=0.0):
        return F.pad(self.x, [side for pair in reversed(self.pads) for side in pair], value=value)

    def __call__(self, weight):
        conv = (F.conv1d, F.conv2d, F.conv3d)[self.axes - 1]
        return conv(self.padded(), weight, None, self.stride, 0, self.dilation, len(weight)) + self.bias

    def shifted(self, x, tap):
        """What one tap sees at every output position."""
        axes = zip(tap, self.dilation, x.shape[2:], self.reach, self.stride, strict=True)
        return x[(..., *(slice(t * d, t * d + size - r, s) for t, d, size, r, s in axes))]

    def centre(self):
        return self.shifted(self.padded(), [(k - 1) // 2 for k in self.kernel])

    def taps(self, weight, pad_value=0.0):
        """Inputs as [K, N, C_out, *] and the weights that go with them."""
        x = self.padded(pad_value)
        windows = torch.stack([self.shifted(x, tap) for tap in itertools.product(*map(range, self.kernel))])
        return windows, weight.flatten(1).T.reshape(len(windows), 1, -1, *[1] * self.axes)


def reference(maths):
    def run(x, tensors, options, *, stride, padding, dilation):
        conv = Conv(x, tensors["weight"], tensors.get("bias"), stride, padding, dilation)
        return maths(conv, tensors["weight"], **options)

    REFERENCES[maths.__name__] = run
    return maths


def with_gradient_of(surrogate, value):
    return value.detach() + (surrogate - surrogate.detach())


@reference
def stock_depthwise_conv(conv, weight):
    return conv(weight)


@reference
def funnel(conv, weight):
    return torch.max(conv.centre(), conv(weight))


@reference
def causal_conv_silu(conv, weight):
    conv.pads = [(reach, 0) for reach in conv.reach]
    y = conv(weight)
    return y * y.sigmoid()


@reference
def adder(conv, weight):
    """The surrogate gradients are those of a Huber loss for x and of a squared error for the weights."""
    x, w = torch.broadcast_tensors(*conv.taps(weight))
    surrogate = F.huber_loss(x, w.detach(), reduction="none") + (x.detach() - w).square() / 2
    return -with_gradient_of(surrogate, (x - w).abs()).sum(0) + conv.bias


@reference
def dilation(conv, weight):
    x, w = conv.taps(weight, -math.inf)
    return torch.amax(x + w, 0) + conv.bias


@reference
def erosion(conv, weight):
    x, w = conv.taps(weight, math.inf)
    return -torch.amax(w - x, 0) + conv.bias


@reference
def weight_standardised(conv, weight, eps):
    return conv(F.layer_norm(weight, weight.shape[1:], eps=eps))


@reference
def central_difference(conv, weight, theta):
    x, w = conv.taps(weight)
    return theta * ((x - conv.centre()) * w).sum(0) + (1 - theta) * (x * w).sum(0) + conv.bias


@reference
def binary_taps(conv, weight):
    rows = weight.flatten(1)
    binary = rows.abs().mean(1, keepdim=True) * (2 * (rows >= 0) - 1)
    return conv(with_gradient_of(rows * (rows.abs() <= 1), binary).reshape(weight.shape))
