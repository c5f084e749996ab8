"""A repeated call skips its checks, so whatever they looked at must tell it from the first."""

import copy

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap import ops


def twins(stock):
    ours = ls.swap_layers(copy.deepcopy(stock), "stock", backend="cpp")
    for layer in (stock, ours):
        torch.manual_seed(0)
        layer(torch.randn(4, 16, 5, 5))
    return stock, ours


def assert_alike(stock, ours, x):
    results = []
    for layer in (stock, ours):
        layer.zero_grad()
        leaf = x.detach().requires_grad_()
        y = layer(leaf)
        y.sin().sum().backward()
        results.append((y, leaf.grad, [p.grad for p in layer.parameters()], layer.state_dict()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


LAYERS = pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm2d(16), lambda: nn.Conv2d(16, 16, 3, groups=16)], ids=["norm", "conv"]
)


@LAYERS
def test_each_change_is_followed(make):
    stock, ours = twins(make())
    x = torch.randn(4, 16, 5, 5)
    for other in (x, x.contiguous(memory_format=torch.channels_last), x.mT, x[:2], x):
        assert_alike(stock, ours, other)
    changes = [
        lambda layer: layer.weight.detach().mul_(2),
        lambda layer: setattr(layer.bias, "data", torch.arange(32.0)[::2]),
        lambda layer: layer.weight.requires_grad_(False),
        lambda layer: vars(layer).update(eps=0.5, momentum=0.7, padding=(1, 1)),
        lambda layer: layer.eval(),
    ]
    for change in changes:
        change(stock), change(ours)
        for _ in range(2):
            assert_alike(stock, ours, x)
    assert ls.report(ours)[0].calls == 16


@LAYERS
def test_a_resized_parameter_never_reaches_the_kernel(make):
    _, ours = twins(make())
    ours.bias.data = torch.zeros(3)
    with pytest.raises((RuntimeError, ls.LayerSwapError), match="bias"):
        ours(torch.randn(4, 16, 5, 5))


@LAYERS
def test_a_hook_may_change_the_layout_of_what_is_saved(make):
    stock, ours = twins(make())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_alike(stock, ours, torch.randn(4, 16, 5, 5).contiguous(memory_format=torch.channels_last))


def test_a_forced_back_end_is_obeyed():
    _, ours = twins(nn.BatchNorm2d(16))
    with ops.forced("eager"):
        ours(torch.randn(4, 16, 5, 5))
    assert ls.report(ours)[0].backend == "eager"


def test_buffers_may_move_between_an_eval_forward_and_its_backward():
    _, ours = twins(nn.BatchNorm2d(16))
    x = torch.randn(4, 16, 5, 5, requires_grad=True)
    first, second = (ours.eval()(x).sum() for _ in range(2))
    expected = torch.autograd.grad(first, x)
    ours.train()(x * 9)
    torch.testing.assert_close(torch.autograd.grad(second, x), expected)


@LAYERS
def test_a_gradient_of_zeros_without_memory(make):
    _, ours = twins(make())
    x = torch.randn(4, 16, 5, 5, requires_grad=True)
    ours(x).sgn().sum().backward()
    assert not x.grad.any()
