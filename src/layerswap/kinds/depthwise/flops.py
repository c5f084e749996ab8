"""What torch counts for a stock convolution of the same sizes, by torch's own formulas."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from layerswap.programs.formulas import FormulaCall
from layerswap.torch_private.compiling import stock_flops

aten = torch.ops.aten


def _shapes(call: FormulaCall) -> tuple[Any, Any, Any]:
    x, weight = call.x, call.tensors["weight"]
    return list(x.shape), list(weight.shape), list(call.geometry.output_shape(x, weight))


def _settings(call: FormulaCall) -> tuple[Any, ...]:
    """The arguments of `aten.convolution` from the bias on."""
    _, strides, pads, _, dilations = zip(*call.geometry.windows, strict=True)
    return None, strides, pads, dilations, False, [0] * len(strides), call.x.shape[1]


def forward(call: FormulaCall) -> int:
    x, weight, y = _shapes(call)
    return stock_flops(aten.convolution, (x, weight, *_settings(call)), y)


def backward(call: FormulaCall, needs: Collection[str]) -> int:
    x, weight, y = _shapes(call)
    arguments = (y, x, weight, *_settings(call), [name in needs for name in ("x", "weight", "bias")])
    return stock_flops(aten.convolution_backward, arguments, (x, weight, None))
