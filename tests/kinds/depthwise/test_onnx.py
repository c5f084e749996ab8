import math

import torch
from torch import nn

import layerswap as ls
from layerswap import builtin
from layerswap.export import runtime
from layerswap.kinds.depthwise import onnx_taps
from tests.onnx.running import Beside, assert_same, bodies, builtins, run, swapped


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


def test_every_builtin_in_two_geometries(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_taps, "_TILE", 100)  # so that these small inputs have several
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


@ls.depthwise_conv(params={"gain": ls.Param(init=0.0)})
def peak_or_sum(x, layer):
    peak = torch.where(layer.weight > 0, x * layer.weight, x).amax()
    return torch.where(layer.gain > 0, peak, (x * layer.weight).sum() - peak)


def test_tiles_change_no_value_and_are_only_for_the_cpu(tmp_path, monkeypatch):
    formulas, path = (builtin.dilation, peak_or_sum), tmp_path / "m.onnx"
    model = Beside(swapped(nn.Conv2d(7, 7, 3, padding=1, groups=7), formula) for formula in formulas)
    model[1].gain.data = torch.linspace(-1, 1, 7)
    x = torch.randn(3, 7, 100, 100)  # 4 tiles do not divide its 21 planes
    x[0, 1, 5, 5], x[1, 2, 0, 0], x[2, 3, 9:12, 9:12] = math.nan, math.inf, -math.inf
    padded = nn.functional.pad(x, [1] * 4, value=-math.inf).unfold(2, 3, 1).unfold(3, 3, 1)
    wanted = (padded + model[0].weight[:, None]).amax((4, 5)) + model[0].bias[:, None, None]
    for on_cpu in (True, False):
        monkeypatch.setattr(runtime, "expects_cpu", lambda providers, on_cpu=on_cpu: on_cpu)
        ls.export_onnx(model, torch.randn(2, 7, 4, 5), path, dynamic_shapes={0: "n", 2: "h", 3: "w"})
        assert [("Scan" in ops) for ops in bodies(path).values()] == [on_cpu] * 2
        torch.testing.assert_close(run(path, x)[0], wanted, rtol=0, atol=0, equal_nan=True)
        assert_same(path, model, torch.randn_like(x))
        assert_same(path, model, torch.randn(0, 7, 4, 4))
    assert bodies(path)["dilation"].count("Slice") == 9 + 3 + 3  # the weights, the columns and the rows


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
