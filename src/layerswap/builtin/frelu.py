"""FReLU, from Ma, Zhang and Sun, "Funnel Activation for Visual Recognition" (2020)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from layerswap import layers, runtime
from layerswap.builtin import stock_batch_norm, stock_depthwise_conv
from layerswap.errors import LayerSwapError
from layerswap.fold.folds import Fold
from layerswap.fold.hosts import Host
from layerswap.fold.spellings import FoldStep
from layerswap.layers.classes import add_mixin

_LAYERS = {1: (nn.Conv1d, nn.BatchNorm1d), 2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}

_STEPS = (FoldStep("maximum"),)


class FReLU(nn.Module):
    """`max(x, BatchNorm(depthwise conv(x)))` on two fused kernels. `axes` counts the spatial axes."""

    def __init__(self, channels: int, kernel_size: int = 3, axes: int = 2) -> None:
        super().__init__()
        if axes not in _LAYERS:
            raise LayerSwapError(f"FReLU takes 1, 2 or 3 spatial axes, not {axes!r}")
        conv, norm = _LAYERS[axes]
        self.conv = conv(channels, channels, kernel_size, padding="same", groups=channels, bias=False)
        self.norm = norm(channels)
        for layer, formula in ((self.conv, stock_depthwise_conv), (self.norm, stock_batch_norm)):
            if layers.kind_of(layer):  # a convolution of one channel is not depthwise
                settings = layers.Settings(runtime.Binding(formula))
                layers.check(layer, settings)
                layers.convert(layer, settings)
        Fold({True: _STEPS, False: _STEPS}).attach(vars(self.norm)["_layerswap"].binding)
        add_mixin(self, Host)

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(x, self.norm(self.conv(x)))


def frelu(channels: int, ndim: int, kernel_size: int = 3) -> FReLU | None:
    """The factory for rules. It leaves alone an activation without spatial axes, as in a classifier."""
    return FReLU(channels, kernel_size, axes=ndim - 2) if ndim > 2 else None
