import math

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.backends.cpp import caches
from layerswap.kinds.norm import cpp
from tests.backends.agreement import NORMS, check_norm

LAYOUTS = pytest.mark.parametrize("channels_last", [False, True])


@LAYOUTS
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.sample(3)
def test_every_built_in(name, channels_last):
    # The second is large enough for two threads, and for ghost_norm's chunks with a short last one.
    for shape in [(6, 5, 3, 7), (37, 19, 9, 13)]:
        check_norm(name, "cpp", shape=shape, channels_last=channels_last)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.sample(3)
def test_every_built_in_in_eval(name):
    check_norm(name, "cpp", training=False)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(dtype, channels_last):
    check_norm("l1_norm", "cpp", shape=(5, 19, 6, 7), dtype=dtype, channels_last=channels_last)


@LAYOUTS
@pytest.mark.parametrize(
    "shape", [(9, 33), (2, 1, 1), (1, 3, 2), (3, 2, 2500), (2, 17, 3, 2, 5), (2, 300, 2, 2)]
)
def test_shapes(shape, channels_last):
    cancels = math.prod(shape) == 2 * shape[1]  # two values normalise to ±1, whatever they are
    check_norm("stock_batch_norm", "cpp", shape=shape, channels_last=channels_last, floor=float(cancels))


@LAYOUTS
def test_data_far_from_zero(channels_last):
    x = torch.randn(64, 4, 64, 64) + 1e4
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    layer = ls.swap_layers(nn.BatchNorm2d(4, momentum=1.0), "stock", backend="cpp")
    layer(x)
    var, mean = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(layer.running_var.double(), var, rtol=1e-5, atol=0)
    torch.testing.assert_close(layer.running_mean.double(), mean, rtol=2e-7, atol=0)


@LAYOUTS
@pytest.mark.parametrize("name", ["stock_batch_norm", "l1_norm", "range_norm"])
def test_nan_and_infinity_spread_as_in_eager(name, channels_last):
    x = torch.randn(4, 4, 5, 5)
    x[1, 0, 2, 2], x[0, 1, 0, 0], x[3, 2, 4, 4] = torch.nan, torch.inf, -torch.inf
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    formula = ls.builtin.FORMULAS[name]
    ours, eager = (
        ls.swap_layers(nn.BatchNorm2d(4), formula, backend=backend) for backend in ("cpp", "eager")
    )
    torch.testing.assert_close(ours(x), eager(x), equal_nan=True)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), equal_nan=True)


@LAYOUTS
@pytest.mark.parametrize("shape", [(5, 32, 4, 8), (40, 48, 8, 8), (5, 24, 4, 6), (2, 1, 32, 1031)])
def test_a_cache_that_holds_nothing(shape, channels_last, monkeypatch):
    """Stores bypass it where rows are whole lines, and no tile is fetched ahead."""
    monkeypatch.setattr(cpp, "cache_bytes", lambda *args: 1)
    check_norm("stock_batch_norm", "cpp", shape=shape, channels_last=channels_last)


def test_threads_on_several_chips_have_a_cache_on_each(tmp_path, monkeypatch):
    for at, texts in enumerate([("2", "512K", "00000001"), ("3", "32768K", "0000000f,0000000f")]):
        (folder := tmp_path / f"index{at}").mkdir()
        for name, text in zip(("level", "size", "shared_cpu_map"), texts, strict=True):
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(caches, "_CACHES", tmp_path)
    found = [caches.cache_bytes.__wrapped__(*asked) for asked in ((2, 1), (3, 8), (3, 9), (4, 1))]
    assert found == [1 << 19, 1 << 25, 1 << 26, None]


def test_only_the_input_is_kept_at_full_size():
    x, kept = torch.randn(8, 4, 6, 6, requires_grad=True), []
    layer = ls.swap_layers(nn.BatchNorm2d(4), "l1_norm", backend="cpp")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(x)
    assert [t.data_ptr() for t in kept if t.numel() > 8] == [x.data_ptr()]


def test_kernels_in_one_process_keep_their_own_tables():
    # One has reductions for each sample and the other has none, under the same C++ names.
    for name in ("filter_response_norm", "frozen_norm", "filter_response_norm"):
        check_norm(name, "cpp", channels_last=True)


def test_a_chunk_may_be_as_large_as_an_integer():
    check_norm("ghost_norm", "cpp", options={"chunk_size": 2**63 - 1})
