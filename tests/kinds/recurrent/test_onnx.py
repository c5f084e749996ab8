import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import layerswap as ls
from layerswap import builtin
from tests.onnx.running import Beside, assert_same, bodies, builtins, run, swapped

STEPS = {0: "steps", 1: "batch"}


@ls.lstm(gates=1, states={"count": 0.0, "same": 1.0})
def odd_shapes(gates, state, layer):
    h, c, count, _ = state
    layer.output(gates[0].amax() + torch.zeros_like(c))
    return torch.tanh(gates[0]), h, count + 1, torch.ones_like(c)


@ls.lstm(noise={"a": ls.Noise("normal", per="step"), "b": ls.Noise("normal", per="step")})
def always_noisy(gates, state, layer):
    h, c = builtin.stock_lstm(gates, state, layer)
    return h + layer.a - 0.5 * layer.b, c


@pytest.mark.full
def test_every_builtin(tmp_path):
    formulas = [*builtins("lstm"), *builtins("gru"), *builtins("rnn"), odd_shapes]
    layers = [swapped(getattr(nn, formula.kind.upper())(3, 5), formula) for formula in formulas]
    model, path = Beside(layers), tmp_path / "m.onnx"
    result = ls.export_onnx(model, torch.randn(4, 2, 3), path, dynamic_shapes=(STEPS,))
    assert result.ops == {formula.name: 1 for formula in formulas}
    for shape in ((7, 3, 3), (1, 1, 3)):
        assert_same(path, model, torch.randn(shape))
    stock = {name for name, ops in bodies(path).items() if {"LSTM", "GRU", "RNN"} & set(ops)}
    assert stock == {"stock_lstm", "recurrent_dropout", "variational_dropout", "episode_reset"} | {
        *("stock_gru", "episode_reset_gru", "stock_rnn")
    }


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        deep = nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=2, dropout=0.5)
        self.lstm = swapped(deep, builtin.slstm)
        self.cell = swapped(nn.LSTMCell(4, 3, bias=False), builtin.layer_norm_lstm)

    def forward(self, x, state):
        y, state = self.lstm(x, state)
        return y, state, self.cell(y[:, -1])


@pytest.mark.full
def test_layers_directions_projection_and_states(tmp_path):
    def inputs(batch, steps):
        h, c, n, m = (torch.rand(4, batch, size) + 0.5 for size in (2, 5, 5, 5))
        return torch.randn(batch, steps, 3), ls.State(h, c, {"n": n, "m": m})

    model, batch = Stream(), {1: "batch"}
    shapes = ({0: "batch", 1: "steps"}, [batch, batch, {"n": batch, "m": batch}])
    ls.export_onnx(model, inputs(2, 4), tmp_path / "m.onnx", dynamic_shapes=shapes)
    assert_same(tmp_path / "m.onnx", model, *inputs(3, 7))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stock = swapped(nn.LSTM(3, 4, bidirectional=True), builtin.stock_lstm)
        self.changed = swapped(nn.LSTM(8, 4, bidirectional=True), builtin.episode_reset)

    def forward(self, x, lengths, reset, h):
        packed, first = self.stock(pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False), (h, h))
        with ls.feed(self, reset=reset):
            packed, second = self.changed(packed)
        whole = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[0])[0]
        return pad_packed_sequence(packed), whole, packed.data.mean(0), first, second


def test_lengths_stay_run_time_values(tmp_path):
    def inputs(steps, *lengths):
        x, lengths = torch.randn(steps, len(lengths), 3), torch.tensor(lengths)
        x[torch.arange(steps)[:, None] >= lengths] = 1e30
        return x, lengths, torch.rand(steps, len(lengths)) < 0.3, torch.randn(2, len(lengths), 4)

    model, path = Packed(), tmp_path / "m.onnx"
    shapes = (STEPS, {0: "batch"}, STEPS, {1: "batch"})
    ls.export_onnx(model, inputs(4, 2, 4, 3), path, dynamic_shapes=shapes)
    for sizes in ((9, 1, 7, 3, 7, 5), (3, 3), (2, 1, 1)):
        assert_same(path, model, *inputs(*sizes))
    with pytest.raises(ls.ExportError, match="padded tensor and the lengths"):
        ls.export_onnx(model.stock, pack_padded_sequence(torch.randn(2, 1, 3), [2]), path)


def test_noise_in_eval_is_checked_and_stays_random(tmp_path):
    model, path = swapped(nn.LSTM(3, 64), always_noisy), tmp_path / "m.onnx"
    assert ls.export_onnx(model, torch.randn(4, 2, 3), path, dynamic_shapes=(STEPS,)).max_error < 1e-5
    y = run(path, torch.zeros(1, 200, 3))[0]
    assert (y - y.mean(1, keepdim=True)).std() == pytest.approx(1.25**0.5, rel=0.05)  # two separate draws
