import math

import pytest
import torch

import layerswap as ls
from layerswap import runtime
from layerswap.backends.triton import launch
from layerswap.builtin import FORMULAS
from layerswap.checks.samples import Sample
from layerswap.kinds.norm import tiling
from layerswap.kinds.norm import triton as norm
from layerswap.kinds.norm.geometry import Update
from tests.backends import agreement
from tests.backends.agreement import NORMS, assert_agrees, run_norm
from tests.backends.triton.variants import each_variant, launches_of, sampled

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])


@pytest.fixture
def check():
    def check(formula, **kwargs):
        kwargs.setdefault("shape", (5, 3, 3, 7))
        return each_variant(agreement.check_norm, formula, "triton", device="cuda", **kwargs)

    return check


@pytest.fixture
def large(monkeypatch):
    """Every input counts as too large for one launch."""
    monkeypatch.setattr(tiling, "_SMALL", 0)


@layouts
@pytest.mark.parametrize("name", sampled(NORMS, ["l1_norm", "batch_renorm", "filter_response_norm"]))
@pytest.mark.sample(2)
def test_every_builtin_on_every_variant(check, name, last):
    check(name, channels_last=last)


@pytest.mark.full
@layouts
@pytest.mark.parametrize("name", NORMS)
def test_every_builtin_on_every_variant_for_large_input(check, large, name, last):
    assert check(name, channels_last=last) == ["split-4", "split-2", "split-12"]


@pytest.mark.parametrize("name", sampled(NORMS, ["l1_norm"]))
def test_every_builtin_in_eval(name):
    agreement.check_norm(name, "triton", shape=(3, 2, 5), training=False, device="cuda")


@layouts
@pytest.mark.parametrize("dtype", sampled([torch.float64, torch.float16, torch.bfloat16], [torch.bfloat16]))
@pytest.mark.sample(2)
def test_dtypes(check, dtype, last):
    assert check("l1_norm", shape=(3, 8 if last else 2, 4, 6), dtype=dtype, channels_last=last)[0] == "whole"


@pytest.mark.parametrize(
    ("shape", "last"),
    [((37, 2, 20, 21), False), ((9, 36, 7, 11), True), ((700, 3), False), ((3, 2, 2, 3, 5), True)],
)
@pytest.mark.sample(3)
def test_many_tiles_and_parts(check, large, shape, last):
    assert len(check("stock_batch_norm", shape=shape, channels_last=last, affine=len(shape) != 5)) == 3


@pytest.mark.parametrize("name", sampled(["l1_norm", "batch_renorm", "filter_response_norm"], ["l1_norm"]))
def test_parts_that_are_combined_in_a_launch_of_their_own(check, large, monkeypatch, name):
    apart = [tiling.Tiling(False, 4, combines_apart=True)]
    monkeypatch.setattr(tiling, "tilings", lambda call: apart)
    check(name, shape=(9, 36, 7, 11), channels_last=True)


def test_many_tiles_in_one_launch(check):
    assert check("range_norm", shape=(3, 2, 1500))[0] == "whole"


@layouts
@pytest.mark.parametrize("chunk", sampled([3, 64], [3]))
def test_chunks_with_a_short_last_one(check, chunk, last):
    check("ghost_norm", shape=(8, 2, 4, 5), options={"chunk_size": chunk}, channels_last=last)


@ls.batch_norm(params={"mix": ls.Param(2, init=0.5)}, buffers={"ends": ls.Param(2, init=0.0)}, chunk_size=3)
def nested(x, layer):
    peaks = x.amax(dim=1, keepdim=True)
    layer.track(ends=torch.stack([peaks.amin(), peaks.mean()]))
    return (x - peaks.mean()) * layer.mix[0] + layer.mix[1] * (x - peaks) / (1 + peaks.amax().abs())


@layouts
@pytest.mark.parametrize("size", sampled([(1, 1), (4, 9)], [(4, 9)]))
def test_reductions_of_per_sample_reductions_in_chunks(size, last):
    options = {"shape": (5, 3, *size), "channels_last": last, "dtype": torch.float64}
    agreement.check_norm(nested, "triton", device="cuda", **options)


@pytest.mark.parametrize("name", sampled(["stock_batch_norm", "range_norm"], ["range_norm"]))
def test_nan_stays_in_its_channel(check, name):
    x = torch.randn(4, 3, 20)
    x[1, 0, 3] = math.nan
    check(name, x=x)


def test_a_large_mean_does_not_spoil_the_variance(large):
    x = 1e4 + torch.randn(8, 2, 300, device="cuda")
    binding = runtime.Binding(FORMULAS["stock_batch_norm"], backend="triton")
    buffers = {name: x.new_ones(2) for name in ("running_mean", "running_var")}
    runtime.run(binding, {"x": x, **buffers}, True, (Update.EXPONENTIAL, 0), (1e-5, 1.0))
    assert_agrees(buffers["running_var"], x.double().var((0, 2)), torch.float32)


@layouts
@pytest.mark.sample(2)
def test_64_bit_offsets(check, monkeypatch, last):
    monkeypatch.setattr(launch, "NARROW_LIMIT", 0)
    check("masked_norm", shape=(3, 2, 4, 5), channels_last=last)


def step(wanted=("x", "weight"), training=True):
    """Check the gradients in `wanted`, with a strided input and an expanded gradient."""
    x = torch.randn(4, 9, 2, 40, device="cuda")[:, ::3].requires_grad_("x" in wanted)
    tensors = {"running_mean": x.new_zeros(3), "running_var": x.new_ones(3)}
    tensors["weight"] = torch.rand(3, device="cuda").requires_grad_("weight" in wanted)
    leaves = [{"x": x, **tensors}[key] for key in wanted]
    arriving = torch.randn(40, device="cuda").expand(x.shape)

    def gradients(backend):
        y = run_norm(runtime.Binding(FORMULAS["l1_norm"], backend=backend), {"x": x, **tensors}, training)
        return torch.autograd.grad(y, leaves, arriving)

    for mine, theirs in zip(gradients("triton"), gradients("eager"), strict=True):
        assert_agrees(mine, theirs, torch.float32)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", [("x",), ("weight",)])
@pytest.mark.sample(3)
def test_strided_operands_and_only_some_gradients(wanted, training):
    each_variant(step, wanted, training)


@pytest.mark.mock
def test_a_small_channel_takes_one_launch_each_way_with_its_buffers():
    assert [one.name for one in launches_of(Sample(FORMULAS["l1_norm"], (4, 3, 2, 40)))] == ["norm"] * 2


@pytest.mark.mock
def test_a_large_channel_takes_one_launch_for_each_sweep():
    launches = launches_of(Sample(FORMULAS["l1_norm"], shape := (256, 64, 56, 56)))
    assert [one.bytes // (4 * math.prod(shape)) for one in launches] == [1, 1, 2, 2, 3]


def test_variants_finish_each_others_forward(monkeypatch):
    def other(self, *args, forward=norm.Norm.forward):
        return forward(norm.Norm(self.filled, tiling.Tiling(not self.tiling.whole, 4)), *args)

    monkeypatch.setattr(norm.Norm, "forward", other)
    assert each_variant(step) == ["whole", "split-4"]
