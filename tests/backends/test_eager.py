import pytest
import torch

import layerswap as ls
from layerswap import runtime
from layerswap.backends import eager
from tests.backends.agreement import CELLS, CONVS, NORMS, check_conv, check_lstm, check_norm, run_norm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, training):
    check_norm(name, "eager", dtype=torch.float64, training=training)


@pytest.mark.parametrize("name", CONVS)
def test_convs(name):
    check_conv(name, "eager", dtype=torch.float64, stride=(1, 2), multiplier=2)


@pytest.mark.parametrize("name", CELLS)
def test_cells(name):
    check_lstm(name, "eager", dtype=torch.float64, lengths=[4, 2, 2, 1], reverse=True)


def test_large_inputs_are_taken_in_parts(monkeypatch):
    monkeypatch.setattr(eager, "_CHUNK", 300)
    check_norm("l1_norm", "eager", dtype=torch.float64)
    check_conv("adder", "eager", dtype=torch.float64)


class Halved(torch.autograd.Function):
    """The old style, with a saved intermediate and attributes on ctx."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x.exp(), x)
        ctx.positive, ctx.factor = x > 0, factor
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        raised, x = ctx.saved_tensors
        return grad * ctx.factor * ctx.positive * (raised + x), None


halved = Halved.apply


def test_an_old_style_function_runs_under_vmap():
    seen = []

    @ls.batch_norm
    def formula(x, layer):
        seen.append(x)
        return halved(x, 0.5)

    binding, x = runtime.Binding(formula, backend="eager"), torch.randn(4, 3, 5, requires_grad=True)
    run_norm(binding, {"x": x})
    seen.clear()
    y = run_norm(binding, {"x": x})
    y.sum().backward()
    assert len(seen) == 1
    torch.testing.assert_close((y, x.grad), (x.sign(), 0.5 * (x > 0) * (x.exp() + x)))


def test_boolean_indexing_runs_channel_by_channel():
    formula = ls.batch_norm(lambda x, layer: x - x[x > 0].mean())
    x = torch.randn(8, 3, 5)
    y = run_norm(runtime.Binding(formula, backend="eager"), {"x": x})
    means = x.relu().sum((0, 2), keepdim=True) / (x > 0).sum((0, 2), keepdim=True)
    torch.testing.assert_close(y, x - means)
