"""Norms and convolutions at real sizes, compiled for each architecture."""

import re
from dataclasses import replace

import pytest
import torch

from layerswap.builtin import (
    FORMULAS,
    causal_conv_silu,
    funnel,
    l1_norm,
    stock_batch_norm,
    stock_depthwise_conv,
)
from layerswap.checks.samples import Sample
from tests.backends.agreement import CONVS, NORMS
from tests.backends.triton.variants import kernels, launches_of
from tests.mock_gpu import DEVICES

pytestmark = [pytest.mark.gpu, pytest.mark.mock]
full = pytest.mark.full

NORM = Sample(l1_norm, (256, 64, 56, 56))
SMALL, LARGE = (Sample(funnel, (128, 96, 56, 56), kernel_size=size) for size in (3, 7))
BENCHMARK = [replace(sample, channels_last=last) for sample in (NORM, SMALL, LARGE) for last in (False, True)]
NVIDIA = [name for name in DEVICES if name != "MI300X"]


def benchmark_rows():
    in_ci = {
        (0, "H100", torch.float32),
        (3, "H100", torch.float32),
        (1, "T4", torch.float16),
        (2, "T4", torch.float16),
    }
    for at, sample in enumerate(BENCHMARK):
        for device in NVIDIA:
            for dtype in (torch.float32, torch.float16 if device == "T4" else torch.bfloat16):
                row = replace(sample, dtype=dtype)
                yield pytest.param(
                    row, device, id=f"{row} {device}", marks=() if (at, device, dtype) in in_ci else full
                )


@pytest.mark.parametrize(("sample", "device"), list(benchmark_rows()))
@pytest.mark.sample(3)
def test_the_benchmarks_launches_have_wide_loads_and_no_spills(sample, device):
    launches = kernels(launches_of(sample, device))
    # The taps' sums get a launch of their own if, for all of a thread's channels, they outgrow the registers.
    staged = sample.channels_last and (sample.kernel_size == 7 or sample.dtype != torch.float32)
    assert len(launches) <= (5 if sample.formula is l1_norm else 3 + staged)
    assert re.search(r"STG\.E[.\w]*\.(64|128)", launches[-1].machine_code)
    for launch in launches:
        assert re.search(r"LDG\.E[.\w]*\.(64|128)", launch.machine_code) and not launch.spilled, launch.name


@pytest.mark.parametrize("formula", [l1_norm, funnel], ids=lambda formula: formula.name)
@pytest.mark.parametrize("last", [pytest.param(False, marks=full), True])
def test_rocm_compiles(formula, last):
    launches = kernels(launches_of(Sample(formula, (8, 32, 14, 14), channels_last=last), "MI300X"))
    assert launches and all(launch.compiled("hsaco").exists() for launch in launches)


def test_no_variant_leaves_most_of_the_chip_idle_on_a_large_input():
    sample = Sample(stock_batch_norm, (64, 256, 14, 14), torch.float16, channels_last=True)
    for place in (0, -1):
        grids = [launch.grid[0] for launch in kernels(launches_of(sample, place=place))]
        assert sum(programs >= DEVICES["H100"].sms for programs in grids) == 4  # the rest join partial sums


def test_a_kernel_that_spills_to_fit_one_more_program_is_given_its_registers():
    launches = kernels(launches_of(Sample(stock_batch_norm, (16, 96, 28, 28), channels_last=True)))
    assert not any(launch.spilled for launch in launches)
    assert sum(".maxnreg" in launch.compiled("ptx").read_text() for launch in launches) <= 2  # and no other


def harder_rows():
    shape = (16, 96, 28, 28)
    for at, name in enumerate([*NORMS, *CONVS]):
        yield Sample(FORMULAS[name], shape, channels_last=bool(at % 2))
    for last in (False, True):
        for formula in (FORMULAS["range_norm"], FORMULAS["dilation"]):
            yield Sample(formula, shape, torch.float64, last)
            yield Sample(formula, (3, 7, 5, 9, 11), torch.float16, last)
            yield Sample(formula, (2800, 256, 56, 56), torch.float16, last)  # past 2³¹ elements
        for size, stride in ((3, 2), (5, 2), (51, 1)):
            yield Sample(stock_depthwise_conv, shape, channels_last=last, kernel_size=size, stride=stride)
    yield Sample(stock_batch_norm, (2, 1))
    yield Sample(causal_conv_silu, (8, 768, 1024), torch.bfloat16, kernel_size=4)


@full
@pytest.mark.parametrize("sample", list(harder_rows()), ids=lambda sample: f"{sample.formula.name} {sample}")
def test_every_builtin_and_harder_cases_compile_without_spills(sample):
    launches = kernels(launches_of(sample))
    assert launches and not any(launch.spilled for launch in launches)
