"""Depthwise `Conv1d/2d/3d` with a formula."""

from __future__ import annotations

from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvNd

from layerswap.layers import functional
from layerswap.layers.base import Swapped


class _Conv(Swapped, _ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input, weight, bias)
        if input.dim() - weight.dim() in (0, -1) and input.shape[1 - weight.dim()] != self.groups:
            raise RuntimeError(
                f"Given groups={self.groups}, weight of size {list(weight.shape)}, expected "
                f"input{list(input.shape)} to have {self.groups} channels, "
                f"but got {input.shape[1 - weight.dim()]} channels instead"
            )
        geometry = (self.stride, self.padding, self.dilation)
        return functional.depthwise_conv(
            self._layerswap, self, input, weight, bias, *geometry, padding_mode=self.padding_mode
        )

    _run = _conv_forward


class Conv1d(_Conv, nn.Conv1d):
    pass


class Conv2d(_Conv, nn.Conv2d):
    pass


class Conv3d(_Conv, nn.Conv3d):
    pass
