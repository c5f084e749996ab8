"""Stock norm functions, and other formulas, called by a formula."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerswap as ls
from tests.layers.twins import unmarked
from tests.trace.interpreted import define


@ls.batch_norm
def pasted(x, layer):
    tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
    return F.batch_norm(x, *tensors, layer.training, layer.momentum, layer.eps)


@ls.batch_norm
def with_a_channel_axis(x, layer):
    tensors = layer.running_mean[None], layer.running_var.view(1), layer.weight[None], layer.bias[None]
    return F.batch_norm(x[:, None], *tensors, layer.training, eps=layer.eps)[:, 0]


@ls.batch_norm
def through_another(x, layer):
    return ls.builtin.stock_batch_norm(x, layer)


def step(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()]), unmarked(layer.state_dict())


@pytest.mark.parametrize(
    ("formula", "backend", "momentum"),
    [
        (pasted, "cpp", 0.3),
        (pasted, "eager", None),
        (with_a_channel_axis, "cpp", None),
        (with_a_channel_axis, "eager", 0.3),
        (through_another, "eager", 0.3),
    ],
)
@pytest.mark.sample(3)
def test_it_is_the_stock_layer(formula, backend, momentum):
    stock, ours = (nn.BatchNorm2d(3, 0.01, momentum, dtype=torch.float64) for _ in range(2))
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ls.swap_layers(ours, formula, backend=backend, strict=True).load_state_dict(dict(stock.state_dict()))
    for training in (True, True, False):
        x = (torch.randn(4, 3, 5, 2, dtype=torch.float64) + 3).requires_grad_()
        torch.testing.assert_close(step(ours.train(training), x), step(stock.train(training), x))


def test_the_other_norm_functions_fuse():
    @ls.batch_norm
    def mixed(x, layer):
        pair, scales = torch.stack([x, x * x], 1), torch.stack([layer.weight, layer.weight * 2])
        parts = (
            F.batch_norm(pair, None, None, scales, training=True, eps=layer.eps),
            F.instance_norm(pair, bias=scales, eps=layer.eps),
            F.group_norm(pair, 1, scales, eps=layer.eps),
            F.group_norm(pair, 2),
        )
        return sum(parts).sum(1)

    layer = ls.swap_layers(nn.BatchNorm1d(1, dtype=torch.float64), mixed, backend="cpp")
    x = torch.randn(4, 1, 9, dtype=torch.float64, requires_grad=True)
    y = layer(x)
    stock = mixed(x[:, 0], type("Layer", (), {"weight": layer.weight[0], "eps": 1e-5}))[:, None]
    grads = [torch.autograd.grad(one.sin().sum(), [x, layer.weight]) for one in (y, stock)]
    torch.testing.assert_close((y, grads[0]), (stock, grads[1]))


def test_a_momentum_of_zero_moves_nothing():
    body = "F.batch_norm(x, layer.running_mean, layer.running_var, training=True, momentum=0.0)"
    layer = ls.swap_layers(nn.BatchNorm1d(3), define("batch_norm", body), backend="eager")
    layer(torch.randn(8, 3) + 5)
    assert not layer.running_mean.any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("F.batch_norm(x, None, None, training=True)", r"each entry along it apart.*x\[:, None\]"),
        (
            "F.batch_norm(x, layer.running_mean, layer.running_var, None, None, True, 0.5)",
            "layer's own momentum",
        ),
        ("F.batch_norm(x[:, None], None, None)", "both running statistics"),
        ("x * (1 - layer.momentum)", "layer.momentum is no number"),
    ],
)
def test_what_would_not_mean_what_it_says(body, message):
    with pytest.raises(ls.FormulaError, match=message):
        ls.swap_layers(nn.BatchNorm1d(3), define("batch_norm", body), strict=True)
