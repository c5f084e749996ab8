"""Matrix states at real widths, compiled for an H100. Nothing is executed."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import layerswap as ls
from benchmarks.matrix_steps import MATRIX_STEPS
from tests.backends.triton.variants import kernels, offered, only, sampled
from tests.mock_gpu import DEVICES

pytestmark = [pytest.mark.gpu, pytest.mark.mock]

WIDTHS = {name: {"heads": 32, "k": 128, "v": 128} for name in MATRIX_STEPS if name != "whole_layer"}
WIDTHS["mamba"] = {"d": 1536, "n": 16}


def launches_of(name, steps, batch, dtype=torch.float32):
    """Those of the forward, and those of the backward."""
    from tests.mock_gpu import gpu

    def on_gpu(tensor):
        return torch.empty(tensor.shape, device="cuda", dtype=dtype, requires_grad=True)

    with torch.device("meta"):
        step, *arguments = MATRIX_STEPS[name](t=steps, b=batch, **WIDTHS[name])
    with gpu.setting(executes=False), only(lambda call: offered(call)[0]):
        arguments = tree_map_only(torch.Tensor, on_gpu, arguments)
        for _ in range(2):
            with gpu.watched() as forward:
                ys = ls.unroll(step, *arguments, strict=True)[0]
            arriving = torch.empty_like(ys)
            with gpu.watched() as backward:
                torch.autograd.grad(ys, tree_leaves(arguments), arriving)
    return forward, backward


@pytest.mark.parametrize("name", sampled(WIDTHS, ["gated_delta"]))
@pytest.mark.parametrize("batch", sampled([1, 16], [1]))
def test_few_launches_that_fill_the_device_and_neither_spill_nor_wait(name, batch):
    forward, backward = launches_of(name, 40, batch)
    assert len(forward) == 1 and len(backward) <= 3
    assert [*map(len, launches_of(name, 700, batch))] == [1, len(backward)]
    for launch in (forward[0], kernels(backward)[0]):
        assert launch.grid[0] >= DEVICES["H100"].sms and not launch.spilled
        assert "MEMBAR" not in launch.machine_code and "ATOM" not in launch.machine_code
