"""Values at the ends of the float range, where another order of the same operations would go wrong."""

import copy

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.checks.steps import tensors_of
from tests.backends.agreement import DEVICES, assert_agrees, each_backend
from tests.trace.interpreted import define

LAYERS = {
    "batch_norm": lambda: nn.BatchNorm1d(8, affine=False, track_running_stats=False),
    "depthwise_conv": lambda: nn.Conv1d(8, 8, 3, groups=8, bias=False),
    "lstm": lambda: nn.LSTM(8, 8, bias=False),
}
each_kind = pytest.mark.parametrize("kind", LAYERS)


def step(layer, x, grad):
    y = tensors_of(layer(x := x.detach().requires_grad_()))[0]
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad[tuple(map(slice, y.shape))])


def assert_as_eager(kind, formula, backend, x):
    stock, grad, device = LAYERS[kind](), torch.randn(x.shape), DEVICES[backend]
    layer = ls.swap_layers(copy.deepcopy(stock), formula, backend=backend).to(device)
    expected = step(ls.swap_layers(stock, formula, backend="eager"), x, grad)
    for found, wanted in zip(step(layer, x.to(device), grad.to(device)), expected, strict=True):
        assert wanted.isfinite().all()
        assert_agrees(found, wanted, torch.float32)


@pytest.mark.parametrize("kind", ["batch_norm", "depthwise_conv"])
def test_small_float16_values_survive_when_denormals_are_flushed(kind):
    layer = ls.swap_layers(LAYERS[kind]().half(), "stock", backend="cpp")
    x, grad = torch.randn(4, 8, 8).half(), (1e-5 * torch.randn(4, 8, 8)).half()
    expected = step(layer, x, grad)
    torch.set_flush_denormal(True)
    try:
        found = step(layer, x, grad)
    finally:
        torch.set_flush_denormal(False)
    assert expected[1].any()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_kind
@each_backend
def test_a_gradient_with_the_negative_bit(kind, backend):
    layer = ls.swap_layers(LAYERS[kind](), "stock", backend=backend).to(DEVICES[backend])
    x, grad = torch.randn(2, 4, 8, 8).to(DEVICES[backend])
    torch.testing.assert_close(step(layer, x, torch._neg_view(grad)), step(layer, x, -grad))


@pytest.mark.filterwarnings("ignore:.*can get no gradient")
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("batch_norm", "d = x - x.mean(); d / (d.abs().mean() + tiny)"),
        ("depthwise_conv", "(x * layer.weight / (x.abs().mean() + tiny)).sum()"),
        ("lstm", "g = gates[0]; g / (g.abs().mean() + tiny) * 1e-30, c"),
    ],
)
@each_backend
def test_a_dead_channel_and_a_tiny_divisor(kind, body, backend, without_tf32):
    x = torch.randn(1, 8, 8)
    x[:, 1] = 0
    assert_as_eager(kind, define(kind, body, "tiny=1e-25"), backend, x)


@each_backend
def test_sinh_and_cosh_up_to_their_own_overflow(backend):
    x = torch.tensor([-89.3, -88.9, -25, -1e-3, 0, 0.7, 19.9, 89.3], device=DEVICES[backend]).repeat(1, 8, 1)
    formula = define("batch_norm", "x.sinh() if odd else x.cosh()", "odd=True")
    layer = ls.swap_layers(LAYERS["batch_norm"](), formula, backend=backend)
    for odd, function in ((True, torch.sinh), (False, torch.cosh)):
        layer.options["odd"] = odd
        torch.testing.assert_close(layer(x), function(x.double()).float(), rtol=2e-5, atol=0)


@each_backend
def test_std_of_tiny_and_huge_values(backend):
    formula = define("batch_norm", "x.std() + torch.std_mean(x, 1, keepdim=True)[0] + x")
    for size in (1e-25, 1.0, 1e25):
        assert_as_eager("batch_norm", formula, backend, size * torch.randn(4, 8, 8))
