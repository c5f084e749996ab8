"""A variance that is taken in the sweep of its mean, against float64, on data that defeats Σx² − n·m²."""

import math
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from layerswap.kinds.norm import tiling
from tests.backends.agreement import DEVICES, check_norm, each_backend
from tests.backends.triton.variants import each_variant, sampled
from tests.trace.interpreted import define

pytestmark = pytest.mark.filterwarnings("ignore:.*can get no gradient")
layouts = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])


def variance(x, layer):
    return x.var(correction=0) + torch.zeros_like(x)


# The layer for 12 channels, and what it normalises together along the last axis.
KINDS = {
    "batch_norm": (lambda: nn.BatchNorm1d(12), lambda x: x.transpose(0, 1).flatten(1)),
    "group_norm": (lambda: nn.GroupNorm(4, 12), lambda x: x.reshape(4 * len(x), -1)),
    "instance_norm": (lambda: nn.InstanceNorm1d(12), lambda x: x.flatten(0, 1)),
}
VARIANCES = {kind: getattr(ls, kind)(variance) for kind in KINDS}


def hard_channels(samples, positions):
    """Each three channels are alike, so that a group is as hard as a channel."""
    x = torch.randn(samples, 12, positions)
    x[:, :3] += 1e4
    x[0, 3:6, 0] = 1e6  # an outlier in the first place
    x[:, 6:9] = 1e4 + torch.linspace(0, 50, samples * positions).view(samples, 1, -1)
    x[:, 9:] = 3.3 + 1e-3 * x[:, 9:]
    x[0, 9:, : positions // 50] = -7e3  # a whole first tile of outliers
    return x


def assert_variances(kind, backend, inputs, last):
    (make, together), device = KINDS[kind], DEVICES[backend]

    def check():
        layer = ls.swap_layers(make(), VARIANCES[kind], backend=backend).to(device)
        for x in inputs:
            y = layer((x.transpose(1, 2).contiguous().transpose(1, 2) if last else x).to(device)).cpu()
            assert_close(together(y)[:, 0].double(), together(x.double()).var(1, False), rtol=1e-5, atol=0)

    each_variant(check) if backend == "triton" else check()


@each_backend
@layouts
@pytest.mark.parametrize("kind", sampled(KINDS, ["batch_norm", "group_norm"]))
@pytest.mark.sample(2)
def test_far_data_and_outliers(kind, last, backend):
    assert_variances(kind, backend, [hard_channels(3, 3000)], last)


@pytest.mark.gpu
@pytest.mark.full
@layouts
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_parts_of_many_tiles(kind, apart, last, monkeypatch):
    monkeypatch.setattr(tiling, "tilings", lambda call: [tiling.Tiling(False, 0, combines_apart=apart)])
    x = hard_channels(1, 90_001)
    x[0, :3, :2048] = 0
    assert_variances(kind, "triton", [x], last)


@layouts
@pytest.mark.parametrize("kind", sampled(KINDS, ["batch_norm"]))
def test_an_outlier_in_any_place(kind, last):
    """Each place takes a turn, so some are those from which the kernel picks its centre."""
    noise, places = torch.randn(1, 12, 4000), torch.arange(4000)
    assert_variances(kind, "cpp", (noise + 1e6 * (places // 16 == at) for at in range(250)), last)


@layouts
@pytest.mark.parametrize("kind", sampled(KINDS, ["batch_norm"]))
def test_random_sizes_means_and_outliers(kind, last):
    rng, inputs = random.Random(0), []
    for _ in range(30):
        shape = rng.choice([1, 2, 5, 33]), 12, rng.choice([7, 8, 9, 63, 500, 2100])
        x = (torch.randn(shape) + rng.choice([0, 3, -1e2, 1e3])) * 10.0 ** rng.randint(-9, 9)
        x[torch.rand(shape) < rng.choice([0, 1e-3, 0.1])] *= 1e3
        inputs.append(x)
    assert_variances(kind, "cpp", inputs, last)


@each_backend
def test_constant_data_and_overflow(backend):
    x = torch.randn(4, 12, 64)
    x[:, 0], x[:, 1], x[:, 2], x[0, 3] = 0, 1e4, 1e25 * x[:, 2], 1e18
    x[1, 4, 5], x[1, 5, 5] = math.inf, math.nan
    layer = ls.swap_layers(nn.BatchNorm1d(12), VARIANCES["batch_norm"], backend=backend).to(DEVICES[backend])
    expected = (x - x.mean((0, 2), keepdim=True)).square().mean((0, 2))
    assert_close(layer(x.to(DEVICES[backend]))[0, :, 0].cpu(), expected, rtol=1e-5, atol=0, equal_nan=True)


@each_backend
@layouts
@pytest.mark.parametrize(
    "body",
    sampled(
        [
            both := "x / x.tanh().var() + (x - x.amax(1, keepdim=True)) / (x - x.amin()).square().mean()",
            "z = (x - x.mean()) / x.std(); z / (z * z * z).var()",
            "layer.track(running_var=x.var()); x * layer.weight",
        ],
        [both],
    ),
)
@pytest.mark.sample(2)
def test_gradients_with_several_centres_and_in_later_sweeps(body, last, backend):
    formula = define("batch_norm", body)
    check_norm(formula, backend, shape=(5, 11, 4, 9), channels_last=last, device=DEVICES[backend])
