"""Gradients, saved tensors and buffers that share memory, or change between the passes."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from tests.backends.agreement import DEVICES, each_backend


def twins(stock, backend):
    stock = stock.to(DEVICES[backend])
    return stock, ls.swap_layers(copy.deepcopy(stock), "stock", backend=backend)


@each_backend
def test_equal_gradients_do_not_share_memory(backend):
    _, cell = twins(nn.LSTMCell(4, 8), backend)
    h, _ = cell(torch.randn(3, 4, device=DEVICES[backend]))
    first, second = torch.autograd.grad(h.sum(), [cell.bias_ih, cell.bias_hh])
    expected = second.clone()
    first.zero_()
    assert expected.any() and torch.equal(second, expected)


@each_backend
def test_the_registered_op_returns_the_gradients_of_weight_and_bias_apart(backend):
    x, grads = torch.randn(2, 8, 5, 5, device=DEVICES[backend]), []
    for layer in twins(nn.Conv2d(8, 8, 3, groups=8), backend):
        with FlopCounterMode(display=False):
            grads.append(torch.autograd.grad(layer(x).sin().sum(), [layer.weight, layer.bias]))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_autograd_sees_that_a_kernel_moved_the_buffers():
    _, norm = twins(nn.BatchNorm1d(4), "cpp")
    scale = torch.ones(4, requires_grad=True)
    uses_mean = (scale * norm.running_mean).sum()
    norm(torch.randn(6, 4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        uses_mean.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_count_of_batches_may_stay_on_the_cpu(momentum):
    stock = nn.BatchNorm1d(4, momentum=momentum)
    _, norm = twins(copy.deepcopy(stock), "triton")
    norm.num_batches_tracked = norm.num_batches_tracked.cpu()
    for x in torch.randn(2, 6, 4):
        stock(x), norm(x.cuda())
    torch.testing.assert_close(norm.state_dict(), stock.state_dict(), check_device=False)


def test_a_backward_outlives_an_eager_layer():
    x = torch.randn(4, 8, 4, 4, requires_grad=True)
    expected = torch.autograd.grad(nn.BatchNorm2d(8)(x).sin().sum(), x)
    with FlopCounterMode(display=False):
        y = ls.swap_layers(nn.BatchNorm2d(8), "stock", backend="eager")(x)
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), x), expected, atol=1e-4, rtol=1e-4)


def test_a_saved_slice_of_one_position_may_come_back_dense():
    wide, grads = torch.randn(2, 32, 1, 1, requires_grad=True), []
    for layer in twins(nn.Conv2d(16, 16, 3, padding=2, groups=16), "cpp"):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            y = layer(wide[:, :16])
        grads.append(torch.autograd.grad(y.sin().sum(), wide))
    torch.testing.assert_close(*grads)


def test_dynamo_does_not_trace_the_backward_of_an_uncompiled_layer():
    stock, ours = twins(nn.Conv2d(8, 8, 3, groups=8), "cpp")
    x, graphs = torch.randn(2, 8, 5, 5), []
    stock(x).sum().backward()
    torch.compile(lambda loss: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)(
        ours(x).sum()
    )
    assert not graphs
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad)


def test_vmap_takes_channels_last_images():
    stock, ours = twins(nn.Conv2d(8, 8, 3, groups=8), "cpp")
    x = torch.randn(3, 2, 5, 5, 8).movedim(-1, 2)
    torch.testing.assert_close(torch.vmap(ours)(x), torch.vmap(stock)(x))
