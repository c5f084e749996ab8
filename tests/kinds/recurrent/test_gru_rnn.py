"""What `nn.GRU`, `nn.RNN` and their cells have beyond the LSTM's tests, and side inputs that learn."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import layerswap as ls
from tests.backends.agreement import DEVICES, check_lstm, each_backend
from tests.layers.twins import assert_same_step, randn, swapped
from tests.onnx.running import Beside, assert_same, bodies

DEEP = {"num_layers": 2, "bidirectional": True}


def stock_formula(stock):
    return ls.builtin.stock_gru if isinstance(stock, nn.GRU | nn.GRUCell) else ls.builtin.stock_rnn


@pytest.mark.parametrize("form", ["batched", "unbatched", "packed", "empty"])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (nn.GRU, {"batch_first": True, "dropout": 0.4, **DEEP}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, DEEP),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_equals_the_stock_layer(cls, settings, form):
    stock, batch = cls(3, 5, **settings).double(), {"unbatched": (), "empty": (0,)}.get(form, (4,))
    layer, x = swapped(stock, stock_formula(stock)), randn(6, *batch, 3)
    if form == "packed":
        x = pack_padded_sequence(x, [2, 6, 1, 4], enforce_sorted=False)
    elif stock.batch_first and batch:
        x = x.transpose(0, 1)
    for hx in (None, randn(stock.num_layers * (1 + stock.bidirectional), *batch, 5)):
        assert_same_step(layer, stock, x, hx)


@pytest.mark.parametrize("batch", [(4,), ()])
@pytest.mark.parametrize(
    "stock", [nn.GRUCell(3, 5), nn.RNNCell(3, 5, nonlinearity="relu")], ids=["gru", "rnn"]
)
def test_a_cell_equals_the_stock_cell(stock, batch):
    for hx in (None, randn(*batch, 5)):
        assert_same_step(swapped(stock.double(), stock_formula(stock)), stock, randn(*batch, 3), hx)


@pytest.mark.parametrize("rules", ["stock_all", "fast"])
def test_the_set_stock_leaves_them_and_the_others_take_them(rules):
    model = nn.ModuleList([nn.LSTM(3, 5), nn.GRU(3, 5), nn.RNNCell(3, 5)])
    assert [row.kind for row in ls.report(ls.swap_layers(model, "stock", backend="eager"))] == ["lstm"]
    assert [row.kind for row in ls.report(ls.swap_layers(model, rules, backend="eager"))] == [
        "lstm",
        "gru",
        "rnn",
    ]


def test_other_gates_keep_the_stock_ones_and_restore():
    @ls.gru(gates=("z", "n"))
    def light(gates, h, layer):
        return torch.lerp(gates[1].relu(), h, gates[0].sigmoid())

    layer = nn.GRU(3, 5)
    stock = layer.weight_hh_l0.detach().clone()
    assert_close(ls.swap_layers(layer, light, backend="eager").weight_hh_l0, stock[5:])
    assert_close(ls.restore(layer).weight_hh_l0[5:], stock[5:])


def test_an_lstm_formula_reads_each_bias():
    @ls.lstm(gates=1)
    def apart(gates, state, layer):
        return (gates[0] * layer.bias_hh[0]).tanh(), state[1] + layer.bias[0] - layer.bias_ih[0].square()

    check_lstm(apart, "cpp")


def test_an_exported_graph_gets_its_layers_back():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.cell = nn.GRU(3, 5), nn.RNNCell(5, 4, nonlinearity="relu")

        def forward(self, x):
            y, h = self.gru(x)
            return y, self.cell(h[0])

    model, x = Both().double(), randn(4, 2, 3).detach()
    graph = ls.swap_layers(torch.export.export(model, (x,)).module(), "stock_all", backend="eager")
    assert_close(graph(x), model(x))
    assert [(row.kind, row.calls) for row in ls.report(graph)] == [("gru", 1), ("rnn", 1)]


@pytest.mark.full
def test_onnx_has_its_own_ops_and_keeps_the_length_of_unswapped_layers(tmp_path):
    layers = [nn.GRU(3, 5, bias=False, **DEEP), nn.RNN(3, 5, nonlinearity="relu")]
    model = Beside([*layers, *(swapped(layer, stock_formula(layer)) for layer in layers)])
    ls.export_onnx(model, torch.randn(4, 2, 3), path := tmp_path / "m.onnx", dynamic_shapes=({0: "steps"},))
    assert_same(path, model, torch.randn(7, 2, 3))
    assert not any("Scan" in ops for ops in bodies(path).values())


@ls.gru(gates=1, inputs={"scale": 1.0, "shift": 0.0, "context": 0.0})
def modulated(gates, h, layer):
    return torch.tanh(gates[0] * layer.scale + layer.shift + layer.context * h)


@each_backend
@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize("packed", [pytest.param(False, marks=pytest.mark.full), True])
def test_side_inputs_of_each_form_learn_on_the_kernels(packed, backend):
    layer = (
        ls.swap_layers(nn.GRU(3, 5, batch_first=True), modulated, backend=backend)
        .to(DEVICES[backend])
        .double()
    )
    x, *sides = (
        torch.randn(shape, dtype=torch.float64).to(DEVICES[backend]).requires_grad_()
        for shape in ((3, 4, 3), (3, 4), (3, 4, 5), (3, 1, 5))
    )
    lengths = [2, 4, 3] if packed else [4] * 3
    given = pack_padded_sequence(x, lengths, True, enforce_sorted=False) if packed else x
    with ls.feed(layer, scale=sides[0]):
        y = layer(given, shift=sides[1], context=sides[2])[0]
    y, (w, u, b, c), expected = pad_packed_sequence(y, True)[0] if packed else y, layer.parameters(), []
    for sample, length in enumerate(lengths):
        h = x.new_zeros(5)
        for t in range(length):
            gate = w @ x[sample, t] + u @ h + b + c
            h = torch.tanh(gate * sides[0][sample, t] + sides[1][sample, t] + sides[2][sample, 0] * h)
            expected.append(h)
    actual, expected = torch.cat([row[:n] for row, n in zip(y, lengths, strict=True)]), torch.stack(expected)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(one.sin().sum(), (x, *sides, u)) for one in (actual, expected)))
    assert ls.report(layer)[0].backend == backend


@pytest.mark.full
def test_side_inputs_of_each_form_in_onnx(tmp_path):
    class Fed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = swapped(nn.GRU(3, 5), modulated)

        def forward(self, x):
            return self.layer(
                x,
                scale=x[..., 0],
                shift=x[..., 1:2].expand(-1, -1, 5),
                context=x[:1, :, :1].expand(-1, -1, 5),
            )

    ls.export_onnx(
        model := Fed(), torch.randn(4, 2, 3), path := tmp_path / "m.onnx", dynamic_shapes=({0: "steps"},)
    )
    assert_same(path, model, torch.randn(7, 2, 3))
