"""FReLU, from Ma, Zhang and Sun, "Funnel Activation for Visual Recognition" (2020)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from layerswap import layers, ops
from layerswap.builtin import stock_batch_norm, stock_depthwise_conv


class FReLU(nn.Module):
    """`max(x, BatchNorm(depthwise conv(x)))` for `[N, channels, H, W]`, on fused kernels."""

    def __init__(self, channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size, padding="same", groups=channels, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        for layer, formula in ((self.conv, stock_depthwise_conv), (self.norm, stock_batch_norm)):
            if layers.kind_of(layer):  # a convolution of one channel is not depthwise
                settings = layers.Settings(ops.Binding(formula))
                layers.check(layer, settings)
                layers.convert(layer, settings)

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(x, self.norm(self.conv(x)))
