import math

import torch
from torch import nn

import layerswap as ls
from layerswap import builtin
from tests.onnx.running import Beside, assert_same, bodies, builtins, swapped


@ls.depthwise_conv(params={"gain": ls.Param(2, init=1.0)}, pad_value=0.5)
def before_and_after(x, layer):
    squashed = torch.tanh(x * layer.gain[1])
    return (((squashed - x[0]) * layer.weight + 2 * x + layer.weight).sum() * layer.gain[0]).relu()


@ls.depthwise_conv(pad_value=-math.inf)
def soft_pool(x, layer):
    ramp = torch.arange(len(x), dtype=x.dtype) / len(x)
    return (torch.softmax(x + ramp, 0) * layer.weight).sum()


@ls.depthwise_conv
def spread(x, layer):
    return x.var(correction=0) + x.mean()


OWN = (before_and_after, soft_pool, spread)


def test_every_builtin_in_two_geometries(tmp_path):
    formulas, layers = [*builtins("depthwise_conv"), *OWN], []
    for formula in formulas:
        layers.append(swapped(nn.Conv2d(3, 3, 3, padding=1, groups=3), formula))
        odd = nn.Conv2d(3, 6, (2, 3), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=3, bias=False)
        layers.append(swapped(odd, formula))
    model, path = Beside(layers), tmp_path / "convs.onnx"
    shapes = ({0: "batch", 2: "height", 3: "width"},)
    result = ls.export_onnx(model, torch.randn(2, 3, 8, 9), path, dynamic_shapes=shapes)
    assert sum(result.ops.values()) == len(layers)
    for shape in ((1, 3, 5, 12), (3, 3, 6, 5)):
        assert_same(path, model, torch.randn(shape))
    found = bodies(path)
    assert found["stock_depthwise_conv"].count("Conv") == 1 and "Add" not in found["stock_depthwise_conv"]
    for name in ("funnel", "weight_standardised", "binary_taps", "causal_conv_silu", "central_difference"):
        assert found[name].count("Conv") == 1 and "Slice" not in found[name]
    assert found["before_and_after"].count("Conv") == 2


class Ranks(nn.Module):
    def __init__(self):
        super().__init__()
        formulas = (builtin.funnel, builtin.erosion, before_and_after)
        self.line = Beside(
            swapped(nn.Conv1d(2, 2, size, padding="same", padding_mode=mode, groups=2), formula)
            for formula, size, mode in zip(formulas, (4, 1, 3), ("zeros", "zeros", "reflect"), strict=True)
        )
        self.volume = Beside(swapped(nn.Conv3d(2, 4, 2, 2, 1, groups=2), formula) for formula in formulas[:2])

    def forward(self, x):
        return self.line(x.flatten(2)), self.volume(x)


def test_one_and_three_dimensions(tmp_path):
    model = Ranks()
    ls.export_onnx(model, torch.randn(2, 2, 3, 4, 5), tmp_path / "m.onnx")
    assert_same(tmp_path / "m.onnx", model, torch.randn(2, 2, 3, 4, 5))
