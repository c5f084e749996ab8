import pytest
import torch

import layerswap as ls
from layerswap.backends import cpp
from layerswap.checks.recording import first_call
from layerswap.checks.samples import Sample
from tests.backends.agreement import CONVS, check_conv
from tests.trace.interpreted import define

LAYOUTS = pytest.mark.parametrize("channels_last", [False, True])


@LAYOUTS
@pytest.mark.parametrize("name", CONVS)
@pytest.mark.sample(3)
def test_every_built_in(name, channels_last):
    check_conv(name, "cpp", shape=(3, 19, 9, 11), channels_last=channels_last)


@pytest.mark.parametrize(
    ("dtype", "channels_last"), [(torch.float64, False), (torch.float16, True), (torch.bfloat16, False)]
)
def test_dtypes(dtype, channels_last):
    check_conv("causal_conv_silu", "cpp", shape=(2, 17, 9, 11), dtype=dtype, channels_last=channels_last)


def test_a_pad_value_that_float16_cannot_hold():
    @ls.depthwise_conv(pad_value=1e6)
    def padded(x, layer):
        return (x.clamp(min=100) * layer.weight).sum() * 1e-6

    check_conv(padded, "cpp", shape=(1, 16, 4, 4), dtype=torch.float16, channels_last=True)


@LAYOUTS
@pytest.mark.parametrize("stride", [1, 2])
def test_sizes_share_one_kernel(stride, channels_last):
    # Several bands, threads that split samples or channels, and padding wider than a band.
    shapes = [(1, 2, 1, 2), (2, 16, 3, 2), (1, 150, 7, 20), (3, 35, 70, 66), (1, 2, 9, 900)]
    for shape in shapes:
        for padding in (1, 2, 9):
            options = {"stride": stride, "padding": padding, "channels_last": channels_last}
            check_conv("stock_depthwise_conv", "cpp", shape=shape, **options)


@pytest.mark.parametrize(
    "geometry",
    [
        {"shape": (2, 5, 40), "kernel": 4, "stride": 3, "dilation": 2, "padding": 0},
        {"shape": (2, 3, 50, 300), "kernel": (2, 9), "stride": (5, 1), "dilation": (1, 3), "multiplier": 3},
        {"shape": (2, 18, 9, 21, 24), "kernel": (3, 2, 3), "stride": (2, 1, 2), "channels_last": True},
        {
            "shape": (3, 6, 23, 30),
            "kernel": 2,
            "stride": 5,
            "dilation": 2,
            "multiplier": 3,
            "channels_last": True,
        },
        {"shape": (1, 3, 20, 25), "kernel": 51, "padding": 25, "bias": False},
        {"kernel": 1, "padding": 0},
    ],
    ids=["1d", "gaps", "3d", "gaps in the ring", "51x51", "1x1"],
)
@pytest.mark.sample(2)
def test_geometries(geometry):
    check_conv("funnel", "cpp", **geometry)


def test_parameters_with_equal_gradients_accumulate_apart():
    @ls.depthwise_conv(params={"shift": ls.Param(init=0.0)})
    def shifted(x, layer):
        return (x * layer.weight).sum() + layer.bias + layer.shift

    conv = ls.swap_layers(torch.nn.Conv1d(4, 4, 2, groups=4), shifted, backend="cpp")
    for _ in range(2):
        conv(torch.randn(1, 4, 2)).sum().backward()
    assert conv.bias.grad.tolist() == conv.shift.grad.tolist() == [2.0] * 4


def test_long_maths_is_called_and_not_copied_for_each_tap():
    steps = "; ".join(f"z = z + 0.1 * (z * {1 + at / 10}).tanh()" for at in range(8))
    formula = define("depthwise_conv", f"z = x * layer.weight; {steps}; z.sum()")
    check_conv(formula, "cpp")
    for each, called in ((formula, True), (ls.builtin.funnel, False)):
        sample = Sample(each, (1, 4, 5, 5))
        assert (
            "NOINLINE void element" in cpp.source(first_call(sample.swapped("cpu"), sample.input("cpu")))
        ) == called
