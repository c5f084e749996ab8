import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from layerswap.builtin import peephole, slstm, stock_lstm, variational_dropout, zoneout
from tests.layers.twins import assert_same_step, randn, shaken, step, swapped, tensors_in
from tests.references.cells import REFERENCES

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
DEEP = {"num_layers": 2, "bidirectional": True}


def start_for(lstm, *batch):
    count = lstm.num_layers * (1 + lstm.bidirectional)
    return randn(count, *batch, lstm.proj_size or lstm.hidden_size), randn(count, *batch, lstm.hidden_size)


def tensors_of(layer, suffix):
    return {name.removesuffix(suffix): p for name, p in layer.named_parameters() if name.endswith(suffix)}


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("form", ["batched", "unbatched", "strided", "sorted", "unsorted", "empty"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": True, "dropout": 0.4, **DEEP}, {"proj_size": 2, "bias": False, **DEEP}],
    ids=["plain", "dropout", "projected"],
)
def test_equals_the_stock_layer(settings, form, given):
    stock = nn.LSTM(3, 5, **settings).double()
    layer, batch = swapped(stock, stock_lstm), {"unbatched": (), "empty": (0,)}.get(form, (4,))
    x = randn(6, *batch, 6)[..., ::2] if form == "strided" else randn(6, *batch, 3)
    if form in ("sorted", "unsorted"):
        lengths = [6, 4, 4, 1] if form == "sorted" else [2, 6, 1, 4]
        x = pack_padded_sequence(x, lengths, enforce_sorted=form == "sorted")
    elif stock.batch_first and batch:
        x = x.transpose(0, 1)
    layer.flatten_parameters()
    for training in (True, False):
        hx = start_for(stock, *batch) if given else None
        assert_same_step(layer.train(training), stock.train(training), x, hx)


def test_a_packed_result_unpacks_in_the_callers_order():
    x = pack_padded_sequence(randn(4, 3, 3), [2, 4, 3], enforce_sorted=False)
    stock = nn.LSTM(3, 5).double()
    assert_close(swapped(stock, stock_lstm)(x)[0], stock(x)[0])


@pytest.mark.parametrize("batch", [(4,), ()])
def test_a_cell_equals_the_stock_cell(batch):
    stock = nn.LSTMCell(3, 5).double()
    for hx in (None, (randn(*batch, 5), randn(*batch, 5))):
        assert_same_step(swapped(stock, stock_lstm), stock, randn(*batch, 3), hx)


def test_each_layer_and_direction_has_its_own_extra_parameters():
    layer, x = shaken(swapped(nn.LSTM(3, 5, **DEEP).double(), peephole)), randn(6, 4, 3)

    def one(x, suffix):
        start = (x.new_zeros(4, 5),) * 2
        return REFERENCES["peephole"](
            x, start, tensors_of(layer, suffix), {}, training=True, noise={}, inputs={}
        )[0]

    def reference(x):
        for depth in ("_l0", "_l1"):
            x = torch.cat([one(x, depth), one(x.flip(0), depth + "_reverse").flip(0)], 2)
        return x

    assert_close(step(layer, x, call=lambda x: layer(x)[0]), step(layer, x, call=reference))


def test_weight_dropout_is_seen():
    stock, x = nn.LSTM(3, 5).double(), randn(6, 4, 3)
    layer, raw = swapped(stock, stock_lstm), stock.weight_hh_l0
    del layer.weight_hh_l0, stock.weight_hh_l0
    for _ in range(2):
        layer.weight_hh_l0 = stock.weight_hh_l0 = nn.functional.dropout(raw, 0.5)
        assert_close(layer(x), stock(x))


@pytest.mark.parametrize("cls", [nn.LSTM, nn.LSTMCell])
def test_autocast_runs_in_the_low_dtype_and_keeps_float32_gradients(cls):
    stock, x = cls(3, 5), torch.randn(4, 3)
    layer, hx = swapped(stock, stock_lstm, backend="eager"), stock(x)[1] if cls is nn.LSTM else stock(x)
    with torch.autocast("cpu", torch.bfloat16):
        found = step(layer, x, tuple(t.detach() for t in hx))
    assert {t.dtype for t in found["result"]} == {torch.bfloat16}
    found["result"] = [t.float() for t in found["result"]]
    assert_close(found, step(stock, x, tuple(t.detach() for t in hx)), atol=3e-2, rtol=3e-2)


@pytest.mark.parametrize(
    ("args", "error", "text"),
    [
        ((randn(3),), ValueError, "Expected input to be 2D or 3D"),
        ((randn(6, 4, 2),), RuntimeError, "Expected 3, got 2"),
        ((randn(0, 4, 3),), RuntimeError, "sequence length to be larger than 0"),
        ((torch.ones(6, 4, 3),), (ValueError, RuntimeError), "dtype|type"),
        ((randn(6, 4, 3), (randn(1, 2, 5), randn(1, 4, 5))), RuntimeError, r"hidden\[0\] size \(1, 4, 5\)"),
        ((randn(6, 4, 3), (randn(1, 4, 5), randn(1, 4, 6))), RuntimeError, r"hidden\[1\] size \(1, 4, 5\)"),
        ((randn(6, 3), (randn(1, 1, 5), randn(1, 1, 5))), RuntimeError, r"2-D|size \(1, 5\)"),
    ],
)
def test_bad_input_raises_what_the_stock_layer_raises(args, error, text):
    stock = nn.LSTM(3, 5).double()
    for layer in (stock, swapped(stock, stock_lstm)):
        with pytest.raises(error, match=text):
            layer(*args)


class TestState:
    @pytest.fixture
    def layer(self):
        return swapped(nn.LSTM(3, 5, num_layers=2).double(), slstm)

    @pytest.mark.parametrize("batch", [(4,), ()])
    def test_a_stream_in_chunks_equals_the_whole(self, layer, batch):
        def in_chunks(x):
            first, state = layer(x[:2])
            second, state = layer(x[2:], state)
            return torch.cat([first, second]), state

        x = randn(6, *batch, 3)
        assert_close(step(layer, x, call=in_chunks), step(layer, x))

    def test_extras_follow_the_callers_order_through_a_packed_batch(self, layer):
        x, lengths = randn(6, 3, 3), [2, 4, 3]
        _, state = layer(x[:2])
        _, end = layer(pack_padded_sequence(x[2:], lengths, enforce_sorted=False), state)
        for sample, length in enumerate(lengths):
            alone = layer(x[: 2 + length, sample])[1]
            assert_close([tensor[:, sample] for tensor in tensors_in(end)], tensors_in(alone))

    def test_a_cell_matches_the_reference(self):
        cell, x, state = swapped(nn.LSTMCell(3, 5).double(), slstm), randn(3, 4, 3), None
        for row in x:
            state = cell(row, state)
        start, tensors = (x.new_zeros(4, 5),) * 4, dict(cell.named_parameters())
        _, expected = REFERENCES["slstm"](x, start, tensors, {}, training=True, noise={}, inputs={})
        assert_close(tensors_in(state), list(expected))

    def test_it_unpacks_detaches_moves_and_saves(self, layer):
        state = layer(randn(6, 4, 3))[1]
        h, c = state
        assert h is state[0] and c is state[1] and list(state.extra) == ["n", "m"]
        moved = state.detach().to(torch.float32)
        assert [(t.dtype, t.requires_grad) for t in tensors_in(moved)] == [(torch.float32, False)] * 4
        assert torch.utils._pytree.tree_leaves(moved) == tensors_in(moved)
        torch.save(moved, file := io.BytesIO())
        assert_close(tensors_in(torch.load(io.BytesIO(file.getvalue()))), tensors_in(moved))

    def test_a_plain_pair_needs_restart_states(self, layer):
        x = randn(6, 4, 3)
        h, c = layer(x)[1]
        with pytest.raises(ls.LayerSwapError, match="restart_states"):
            layer(x, (h, c))
        with pytest.raises(ls.LayerSwapError, match="the State passed in has"):
            layer(x, ls.State(h, c, {"n": c}))
        fresh = ls.State(h, c, {"n": torch.zeros_like(c), "m": torch.zeros_like(c)})
        assert_close(swapped(layer, slstm, restart_states=True)(x, (h, c))[0], layer(x, fresh)[0])


class TestNoise:
    @pytest.mark.parametrize(("formula", "shape"), [(zoneout, (6, 4, 5)), (variational_dropout, (4, 5))])
    def test_it_comes_from_torchs_generator(self, formula, shape):
        layer, x = swapped(nn.LSTM(3, 5).double(), formula, backend="eager"), randn(6, 4, 3)
        torch.manual_seed(1)
        noise = {name: torch.rand(shape, dtype=torch.float64) for name in formula.noise}
        args = (x, (x.new_zeros(4, 5),) * 2, tensors_of(layer, "_l0"), dict(layer.options))
        torch.manual_seed(1)
        assert_close(layer(x)[0], REFERENCES[formula.name](*args, training=True, noise=noise, inputs={})[0])
        before = torch.get_rng_state()
        layer.eval()(x)
        assert torch.equal(torch.get_rng_state(), before)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_draws_the_same_again(self, reentrant):
        layer, x, grads = swapped(nn.LSTM(3, 5).double(), zoneout, backend="eager"), randn(6, 4, 3), []
        for run in (lambda f: f(x), lambda f: checkpoint(f, x, use_reentrant=reentrant)):
            torch.manual_seed(1)
            run(lambda x: layer(x)[0]).sum().backward()
            grads.append(x.grad)
            x.grad = None
        assert_close(*grads)

    def test_a_cell_warns_that_it_cannot_hold_noise_for_a_sequence(self):
        with pytest.warns(ls.LayerSwapWarning, match="one step at a time"):
            swapped(nn.LSTMCell(3, 5), variational_dropout)


def test_a_cell_gives_zero_gradients_for_an_empty_batch():
    cell = swapped(nn.LSTMCell(3, 5), stock_lstm)
    cell(torch.empty(0, 3))[0].sum().backward()
    assert all(p.grad is not None and not p.grad.any() for p in cell.parameters())
