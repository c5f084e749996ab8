"""Depthwise `Conv1d/2d/3d` with a formula."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvNd

from layerswap.formula import Formula
from layerswap.kinds.depthwise.functional import depthwise_conv, hashable
from layerswap.layers.base import Swapped
from layerswap.layers.extras import Extra, extras_for
from layerswap.runtime import Run, run


class _Conv(Swapped, _ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, run: Run = run) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input, weight, bias)
        rank = weight.dim()
        if input.dim() - rank in (0, -1) and input.shape[1 - rank] != self.groups:
            raise RuntimeError(
                f"Given groups={self.groups}, weight of size {list(weight.shape)}, expected "
                f"input{list(input.shape)} to have {self.groups} channels, "
                f"but got {input.shape[1 - rank]} channels instead"
            )
        return depthwise_conv(
            self,
            input,
            weight,
            bias,
            hashable(self.stride, self.padding, self.dilation),
            self.padding_mode,
            run,
        )

    _run = _conv_forward

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        return extras_for(formula, layer.out_channels)


class Conv1d(_Conv, nn.Conv1d):
    pass


class Conv2d(_Conv, nn.Conv2d):
    pass


class Conv3d(_Conv, nn.Conv3d):
    pass
