"""Cells at real sizes, compiled for each architecture. Triton checks that shared memory fits."""

import re

import pytest
import torch
import triton
from torch import nn

import layerswap as ls
from layerswap.builtin import FORMULAS, choice_lstm, stock_lstm
from layerswap.checks.samples import Sample
from tests.backends.agreement import CELLS
from tests.backends.triton.variants import each_variant, kernels, launches_of
from tests.mock_gpu import DEVICES, device

pytestmark = [pytest.mark.gpu, pytest.mark.mock, pytest.mark.filterwarnings("ignore:.*can get no gradient")]
full = pytest.mark.full

LONG, SMALL, WIDE = (1024, 16, 768), (100, 64, 128), (100, 64, 512)
ROWS = [(LONG, "float16"), (SMALL, "float32"), (WIDE, "float32"), (LONG, "bfloat16"), (WIDE, "tf32")]
IN_CI = [(LONG, "float16", "H100"), (WIDE, "tf32", "A100"), (SMALL, "float32", "A10")]


def assert_fast(sample, name):
    launches = kernels(launches_of(sample, name))
    assert len(launches) == 2
    for launch in launches:
        assert launch.grid[0] * launch.grid[1] <= DEVICES[name].sms
        assert "MMA" in launch.machine_code and ".128" in launch.machine_code and not launch.spilled


@pytest.mark.parametrize(
    ("shape", "dtype", "name"),
    [
        pytest.param(*row, name, marks=() if (*row, name) in IN_CI else full)
        for row in ROWS
        for name in ("H100", "A100", "A10", "RTX 5090")
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_the_main_paths_use_tensor_cores_and_do_not_spill(shape, dtype, name, fp32_precision):
    fp32_precision(rnn="tf32" if dtype == "tf32" else "ieee")
    assert_fast(Sample(choice_lstm, shape, getattr(torch, dtype, torch.float32)), name)


@full
@pytest.mark.parametrize("name", CELLS)
def test_every_built_in_cell(name, request):
    if name == "layer_norm_lstm":
        request.applymarker(pytest.mark.xfail(strict=True, reason="its backward spills 96 bytes a thread"))
    assert_fast(Sample(FORMULAS[name], LONG, torch.float16), "H100")


def the_loop(launch):
    """The instructions of the outermost loop around the products."""
    lines = [
        (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", launch.machine_code)
    ]
    jumps = [(int(to[1], 16), at) for at, text in lines if (to := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))]
    products = [at for at, text in lines if "MMA" in text]
    loops = [(start, end) for start, end in jumps if start <= products[0] and products[-1] <= end]
    start, end = max(loops, key=lambda loop: loop[1] - loop[0])
    return [text for at, text in lines if start <= at <= end]


def barriers_in_the_loop(launch):
    return sum("BAR.SYNC" in text for text in the_loop(launch))


def test_block_barriers_in_a_step():
    forward, backward = kernels(launches_of(Sample(choice_lstm, LONG, torch.float16)))
    most = 14 if triton.__version__.startswith("3.6") else 11
    assert 0 < barriers_in_the_loop(forward) <= most and 0 < barriers_in_the_loop(backward) <= 11


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=full)], ids=str)
@pytest.mark.parametrize("hidden", [16, pytest.param(128, marks=full), 768])
def test_a_t4_gets_one_launch_each_way_that_does_not_spill(hidden, dtype):
    launches = kernels(launches_of(Sample(choice_lstm, (3, 16, hidden), dtype), "T4"))
    assert [launch.name for launch in launches] == ["recur"] * 2
    assert not any(launch.spilled for launch in launches)


def test_a_large_batch_is_offered_the_stepwise_cell():
    assert {launch.name for launch in kernels(launches_of(Sample(stock_lstm, (2, 512, 768)), place=1))} == {
        "step"
    }


def test_cooperative_launches_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("LAYERSWAP_COOPERATIVE", "0")
    assert {launch.name for launch in kernels(launches_of(Sample(stock_lstm, (2, 16, 768))))} == {"step"}


@pytest.mark.parametrize("place", [0, -1])
def test_rocm_compiles(place):
    launches = kernels(launches_of(Sample(choice_lstm, (3, 16, 32)), "MI300X", place))
    assert launches and all(launch.compiled("hsaco").exists() for launch in launches)


@pytest.mark.parametrize("formula", [stock_lstm, choice_lstm], ids=lambda formula: formula.name)
def test_a_cell_takes_at_most_ten_launches_for_a_training_step(formula):
    from tests.mock_gpu import gpu

    cell = ls.swap_layers(nn.LSTMCell(8, 32).cuda(), formula, backend="triton")
    x, h, c, *arriving = (torch.randn(4, size, device="cuda", requires_grad=True) for size in (8, *[32] * 4))
    for _ in range(2):
        with gpu.watched() as launches:
            torch.autograd.grad(cell(x, (h, c)), [x, h, c, *cell.parameters()], arriving)
    assert len(launches) <= 10, [launch.name for launch in launches]


@full
@pytest.mark.parametrize(
    ("name", "dtype", "batch", "hidden", "projection", "where"),
    [
        ("zoneout", torch.float16, 5, 100, 0, "H100"),
        ("layer_norm_lstm", torch.float32, 5, 19, 0, "A10"),
        ("episode_reset", torch.float64, 5, 300, 70, "A10"),
        ("slstm", torch.bfloat16, 200, 4096, 1024, "RTX 5090"),
    ],
)
def test_every_variant_compiles_and_fits(name, dtype, batch, hidden, projection, where):
    from tests.mock_gpu import gpu

    def step():
        layer = ls.swap_layers(nn.LSTM(4, hidden, proj_size=projection), name).to(device(where), dtype)
        layer(torch.empty(3, batch, 4, dtype=dtype, device=device(where)))[0].sum().backward()

    with gpu.setting(executes=False):
        assert len(each_variant(step)) >= 2
