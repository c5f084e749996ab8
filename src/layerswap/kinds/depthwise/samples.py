"""Made-up convolutions, for the checks."""

from __future__ import annotations

from torch import nn

from layerswap.backends.probes import Draws
from layerswap.errors import LayerSwapError
from layerswap.kinds.depthwise.functional import STOCK_CLASSES
from layerswap.kinds.samples import Samples, Sizing
from layerswap.programs.formulas import FormulaCall


class DepthwiseSamples(Samples):
    stock_formula = "stock_depthwise_conv"
    ranks = (3, 4, 5)
    shown = (8, 64, 32, 32)
    checked = (3, 19, 13, 21)
    timed = {"cpu": (8, 48, 28, 28), "cuda": (16, 64, 28, 28)}

    def stock_layer(self, sample: Sizing) -> nn.Module:
        channels, padding = sample.shape[1], sample.kernel_size // 2 * sample.dilation
        if channels < 2:
            raise LayerSwapError("a depthwise convolution has at least 2 channels")
        window = (sample.kernel_size, sample.stride, padding, sample.dilation)
        return STOCK_CLASSES[len(sample.shape) - 2](channels, channels, *window, groups=channels)  # type: ignore[no-any-return]

    def describe(self, sample: Sizing) -> list[str]:
        return [
            *super().describe(sample),
            "k" + "×".join([str(sample.kernel_size)] * (len(sample.shape) - 2)),
        ]

    def probes(self, call: FormulaCall, draws: Draws) -> list[FormulaCall]:
        least = [window.span - window.before - window.after for window in call.geometry.windows]
        made = {"weight": draws.weight(call.tensors["weight"]), "x": draws.image(call.x, least)}
        return [call.with_tensors(draws.operands(call, made))]


SAMPLES = {"depthwise_conv": DepthwiseSamples()}
