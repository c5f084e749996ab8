"""Built-in depthwise convolutions."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.kinds.depthwise.decorator import depthwise_conv


@depthwise_conv
def stock_depthwise_conv(x: Tensor, layer: Any) -> Any:
    """Depthwise convolution with unchanged maths."""
    return (x * layer.weight).sum() + layer.bias


@depthwise_conv
def funnel(x: Tensor, layer: Any) -> Any:
    """The larger of the centre tap and the convolution: the core of the FReLU activation."""
    return torch.maximum(x[layer.center], (x * layer.weight).sum() + layer.bias)


@depthwise_conv(padding="causal")
def causal_conv_silu(x: Tensor, layer: Any) -> Any:
    """A convolution that sees only the past, followed by SiLU, as in Mamba."""
    return F.silu((x * layer.weight).sum() + layer.bias)


class _AdderTaps(torch.autograd.Function):
    """−|x − w|, whose gradient is the difference itself for w and the clipped difference for x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return -(x - weight).abs()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grad * (weight - x).clamp(-1, 1), grad * (x - weight)


@depthwise_conv
def adder(x: Tensor, layer: Any) -> Any:
    """AdderNet: minus the L1 distance between taps and weights, with its surrogate gradients."""
    return _AdderTaps.apply(x, layer.weight).sum() + layer.bias


@depthwise_conv(pad_value=-math.inf)
def dilation(x: Tensor, layer: Any) -> Any:
    """Morphological dilation: the largest of tap plus weight."""
    return (x + layer.weight).amax() + layer.bias


@depthwise_conv(pad_value=math.inf)
def erosion(x: Tensor, layer: Any) -> Any:
    """Morphological erosion: the smallest of tap minus weight."""
    return (x - layer.weight).amin() + layer.bias


@depthwise_conv
def weight_standardised(x: Tensor, layer: Any, *, eps: float = 1e-6) -> Any:
    """Convolve with each filter shifted to mean 0 and scaled to variance 1."""
    weight = (layer.weight - layer.weight.mean()) * torch.rsqrt(layer.weight.var(correction=0) + eps)
    return (x * weight).sum() + layer.bias


@depthwise_conv
def central_difference(x: Tensor, layer: Any, *, theta: float = 0.7) -> Any:
    """Convolve the taps less `theta` times the centre tap; `theta=0.0` is the stock layer."""
    return (x * layer.weight).sum() - x[layer.center] * (theta * layer.weight.sum()) + layer.bias


@depthwise_conv
def binary_taps(x: Tensor, layer: Any) -> Any:
    """Weights of ± their filter's mean magnitude, with a straight-through gradient where |w| ≤ 1."""
    weight = layer.weight
    size = weight.abs().mean()
    passed = torch.where(weight.abs() <= 1, weight, 0.0)
    binary = torch.where(weight >= 0, size, -size).detach() + (passed - passed.detach())
    return (x * binary).sum() + layer.bias
