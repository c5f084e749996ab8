from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from layerswap.builtin import batch_renorm, ghost_norm, stock_batch_norm
from tests.layers.twins import assert_same_step, randn, shaken, swapped, unmarked
from tests.references.norms import REFERENCES


@ls.batch_norm(params={"pair": ls.Param(2, init=[2.0, 3.0])}, buffers={"peak": ls.Param(init=1.0)})
def by_peak(x, layer):
    layer.track(peak=x.amax())
    return x / layer.peak * layer.pair[0] + layer.pair[1]


@pytest.mark.parametrize(
    ("cls", "shape", "settings"),
    [
        (nn.BatchNorm1d, (5, 3), {}),
        (nn.BatchNorm1d, (5, 3, 4), {"momentum": None}),
        (nn.BatchNorm2d, (1, 3, 4, 2), {"momentum": 0.9, "eps": 0.1}),
        (nn.BatchNorm3d, (2, 3, 2, 3, 2), {}),
        (nn.SyncBatchNorm, (5, 3, 4), {"momentum": None}),
        (nn.BatchNorm1d, (5, 3, 4), {"affine": False, "track_running_stats": False}),
        (nn.BatchNorm2d, (0, 3, 4, 2), {}),
    ],
)
def test_equals_the_stock_layer_over_several_steps(cls, shape, settings):
    stock = shaken(cls(3, **settings).double())
    layer = swapped(stock, stock_batch_norm)
    for training in (True, True, False, True):
        assert_same_step(layer.train(training), stock.train(training), randn(*shape))


def test_statistics_stop_when_tracking_is_turned_off_later():
    layer = swapped(shaken(nn.BatchNorm1d(3).double()), batch_renorm, backend="eager")
    layer.track_running_stats = False
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    x, settings = randn(5, 3), {"training": True, "eps": 1e-5, "momentum": 0.1, "inputs": {}}
    assert_close(layer(x), REFERENCES["batch_renorm"](x, before, dict(layer.options), **settings)[0])
    assert_close(dict(layer.state_dict()), before)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("samples", [3, 8, 10])
def test_chunks_move_the_buffers_as_one_stock_call_each(samples, momentum):
    stock = shaken(nn.BatchNorm1d(3, momentum=momentum).double())
    layer = swapped(stock, ghost_norm, chunk_size=4)
    for _ in range(2):
        x = randn(samples, 3, 2)
        assert_close(layer(x), torch.cat([stock(chunk) for chunk in x.split(4)]))
        assert_close(unmarked(layer.state_dict()), stock.state_dict())


def test_extra_tensors_come_last_and_reads_see_the_old_buffer():
    stock = nn.BatchNorm1d(3).double()
    layer, x = swapped(stock, by_peak, backend="eager"), randn(5, 3)
    assert list(layer.state_dict()) == [*stock.state_dict(), "pair", "peak", "formula_by_peak"]
    assert_close(layer(x), x * 2 + 3)
    assert_close(layer.peak, 0.9 + 0.1 * x.amax(0))
    layer.eval()(x)
    assert_close(layer.peak, 0.9 + 0.1 * x.amax(0))
    layer.reset_running_stats()
    assert layer.peak.tolist() == [1, 1, 1]


def test_two_forwards_then_one_backward_use_the_buffers_of_their_time():
    layer, (a, b) = swapped(nn.BatchNorm1d(3).double(), by_peak), (randn(5, 3), randn(5, 3))
    (layer(a).sum() + layer(b).sum()).backward()
    assert_close(a.grad, torch.full_like(a, 2))
    assert_close(b.grad, (2 / (0.9 + 0.1 * a.amax(0))).expand(5, 3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_reads_the_buffers_that_its_forward_read(reentrant):
    layer, a, b = swapped(nn.BatchNorm1d(3).double(), by_peak, backend="eager"), randn(5, 3), randn(5, 3)
    for _ in range(2):
        a.grad = b.grad = None
        first = layer.peak.clone()
        second = 0.9 * first + 0.1 * a.amax(0)
        sum(
            checkpoint(lambda x: layer(x).square(), x, use_reentrant=reentrant).sum() for x in (a, b)
        ).backward()
        for x, peak in ((a, first), (b, second)):
            assert_close(x.grad, 2 * (x / peak * 2 + 3) * 2 / peak)


@pytest.mark.parametrize(
    ("shape", "error", "text"),
    [
        ((1, 3), ValueError, "more than 1 value per channel"),
        ((2, 3, 2, 2), ValueError, "expected 2D or 3D input"),
        ((4, 2), RuntimeError, "should contain 2 elements not 3"),
    ],
)
def test_bad_input_raises_what_the_stock_layer_raises(shape, error, text):
    stock = nn.BatchNorm1d(3).double()
    for layer in (stock, swapped(stock, stock_batch_norm)):
        with pytest.raises(error, match=text):
            layer(randn(*shape))


def test_one_value_per_channel_is_fine_in_eval():
    stock = shaken(nn.BatchNorm1d(3).double()).eval()
    assert_same_step(swapped(stock, stock_batch_norm), stock, randn(1, 3))


def checkpointed(function, reentrant):
    return lambda x: checkpoint(function, x, use_reentrant=reentrant)


def twice(function):
    return lambda x: function(x) + 2 * function(x)


def after_a_pass_without_gradients(function):
    return lambda x: torch.no_grad()(function)(x) * function(x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda run, wrap: twice(wrap(run)),
        lambda run, wrap: wrap(twice(run)),
        lambda run, wrap: twice(wrap(twice(run))),
        lambda run, wrap: twice(wrap(checkpointed(run, False))),
        lambda run, wrap: twice(wrap(lambda x: checkpointed(run, True)(x * 1).sin())),
        lambda run, wrap: wrap(twice(checkpointed(run, False))),
        lambda run, wrap: wrap(lambda x: twice(checkpointed(run, True))(x * 1).sin()),
        lambda run, wrap: wrap(lambda x: checkpointed(run, False)(x) * run(x)),
        lambda run, wrap: after_a_pass_without_gradients(wrap(run)),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_calls_with_the_same_batch_are_each_recomputed_from_their_own_buffers(arrange, reentrant):
    layer, x = swapped(nn.BatchNorm1d(3).double(), by_peak, backend="eager"), randn(5, 3)

    def by_hand(x):
        y = x / peaks[-1] * 2 + 3
        peaks.append(0.9 * peaks[-1] + 0.1 * x.detach().amax(0))
        return y

    def gradient(norm, wrap):
        x.grad = None
        arrange(lambda x: norm(x).sin().exp().cos().tanh(), wrap)(x).sum().backward()
        return x.grad

    for _ in range(2):
        peaks = [layer.peak.clone()]
        found = gradient(layer, lambda function: checkpointed(function, reentrant))
        with mock.patch(f"{__name__}.checkpoint", lambda function, x, **_: function(x)):
            assert_close(found, gradient(by_hand, lambda function: function))
