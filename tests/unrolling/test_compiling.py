"""Steps that Dynamo traces otherwise than Python runs them."""

import pytest
import torch
from torch import nn, randn
from torch.nn.utils import prune
from torch.testing import assert_close

import layerswap as ls
from layerswap.runtime import forced
from layerswap.torch_private.tracing import isolated
from tests.unrolling.looping import loop, with_gradients
from tests.unrolling.steps import Spike

with_real_hooks = pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo makes a hook a Function")
falls_back = pytest.mark.filterwarnings("ignore:.*runs eagerly instead")


def spiking(x, v, w, threshold):
    spikes = Spike.apply(v - threshold)
    return spikes, 0.9 * v + x @ w - spikes


def clipped(x, h, w, threshold):
    if (kept := 0.9 * h).requires_grad:
        kept.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return torch.tanh(x + kept @ w)


def scaled_by_a_hook(x, h, w, threshold):
    if (kept := 0.9 * h).requires_grad:
        kept.register_hook(lambda grad: grad * x)
    return torch.tanh(x + kept @ w)


def gated(x, h, w, threshold):
    h = torch.tanh(x + h @ w)
    with torch.no_grad():
        keep = (h.abs() > threshold).float()
    return h * keep + x @ w


def with_gradients_on(x, h, w, threshold):
    with torch.enable_grad():
        h = h @ w
    return torch.tanh(x + h)


def in_float32(x, h, w, threshold):
    with torch.autocast("cpu", enabled=False):
        return torch.tanh(x + h @ w)


def arguments_of(step):
    """The state starts without a gradient, and the last constant has a batch axis."""
    return step, randn(5, 3, 4), torch.zeros(3, 4), randn(4, 4, requires_grad=True), torch.rand(3, 4)


def compiled(**settings):
    torch.compiler.reset()
    return torch.compile(ls.unroll, backend="aot_eager", **settings)


@pytest.mark.parametrize(
    "step", [spiking, clipped, pytest.param(scaled_by_a_hook, marks=[with_real_hooks, falls_back]), gated]
)
def test_the_gradients_are_the_loops(step):
    arguments = arguments_of(step)
    assert_close(with_gradients(compiled(fullgraph=True), arguments), with_gradients(loop, arguments))


@pytest.mark.parametrize(
    ("step", "mode"), [(with_gradients_on, torch.no_grad), (in_float32, lambda: torch.autocast("cpu"))]
)
def test_a_steps_modes_do_not_reach_later_traces(step, mode):
    arguments = arguments_of(step)
    with mode(), forced("eager"):
        assert_close(compiled(fullgraph=True)(*arguments), loop(*arguments))
    modes = isolated(lambda: (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
    assert modes == (True, False)


def test_a_step_with_a_graph_break_runs_as_it_does_uncompiled():
    linear, log = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.3), []

    def step(x, h, linear):
        log.append(1)
        return linear(x + h).tanh()

    arguments = (step, randn(5, 3, 4), randn(3, 4), linear)
    with pytest.warns(ls.LayerSwapWarning, match="changes 'log'"):
        found = with_gradients(compiled(), arguments)
    assert len(log) == 5
    assert_close(found, with_gradients(loop, arguments))


def test_each_step_of_an_unfused_run_has_its_own_saved_tensors():
    arguments = arguments_of(spiking)
    with forced("eager"):
        assert_close(with_gradients(compiled(fullgraph=True), arguments), with_gradients(loop, arguments))


@with_real_hooks
def test_a_hook_on_a_state_that_starts_without_a_gradient():
    def step(x, h, w, threshold):
        if h.requires_grad:
            h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return torch.tanh(x + h @ w)

    arguments = arguments_of(step)
    with pytest.warns(ls.LayerSwapWarning, match="hooks a tensor"):
        assert_close(with_gradients(compiled(), arguments), with_gradients(loop, arguments))


def test_a_step_with_a_hook_runs_unfused_in_inference_mode():
    arguments = arguments_of(clipped)
    with torch.inference_mode(), forced("eager"):
        assert_close(ls.unroll(*arguments), loop(*arguments))


def test_a_float_of_the_step_is_read_again_after_it():
    class Twice(nn.Module):
        def step(self, x, h):
            return torch.tanh(x + self.decay * h)

        def forward(self, xs, h, run):
            return run(self.step, run(self.step, xs, h)[0], h, reverse=True)[0] * self.decay

    model, xs, h = Twice(), randn(5, 3, 4), randn(3, 4)
    optimised = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for model.decay in (0.9, 0.3):
        with forced("eager"):
            assert_close(optimised(xs, h, ls.unroll), model(xs, h, loop))
