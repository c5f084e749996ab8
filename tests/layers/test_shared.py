"""`Param(shared=True)` is a parameter for each channel, with all its values tied."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls


def norm(x, layer):
    return torch.tanh(layer.mix[0] * (x - x.mean())) * layer.weight + layer.mix[1]


def conv(x, layer):
    return torch.tanh(layer.mix[0] * x @ layer.weight) + layer.mix[1]


def cell(gates, h, layer):
    return torch.tanh(layer.mix[0] * gates[0]) + layer.mix[1] * h


CASES = {
    "batch_norm": (norm, lambda: nn.BatchNorm1d(4)),
    "group_norm": (norm, lambda: nn.GroupNorm(2, 4)),
    "instance_norm": (norm, lambda: nn.InstanceNorm1d(4)),
    "layer_norm": (norm, lambda: nn.LayerNorm((4, 6))),
    "depthwise_conv": (conv, lambda: nn.Conv1d(4, 8, 3, groups=4)),
    "rnn": (cell, lambda: nn.RNN(6, 5)),
}


def declared(kind, maths, shared):
    return getattr(ls, kind)(params={"mix": ls.Param(2, init=[0.7, 0.2], shared=shared)})(maths)


@pytest.mark.parametrize("kind", CASES)
def test_its_gradient_is_the_sum_over_the_channels(kind):
    maths, build = CASES[kind]
    stock, x = build(), torch.randn(3, 4, 6)
    tied = ls.swap_layers(copy.deepcopy(stock), declared(kind, maths, True), strict=True)
    free = ls.swap_layers(stock, declared(kind, maths, False), backend="eager")
    name, shape, axis = ("mix_l0", (2, 1), 1) if kind == "rnn" else ("mix", (1, 2), 0)
    ys = [layer(x)[0] for layer in (tied, free)]
    grads = [
        torch.autograd.grad(y.sin().sum(), getattr(m, name))[0] for y, m in zip(ys, (tied, free), strict=True)
    ]
    assert tied.state_dict()[name].shape == shape
    assert_close(*ys)
    assert_close(grads[0], grads[1].sum(axis, keepdim=True))
    assert_close(pickle.loads(pickle.dumps(tied))(x)[0], ys[0])


def test_a_norm_that_is_folded_into_a_convolution_keeps_it(tmp_path):
    @ls.batch_norm(params={"gain": ls.Param(init=3.0, shared=True)})
    def scaled(x, layer):
        return layer.gain * x

    model, x = nn.Sequential(nn.Conv1d(4, 8, 3, groups=4), nn.BatchNorm1d(8)).eval(), torch.randn(2, 4, 9)
    plain = model[0](x)
    ls.swap_layers(model, [{"use": use, "fold": True} for use in ("stock_depthwise_conv", scaled)])
    for _ in range(2):
        assert_close(y := model(x), 3 * plain)
    assert_close(torch.autograd.grad(y.sum(), model[1].gain)[0], plain.sum()[None])
    assert ls.report(model)[0].formula == "stock_depthwise_conv+scaled"
    assert ls.verify(model, x).ok
    ls.export_onnx(model, x, tmp_path / "model.onnx")  # which checks the file against the model


def test_a_buffer_cannot_be_shared():
    with pytest.raises(ls.FormulaError, match="each channel tracks its own 'spread'"):
        ls.batch_norm(buffers={"spread": ls.Param(shared=True)})(norm)


def test_a_formula_keeps_its_declarations_under_another_decorator():
    gru = declared("gru", cell, True)
    assert ls.rnn(gru).params == gru.params
    wider = ls.group_norm(inputs={"mask": 1.0})(ls.builtin.dynamic_tanh)
    assert (wider.params, wider.inputs) == (ls.builtin.dynamic_tanh.params, {"mask": 1.0})
    fed = ls.group_norm(inputs={"alpha": 1.0})(ls.builtin.dynamic_tanh)
    assert (fed.params, fed.inputs) == ({}, {"alpha": 1.0})
    with pytest.raises(ls.FormulaError, match=r"declares inputs=, which .*depthwise_conv does not take"):
        ls.depthwise_conv(ls.builtin.masked_norm)
