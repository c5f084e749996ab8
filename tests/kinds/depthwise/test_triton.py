import math

import pytest
import torch

import layerswap as ls
from layerswap import runtime
from layerswap.backends.triton import launch
from layerswap.builtin import FORMULAS
from layerswap.checks.samples import Sample
from layerswap.errors import BackendError
from layerswap.kinds.depthwise import triton as depthwise
from tests import mock_gpu
from tests.backends import agreement
from tests.backends.agreement import CONVS, assert_agrees
from tests.backends.triton.variants import each_variant, kernels, launches_of, offered, only, sampled
from tests.trace.interpreted import define

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])


def test_parameters_with_equal_gradients_accumulate_apart():
    @ls.depthwise_conv(params={"shift": ls.Param(init=0.0)})
    def shifted(x, layer):
        return (x * layer.weight).sum() + layer.bias + layer.shift

    conv = ls.swap_layers(torch.nn.Conv1d(2, 2, 2, groups=2, device="cuda"), shifted, backend="triton")
    for _ in range(2):
        conv(torch.randn(1, 2, 2, device="cuda")).sum().backward()
    assert conv.bias.grad.tolist() == conv.shift.grad.tolist() == [2.0] * 2


@pytest.fixture
def check():
    """The first variant."""

    def check(formula, last=False, size=(5, 8), **kwargs):
        kwargs.setdefault("shape", (2, 4 if last else 2, *size))
        agreement.check_conv(formula, "triton", device="cuda", channels_last=last, **kwargs)

    return check


@layouts
@pytest.mark.parametrize("name", sampled(CONVS, ["funnel"]))
@pytest.mark.sample(2)
def test_every_builtin_on_every_variant(check, name, last):
    shape = (2, 4 if last else 1, 5, 8)
    assert each_variant(check, name, last, shape=shape) == ["vector", "long", "scalar"]


@layouts
@pytest.mark.parametrize("dtype", sampled([torch.float64, torch.float16, torch.bfloat16], [torch.float16]))
def test_dtypes(check, dtype, last):
    check("funnel", last, shape=(2, 8 if last else 2, 3, 16), dtype=dtype)


GEOMETRIES = {
    "odd sizes": {"size": (7, 7), "bias": False},
    "stride 2": {"size": (7, 16), "stride": 2},
    "stride past the kernel": {"size": (7, 11), "kernel": 2, "stride": 3, "padding": 0},
    "even and not square": {"size": (6, 7), "kernel": (2, 4), "stride": (2, 1), "padding": (0, 3)},
    "dilation": {"size": (7, 12), "dilation": (2, 3), "padding": (1, 3)},
    "multiplier": {"size": (3, 4), "multiplier": 3, "kernel": (1, 3)},
    "3d": {"size": (4, 3, 4), "kernel": (3, 2, 2), "stride": (2, 1, 1), "padding": (1, 0, 1)},
    "rows in groups": {"size": (3, 16), "kernel": (2, 13), "stride": (1, 2), "padding": (1, 6)},
}


@layouts
@pytest.mark.parametrize("geometry", sampled(GEOMETRIES, ["stride 2", "multiplier", "3d"]))
@pytest.mark.sample(2)
def test_geometries(check, geometry, last):
    check("funnel", last, **GEOMETRIES[geometry])


@pytest.mark.parametrize("name", sampled(["causal_conv_silu", "dilation"], ["causal_conv_silu"]))
def test_1d_with_a_long_dilated_kernel(check, name):
    check(name, shape=(2, 1, 40), kernel=19, dilation=2, padding=18)


@pytest.mark.parametrize(("shape", "last"), [((3, 2, 23, 15), False), ((2, 36, 9, 10), True)])
def test_many_tiles_and_parts(check, monkeypatch, shape, last):
    monkeypatch.setattr(depthwise, "_PROGRAMS", 2)
    check("stock_depthwise_conv", last, shape=shape, kernel=2)


@layouts
@pytest.mark.parametrize("name", sampled(["funnel", "central_difference", "erosion"], ["erosion"]))
def test_taps_summed_a_group_at_a_time(check, monkeypatch, name, last):
    monkeypatch.setattr(depthwise, "_HELD", 0)  # as for a kernel too large for the registers
    check(name, last, size=(3, 4), kernel=(3, 2))


@ls.depthwise_conv(params={"sharpness": ls.Param(2, init=1.0)}, pad_value=0.1)
def attended(x, layer, *, floor=0.3):
    scores = torch.softmax(layer.sharpness[0] * x + layer.weight, 0)
    kept = torch.where(x[0] < x[-1], torch.where(layer.weight > 0, x, floor), x * x)
    return (scores * kept).sum() * layer.sharpness[1] + x[1]


@pytest.mark.parametrize(("last", "held"), [(False, 0), (True, 1000)])
@pytest.mark.sample(2)
def test_chained_reductions_parameters_and_truth_values(check, monkeypatch, last, held):
    monkeypatch.setattr(depthwise, "_HELD", held)
    check(attended, last, size=(3, 3), kernel=2, dtype=torch.float64)


@pytest.mark.parametrize("name", ["stock_depthwise_conv", "funnel"])
def test_nan_reaches_only_the_outputs_over_it(check, name):
    x = torch.randn(1, 2, 5, 8)
    x[0, 0, 2, 7] = math.nan
    check(name, x=x)


@layouts
@pytest.mark.sample(2)
def test_64_bit_offsets(check, monkeypatch, last):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    check("funnel", last, size=(3, 4))


def convolve(backend, x, weight, name="funnel", stride=1):
    binding = runtime.Binding(FORMULAS[name], backend=backend)
    return runtime.run(binding, {"x": x, "weight": weight}, True, (stride, 1, 1))[0]


@pytest.mark.parametrize(
    ("name", "wanted", "names"),
    [
        ("funnel", 0, ["forward", "at_outputs", "at_inputs"]),
        ("funnel", 1, ["forward", "at_outputs"]),
        ("stock_depthwise_conv", 0, ["forward", "at_inputs"]),
    ],
)
def test_strided_operands_and_only_some_gradients(name, wanted, names):
    operands = torch.randn(2, 8, 2, device="cuda").mT, torch.randn(2, 1, 6, device="cuda")[..., ::2]
    leaf, arriving = operands[wanted].requires_grad_(), torch.randn(8, device="cuda").expand(2, 2, 8)
    grads = [
        torch.autograd.grad(convolve(way, *operands, name), leaf, arriving)[0] for way in ("triton", "eager")
    ]
    assert_agrees(*grads, torch.float32)
    if mock_gpu.ACTIVE:
        from tests.mock_gpu import gpu

        with only(lambda call: offered(call)[0]), gpu.watched() as launches:
            torch.autograd.grad(convolve("triton", *operands, name), leaf, arriving)
        assert [made.name for made in kernels(launches)] == names


def test_a_stride_too_long_to_compile_is_refused():
    with pytest.raises(BackendError, match="400 taps at a stride of 160"):
        convolve(
            "triton", torch.randn(1, 2, 800, device="cuda"), torch.randn(2, 1, 400, device="cuda"), stride=160
        )


@ls.depthwise_conv(params={"gain": ls.Param(2, init=0.5)})
def reweighted(x, layer, *, floor=0.1):
    """Chained reductions of the weights, single taps of them, an option and entries of a parameter."""
    weight = torch.softmax(layer.weight * layer.gain[0], 0) + layer.weight[-1] * layer.weight.abs().amax()
    return (x * weight.clamp(min=floor)).sum() + (x.abs() * layer.weight).sum() * layer.gain[1] + layer.bias


@layouts
@pytest.mark.parametrize("formula", sampled([reweighted, "weight_standardised", "binary_taps"], [reweighted]))
def test_work_on_the_weights_alone(check, formula, last):
    check(formula, last, shape=(3, 4, 9, 40), dtype=torch.float64)


def test_work_on_more_weights_than_a_tile_holds(check):
    check("weight_standardised", shape=(1, 2, 1040), kernel=1030, padding=0)


@pytest.mark.mock
@pytest.mark.parametrize("last", [False, True])
def test_work_on_the_weights_takes_no_pytorch_operation(last):
    launches = launches_of(Sample(FORMULAS["central_difference"], (32, 96, 56, 56), channels_last=last))
    names = ["on_weights", "forward", "on_weights", "at_outputs", "at_inputs", "on_weights"]
    assert [launch.name for launch in launches] == names


@pytest.mark.mock
def test_two_rows_of_a_channels_last_tile_share_their_loads():
    sample = Sample(FORMULAS["stock_depthwise_conv"], (32, 96, 56, 56), torch.float16, channels_last=True)
    code = kernels(launches_of(sample))[0].machine_code
    assert (code.count("LDG"), code.count("STG")) == (4 * 4 + 9 + 1, 4)  # x, the weights and the bias


def test_long_maths_is_not_unrolled_over_strips(check):
    steps = "; ".join(f"z = z + 0.1 * (z * {1 + at / 10}).tanh()" for at in range(8))
    assert each_variant(check, define("depthwise_conv", f"z = x * layer.weight; {steps}; z.sum()")) == [
        "scalar"
    ]
