"""No binary serves before it has passed a check."""

import copy
import functools
import threading

import pytest
import torch
import triton
from torch import nn

import layerswap as ls
from layerswap.backends.triton import launch, load
from layerswap.kinds.norm import samples, tiling
from tests.backends.agreement import assert_agrees
from tests.backends.triton.test_first_use import fresh
from tests.layers.twins import unmarked

pytestmark = [pytest.mark.gpu, pytest.mark.mock, pytest.mark.usefixtures("without_tf32")]


def twins(stock, name, **how):
    """A layer on CUDA, and the same formula run eagerly."""
    reference = ls.swap_layers(copy.deepcopy(stock), name, backend="eager").double()
    return ls.swap_layers(stock, fresh(name), **how).cuda(), reference


def compare(layer, reference, x, frozen=()):
    results = []
    for module, given in ((layer, x), (reference, x.cpu().double())):
        leaves = {"x": given.detach(), **dict(module.named_parameters())}
        wanted = [
            leaf for name, leaf in leaves.items() if leaf.requires_grad_(name not in frozen).requires_grad
        ]
        y = module(leaves["x"])
        grads = torch.autograd.grad(y.sin().sum(), wanted) if wanted else ()
        results.append([y, *grads, *unmarked(module.named_buffers()).values()])
    for ours, theirs in zip(*results, strict=True):
        assert_agrees(ours, theirs, torch.float32)


def test_other_gradients_and_inference_are_checked_when_they_come(unchecked):
    pair, x = twins(nn.BatchNorm2d(4), "l1_norm", strict=True), torch.randn(3, 4, 5, 5, device="cuda")
    for frozen in ((), ("x",), ("weight",), ("x", "weight", "bias")):
        compare(*pair, x, frozen)
    assert not unchecked()


def test_a_large_call_runs_the_binaries_of_a_small_check(unchecked, monkeypatch):
    monkeypatch.setattr(tiling, "_SMALL", 0)
    monkeypatch.setattr(launch, "NARROW_LIMIT", 20_000)
    monkeypatch.delattr(samples.BatchNormSamples, "full_size_probes")
    x = torch.randn(8, 8, 64, 32, device="cuda").contiguous(memory_format=torch.channels_last)
    compare(*twins(nn.BatchNorm2d(8), "mean_only_norm", strict=True), x)
    assert not unchecked()


def test_a_misaligned_operand_needs_no_other_binary(unchecked):
    from tests.mock_gpu import gpu

    pair, room = twins(nn.LayerNorm(8), "stock_layer_norm", strict=True), torch.randn(33, device="cuda")
    binaries = []
    for start in (0, 0, 1):  # the first call is checked too
        with gpu.watched() as launches:
            compare(*pair, room[start : start + 32].view(4, 8))
        binaries.append([one.compiled("cubin") for one in launches if one.files])
    assert binaries[1] == binaries[2] and not unchecked()


def test_a_binary_that_no_small_call_launches_is_checked_at_full_size(unchecked, monkeypatch):
    monkeypatch.setattr(
        tiling,
        "cut",
        lambda call, *rest, real=tiling.cut: real(call, *rest)._replace(warps=4 + 4 * (len(call.x) > 20)),
    )
    compare(*twins(nn.BatchNorm1d(4), "mean_only_norm", strict=True), torch.randn(21, 4, 5, device="cuda"))
    assert not unchecked()


@pytest.mark.parametrize("strict", [False, True])
def test_a_fault_in_a_binary_that_is_needed_later_never_serves(strict, monkeypatch, tmp_path):
    # Only without autograd does the kernel keep no copy of the buffers that it reads.
    template, right = load.template, "        if COLUMNS > 0:\n"
    wrong = "        if BACKWARD == 0 and COLUMNS == 0:\n            tl.store(outs[0], 9.0)\n"
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.setattr(load, "template", lambda path: template(path).replace(right, wrong + right))
    layer, reference = (one.eval() for one in twins(nn.BatchNorm1d(2), "stock_batch_norm", strict=strict))
    compare(layer, reference, x := torch.randn(3, 2, 5, device="cuda"))
    assert ls.report(layer)[0].backend == "triton"
    message = "no Triton kernel for stock_batch_norm passed its check"
    with pytest.raises(ls.BackendError, match=message) if strict else pytest.warns(match=message):
        compare(layer, reference, x, frozen=("x", "weight", "bias"))
    assert strict or ls.report(layer)[0].backend == "eager"


def test_the_binaries_of_a_check_compile_in_the_pool(monkeypatch, tmp_path):
    threads = []
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread().name)
    )
    monkeypatch.setattr(load, "load", functools.cache(load.load.__wrapped__))  # no binary is in memory
    compare(*twins(nn.Conv1d(2, 2, 2, groups=2), "funnel", strict=True), torch.randn(2, 2, 8, device="cuda"))
    assert len(threads) == 3 and all(name.startswith("layerswap-compile") for name in threads)
