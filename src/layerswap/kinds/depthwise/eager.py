"""A convolution's formula, mapped over the channels and the unfolded windows."""

from __future__ import annotations

import math

import torch.nn.functional as F

from layerswap.backends.eager import Maths, in_parts
from layerswap.backends.vmap import mapped
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.layout import dense


def run(call: FormulaCall, tensors: Tensors, maths: Maths) -> Tensors:
    x, weight = tensors["x"], tensors["weight"].flatten(1)
    samples, filters, *lengths = call.geometry.output_shape(x, weight)

    def channel(operands: Tensors) -> Tensors:
        return mapped(lambda position: maths({**operands, **position}))({"x": operands["x"]})

    def unfolded(operands: Tensors) -> Tensors:
        under = F.pad(operands["x"], call.geometry.pads(), value=call.program.formula.pad_value)
        for dim, window in enumerate(call.geometry.windows, 2):
            under = under.unfold(dim, window.span, window.stride)[..., :: window.dilation]
        return mapped(channel)({**operands, "x": under.reshape(len(under), -1, weight.shape[1])})

    x = x.transpose(0, 1).repeat_interleave(filters // x.shape[1], 0)
    y = in_parts(
        unfolded, {**tensors, "x": x, "weight": weight}, samples * math.prod(lengths) * weight.shape[1]
    )["y"]
    return {"y": dense(y.reshape(filters, samples, *lengths).transpose(0, 1).to(call.x.dtype), call.x)}
