import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import layerswap as ls
from layerswap import layers, runtime
from layerswap.builtin import choice_lstm, coupled_lstm, evonorm_b0, funnel, l1_norm, peephole
from tests.layers.twins import randn, shaken, swapped, unmarked


def settings(formula, **options):
    return layers.Settings(runtime.Binding(formula, options, backend="eager"))


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (nn.SyncBatchNorm(2), "batch_norm"),
        (nn.LSTMCell(2, 2), "lstm"),
        (nn.Conv3d(2, 4, 1, groups=2), "depthwise_conv"),
        (nn.Conv2d(1, 1, 3), None),
        (nn.Conv2d(4, 4, 3, groups=2), None),
        (nn.ConvTranspose2d(2, 2, 3, groups=2), None),
        (nn.InstanceNorm2d(2), "instance_norm"),
        (nn.GRU(2, 2), "gru"),
        (nn.Linear(2, 2), None),
    ],
)
def test_kind_of(module, kind):
    assert layers.kind_of(module) == kind


def test_the_layer_stays_itself_and_comes_back():
    layer, seen = nn.BatchNorm1d(3, momentum=None).eval().requires_grad_(False), []
    weight, keys = layer.weight, list(layer.state_dict())
    layer.register_forward_hook(lambda *_: seen.append(1))
    assert layers.convert(layer, settings(evonorm_b0)) == [(None, layer.v)]
    layer(torch.randn(4, 3, 2))
    assert seen == [1] and layer.weight is weight and not layer.training and not layer.v.requires_grad
    assert isinstance(layer, nn.BatchNorm1d) and "formula=evonorm_b0" in repr(layer)
    added = layer.v
    assert layers.revert(layer) == [(added, None)]
    assert type(layer) is nn.BatchNorm1d and list(layer.state_dict()) == keys
    assert vars(layer).keys() == vars(nn.BatchNorm1d(3)).keys()


def test_converting_twice_replaces_the_formula_and_keeps_what_the_same_one_learned():
    layer = swapped(nn.BatchNorm1d(3), evonorm_b0)
    added = layer.v
    assert layers.convert(layer, settings(evonorm_b0)) == [] and layer.v is added
    assert layers.convert(layer, settings(l1_norm, scale=2)) == [(added, None)]
    assert dict(layer.options) == {"scale": 2.0} and not hasattr(layer, "v")


def test_gates_inherit_their_blocks_by_name():
    stock = nn.LSTM(3, 4, bidirectional=True)
    layer = swapped(stock, choice_lstm, straight_through=True)
    assert list(layer.state_dict()) == [*stock.state_dict(), "formula_choice_lstm"]
    for name, old in stock.named_parameters():
        new = getattr(layer, name)
        assert torch.equal(new[:16], old) and 0 < new[16:].abs().max() <= 0.5
    before = list(layer.parameters())
    exchanged = layers.convert(layer, settings(coupled_lstm))
    assert exchanged == list(zip(before, layer.parameters(), strict=True))
    assert torch.equal(layer.weight_hh_l0, stock.weight_hh_l0[4:])
    layers.revert(layer)
    assert torch.equal(layer.weight_hh_l0[4:], stock.weight_hh_l0[4:])
    assert layer(torch.randn(2, 3))[0].shape == (2, 8)


@pytest.mark.parametrize("formula", [coupled_lstm, peephole])
def test_a_stock_checkpoint_is_adapted(formula):
    layer, state = shaken(swapped(nn.LSTMCell(3, 4), formula)), nn.LSTMCell(3, 4).state_dict()
    stock, extras = dict(state), {name: getattr(layer, name).clone() for name in formula.params}
    layers.adapt_stock_state(layer, "", state)
    layer.load_state_dict(state)
    rows = 4 * len(formula.gates)
    assert_close(
        unmarked(layer.state_dict()), {name: value[-rows:] for name, value in stock.items()} | extras
    )


def test_a_swapped_checkpoint_is_not_taken_for_a_stock_one():
    layer = swapped(nn.LSTMCell(3, 4), coupled_lstm)
    with pytest.raises(ls.LayerSwapError, match="load_state_dict"):
        layers.adapt_stock_state(layer, "", layer.state_dict())


def test_added_tensors_start_right_after_the_meta_device():
    @ls.lstm(params={"a": ls.Param(2, init=[1.0, 2.0]), "b": ls.Param(init=nn.init.ones_)})
    def cell(gates, state, layer):
        return gates.sum(0) * layer.a[0] + layer.a[1], state[1] + layer.b

    layer = swapped(nn.LSTM(3, 2, device="meta"), cell)
    assert layer.a_l0.is_meta
    layer.to_empty(device="cpu").reset_parameters()
    assert layer.a_l0.tolist() == [[1, 1], [2, 2]] and layer.b_l0.tolist() == [1, 1]


def named(name, init=0.0):
    return ls.batch_norm(params={name: ls.Param(init=init)})(lambda x, layer: x + getattr(layer, name))


@pytest.mark.parametrize(
    ("layer", "formula", "error", "text"),
    [
        (nn.BatchNorm1d(3), funnel, ls.RuleError, "does not fit BatchNorm1d"),
        (nn.BatchNorm1d(3), named("momentum"), ls.RuleError, "has an attribute of that name"),
        (nn.BatchNorm1d(3), named("a", nn.init.eye_), ls.FormulaError, "the init of 'a' failed"),
        (parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0"), coupled_lstm, ls.RuleError, "computed"),
    ],
)
def test_check_refuses_what_convert_could_not_do(layer, formula, error, text):
    with pytest.raises(error, match=text):
        layers.check(layer, settings(formula))


def test_a_subclass_reaches_the_formula_through_super_and_traces():
    class Doubled(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    x = randn(5, 3)
    model = nn.Sequential(swapped(Doubled(3).double(), l1_norm))
    plain = swapped(nn.BatchNorm1d(3).double(), l1_norm)
    traced = torch.fx.symbolic_trace(model)
    assert_close(traced(x), 2 * plain(x))
    assert_close(traced.eval()(x), 2 * plain.eval()(x))
    assert_close(model.eval()(x), 2 * plain(x))
