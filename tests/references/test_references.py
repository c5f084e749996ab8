"""The references themselves, against other people's layers where there are some."""

import pytest
import timm.layers
import torch
import torchvision
from torch import nn

from tests.references import cells, convs, norms


def randomised(layer):
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.2, 1.0)
    return layer


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "build"),
    [
        ("stock_batch_norm", {}, lambda: nn.BatchNorm2d(3, momentum=None)),
        ("batch_renorm", {"r_max": 1.0, "d_max": 0.0}, lambda: nn.BatchNorm2d(3)),
        ("evonorm_b0", {}, lambda: timm.layers.EvoNorm2dB0(3)),
        ("filter_response_norm", {}, lambda: timm.layers.FilterResponseNormTlu2d(3)),
        ("frozen_norm", {}, lambda: torchvision.ops.FrozenBatchNorm2d(3)),
        ("norm_act", {"activation": "silu"}, lambda: timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU)),
    ],
)
def test_norms(name, options, build, training):
    layer, x = randomised(build()).train(training), torch.randn(4, 3, 5, 6)
    tensors = {"running_mean": torch.zeros(3), **layer.state_dict()}
    settings = {"training": training, "eps": layer.eps, "momentum": getattr(layer, "momentum", 0.1)}
    y, buffers = norms.REFERENCES[name](x, tensors, options, inputs={}, **settings)
    torch.testing.assert_close(y, layer(x))
    for key, buffer in layer.named_buffers():
        if key in norms.BUFFERS:
            torch.testing.assert_close(buffers[key], buffer)


@pytest.mark.parametrize(
    ("name", "options"), [("l1_norm", {"scale": 1.2533}), ("range_norm", {"scale": 0.5402})]
)
def test_other_spreads_estimate_the_standard_deviation(name, options):
    x = 3 * torch.randn(16, 32, 256)
    y, _ = norms.REFERENCES[name](x, {}, options, training=True, eps=1e-5, momentum=0.1, inputs={})
    assert y.std().item() == pytest.approx(1, abs=0.1)


def test_stock_cell():
    layer, x, state = nn.LSTM(3, 4), torch.randn(5, 2, 3), torch.randn(2, 1, 2, 4)
    tensors = {key.removesuffix("_l0"): value for key, value in layer.state_dict().items()}
    y, final = cells.REFERENCES["stock_lstm"](x, state[:, 0], tensors, {}, training=True, noise={}, inputs={})
    expected, (h, c) = layer(x, tuple(state))
    torch.testing.assert_close((y, *final), (expected, h[0], c[0]))


@pytest.mark.parametrize(
    ("name", "options", "build"),
    [
        ("stock_depthwise_conv", {}, lambda: nn.Conv2d(3, 6, (2, 3), 2, (1, 2), 2, groups=3)),
        ("central_difference", {"theta": 0.0}, lambda: nn.Conv2d(3, 6, (2, 3), 2, (1, 2), 2, groups=3)),
        ("weight_standardised", {"eps": 1e-6}, lambda: timm.layers.StdConv2d(3, 3, 3, groups=3)),
    ],
)
def test_convs(name, options, build):
    layer, x = build(), torch.randn(2, 3, 7, 8)
    geometry = {key: getattr(layer, key) for key in ("stride", "padding", "dilation")}
    torch.testing.assert_close(convs.REFERENCES[name](x, layer.state_dict(), options, **geometry), layer(x))


@pytest.mark.parametrize(("name", "sign"), [("dilation", 1), ("erosion", -1)])
def test_flat_morphology_is_pooling(name, sign):
    x, tensors = torch.randn(2, 3, 7, 8), {"weight": torch.zeros(3, 1, 3, 3)}
    y = convs.REFERENCES[name](x, tensors, {}, stride=2, padding=1, dilation=1)
    torch.testing.assert_close(y, sign * nn.MaxPool2d(3, 2, 1)(sign * x))
