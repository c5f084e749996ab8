"""The layer only works out the geometry, and each geometry is a kernel, so most of these run eagerly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from layerswap import layers
from layerswap.builtin import causal_conv_silu, dilation, funnel, stock_depthwise_conv
from tests.layers.twins import assert_same_step, randn, swapped
from tests.references.convs import REFERENCES


def conv1d(**settings):
    return nn.Conv1d(4, 4, 3, groups=4, **{"padding": 1, **settings}).double()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("cls", "shape", "filters", "settings"),
    [
        (nn.Conv1d, (2, 3, 9), 3, {"kernel_size": 4, "padding": "same"}),
        (nn.Conv1d, (3, 9), 6, {"kernel_size": 3, "padding": "valid", "stride": 2, "bias": False}),
        (nn.Conv2d, (2, 3, 7, 8), 3, {"kernel_size": (2, 3), "padding": "same", "dilation": (3, 2)}),
        (nn.Conv2d, (3, 7, 8), 6, {"kernel_size": 3, "padding": (2, 0), "stride": (1, 2)}),
        (nn.Conv2d, (0, 3, 7, 8), 6, {"kernel_size": 3, "padding": 1, "stride": 2}),
        (nn.Conv3d, (2, 3, 4, 5, 6), 3, {"kernel_size": (1, 3, 2), "padding": (0, 1, 2)}),
    ],
)
def test_equals_the_stock_layer(cls, shape, filters, settings, mode):
    stock = cls(3, filters, groups=3, padding_mode=mode, **settings).double()
    assert_same_step(swapped(stock, stock_depthwise_conv, backend="eager"), stock, randn(*shape))


@pytest.mark.parametrize(("mode", "pad"), [("zeros", "constant"), ("replicate", "replicate")])
def test_causal_padding_takes_the_place_of_the_layers_own(mode, pad):
    stock, x = conv1d(padding=7, dilation=2, padding_mode=mode), randn(2, 4, 6)
    expected = F.silu(F.conv1d(F.pad(x, (4, 0), pad), stock.weight, stock.bias, dilation=2, groups=4))
    assert_close(swapped(stock, causal_conv_silu, backend="eager")(x), expected)


def test_pad_value_fills_the_padding():
    stock, x = conv1d(), randn(2, 4, 6) - 10
    expected = REFERENCES["dilation"](x, stock.state_dict(), {}, stride=1, padding=1, dilation=1)
    assert_close(swapped(stock, dilation, backend="eager")(x), expected)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_autocast_gives_the_stock_dtypes(mode):
    stock, x = conv1d(padding_mode=mode).float(), torch.randn(2, 4, 6)
    layer = swapped(stock, stock_depthwise_conv, backend="eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x), stock(x), atol=2e-2, rtol=2e-2)
        assert layer.double()(x.double()).dtype == torch.float64


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "compute",
    [parametrizations.weight_norm, nn.utils.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)],
)
def test_computed_weights_are_read_on_every_call(compute):
    layer, x = compute(swapped(conv1d(), funnel)), randn(2, 4, 6)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        y = layer(x)
        assert_close(y, torch.maximum(x, F.conv1d(x, layer.weight, layer.bias, padding=1, groups=4)))
        y.sum().backward()
        assert all(p.grad.any() for p in layer.parameters())
        optimizer.step()


def test_a_parametrization_and_a_swap_come_off_in_either_order():
    stock, x = parametrizations.weight_norm(conv1d()), randn(2, 4, 6)
    layer = swapped(stock, funnel)
    parametrize.remove_parametrizations(layer, "weight")
    assert_close(layer(x), torch.maximum(x, stock(x)))
    layers.revert(parametrizations.weight_norm(layer))
    assert_close(layer(x), stock(x))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Conv1d


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (randn(2, 2, 6), "to have 4 channels, but got 2"),
        (randn(6), r"Expected 2D \(unbatched\) or 3D \(batched\) input"),
        (randn(2, 4, 2), "Kernel size can't be greater than actual input size"),
        (torch.ones(2, 4, 6), "Input type|expected scalar type"),
    ],
)
def test_bad_input_raises_what_the_stock_layer_raises(x, text):
    stock = conv1d(padding=0)
    for layer in (stock, swapped(stock, funnel)):
        with pytest.raises(RuntimeError, match=text):
            layer(x)
