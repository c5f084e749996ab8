"""Depthwise `F.conv1d/2d/3d` with a formula. `owner` holds the formula and its extra tensors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerswap import runtime
from layerswap.kinds.depthwise.geometry import geometry_of
from layerswap.layers.base import autocast_dtype, empty_result
from layerswap.layers.extras import for_each_unit
from layerswap.layers.kind import Arguments, StockFunctions
from layerswap.runtime import Binding, Run
from layerswap.torch_private.modes import func_transforms_active

aten = torch.ops.aten
STOCK_CLASSES: dict[int, Any] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_STEPS = ("stride", "padding", "dilation")
_CONV = ("input", "weight", "bias", *_STEPS, "groups")


def depthwise_conv(
    owner: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    steps: tuple[Any, ...],
    padding_mode: str = "zeros",
    run: Run = runtime.run,
) -> Tensor:
    """`steps` are the stride, the padding and the dilation."""
    strides = weight.stride()
    if input.dim() == len(strides) - 1:
        return depthwise_conv(owner, input[None], weight, bias, steps, padding_mode, run)[0]
    if (dtype := autocast_dtype(input)) is not None:
        input = input.to(dtype)
    elif input.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({input.dtype}) and weight type ({weight.dtype}) should be the same")
    binding = owner._layerswap.binding
    tensors = {"x": input, "weight": weight}
    if bias is not None:
        tensors["bias"] = bias
    for name, param in binding.formula.params.items():
        tensors[name] = for_each_unit(getattr(owner, name), param, weight.shape[0])
    if padding_mode != "zeros" or input.numel() == 0:
        geometry = geometry_of(binding.formula, input, weight, *steps)
        if input.numel() == 0:
            return empty_result(geometry.output_shape(input, weight), input, list(tensors.values())[1:])
        tensors["x"] = F.pad(input, geometry.pads(), mode=padding_mode).to(
            input.dtype
        )  # autocast pads in float32
        steps = (steps[0], None, steps[2])
    # As in the stock layer, a channels-last weight gives a channels-last result.
    if len(strides) > 3 and strides[1] == 1 < strides[0] and tensors["x"].dim() == len(strides):
        tensors["x"] = _channels_last(tensors["x"])
    return run(binding, tensors, owner.training, steps, ())[0]


def _channels_last(x: Tensor) -> Tensor:
    if func_transforms_active():  # vmap knows no memory formats
        return x
    return x.contiguous(memory_format=torch.channels_last if x.dim() == 4 else torch.channels_last_3d)


class ConvFunctions(StockFunctions):
    label = "conv"
    positional = {
        **dict.fromkeys(
            (torch.convolution, aten.convolution.default),
            (*_CONV[:-1], "transposed", "output_padding", "groups"),
        ),
        **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONV),
        **{
            overload: _CONV
            for op in (aten.conv1d, aten.conv2d, aten.conv3d)
            for overload in (op.default, op.padding)
        },
    }
    defaults = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}

    def may_be_layer(self, arguments: Arguments) -> bool:
        weight, groups = arguments["weight"], arguments["groups"]
        if arguments.get("transposed") or (isinstance(groups, int) and groups == 1):
            return False
        return not isinstance(weight, Tensor) or weight.shape[1] == 1

    def attributes(self, arguments: Arguments) -> dict[str, Any]:
        weight, groups = arguments["weight"], arguments["groups"]
        found = {"groups": groups, "in_channels": groups, "bias": arguments["bias"] is not None}
        if isinstance(weight, Tensor):
            found |= {
                "out_channels": len(weight),
                "kernel_size": tuple(weight.shape[2:]),
                "dtype": weight.dtype,
            }
            for name, value in zip(_STEPS, _steps(arguments), strict=True):
                found[name] = (value,) * (weight.dim() - 2) if isinstance(value, int) else value
        return found

    def lacks_shapes(self, attributes: Arguments) -> bool:
        return "kernel_size" not in attributes

    def stock_class(self, arguments: Arguments) -> type[nn.Module] | None:
        weight = arguments["weight"]
        return STOCK_CLASSES.get(weight.dim() - 2) if isinstance(weight, Tensor) else None

    def prepare(self, binding: Binding, attributes: Arguments) -> None:
        if not self.lacks_shapes(attributes):  # or else the first call traces it
            binding.prepare(attributes["dtype"], ["bias"] * attributes["bias"], attributes["kernel_size"])

    def run(self, owner: Any, arguments: Arguments, run: Run = runtime.run) -> Tensor:
        return depthwise_conv(
            owner, arguments["input"], arguments["weight"], arguments["bias"], _steps(arguments), run=run
        )


def hashable(*steps: Any) -> tuple[Any, ...]:
    return tuple([tuple(value) if isinstance(value, list) else value for value in steps])


def _steps(arguments: Arguments) -> tuple[Any, ...]:
    return hashable(*[arguments[name] for name in _STEPS])
