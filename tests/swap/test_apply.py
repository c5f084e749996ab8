import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import block, doubled_conv, image, names, shifted_norm, swap, twins


def test_the_model_and_its_parameters_are_the_same_objects():
    model = block()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert swap(model, "stock") is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys


def test_a_single_layer_is_a_model():
    layer, stock = twins(nn.BatchNorm2d(4))
    x = image()
    assert_close(swap(layer, shifted_norm)(x), stock(x) + 1)
    assert [(row.name, row.calls) for row in ls.report(layer)] == [("", 1)]


def test_mode_frozen_weights_momentum_and_hooks_are_kept_per_layer():
    model, stock = twins(nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.BatchNorm2d(4).eval()))
    model[1].weight.requires_grad_(False)
    seen = []
    model[0].register_forward_hook(lambda *args: seen.append(args[2]))
    swap(model, "stock")
    for x in (image(), image() + 3):
        assert_close(model(x), stock(x))
    assert_close(model.state_dict(), stock.state_dict())
    assert [layer.training for layer in model] == [True, False]
    assert len(seen) == 2 and not model[1].weight.requires_grad


def test_a_layer_under_two_names_is_swapped_once_by_either():
    norm = nn.BatchNorm2d(4)
    model = swap(nn.Sequential(norm, nn.ReLU(), norm), [{"match": {"name": "2"}, "use": shifted_norm}])
    model(image())
    assert model[0] is model[2]
    assert [(row.name, row.calls) for row in ls.report(model)] == [("0", 2)]


@pytest.mark.parametrize(
    "alter", [parametrizations.weight_norm, lambda conv: prune.l1_unstructured(conv, "weight", 0.5)]
)
def test_computed_weights_are_read_on_every_call(alter):
    model, stock = twins(block()[:1])
    alter(model[0]), alter(stock[0])
    swap(model, doubled_conv)
    with torch.no_grad():
        for parameter in (*model.parameters(), *stock.parameters()):
            parameter.add_(0.5)
    x = image()
    assert_close(model(x), 2 * stock(x))


def test_the_first_matching_rule_wins():
    model = nn.Sequential(block(), block())
    swap(model, [{"match": {"name": "0.*"}, "use": "keep"}, "stock"])
    assert names(ls.report(model)) == ["1.0", "1.1"]


def test_added_and_resized_parameters_reach_the_optimizer():
    model = nn.ModuleDict({"norm": nn.BatchNorm1d(4), "lstm": nn.LSTM(4, 3), "head": nn.Linear(3, 1)})
    groups = [{"params": model[name].named_parameters(name)} for name in ("head", "norm", "lstm")]
    optimizer = torch.optim.Adam(groups)

    def step():
        model.head(model.lstm(model.norm(torch.randn(5, 4)))[0]).sum().backward()
        optimizer.step()

    def assert_in_step():
        for group, name in zip(optimizer.param_groups, ("head", "norm", "lstm"), strict=True):
            assert list(map(id, group["params"])) == list(map(id, model[name].parameters()))
            assert group["param_names"] == [key for key, _ in model[name].named_parameters(name)]
        assert set(optimizer.state) <= set(model.parameters())

    step()
    rules = [shifted_norm, {"use": "choice_lstm", "with": {"straight_through": True}}]
    swap(model, rules, optimizer=optimizer)
    assert_in_step()
    assert model.norm.weight in optimizer.state and model.lstm.weight_ih_l0 not in optimizer.state
    step()
    assert not torch.equal(model.norm.shift, torch.ones(4))
    ls.restore(model, optimizer=optimizer)
    assert_in_step()


def test_added_parameters_take_their_place_in_the_models_order():
    model = nn.Sequential(block(), block())
    optimizer = torch.optim.SGD(model.parameters())
    swap(model, shifted_norm, optimizer=optimizer)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


@ls.depthwise_conv
def wrong_shape(x, layer):
    return x


@pytest.mark.parametrize(
    ("rules", "kwargs", "error", "words"),
    [
        ([shifted_norm, wrong_shape], {}, ls.FormulaError, "test_apply.py"),
        ([shifted_norm, {"match": {"name": "9"}, "use": doubled_conv}], {}, ls.RuleError, "Nearest misses"),
        (shifted_norm, {"optimizer": "adam"}, ls.LayerSwapError, "optimizer= takes"),
        (
            shifted_norm,
            {"example_inputs": torch.ones(1)},
            ls.LayerSwapError,
            "does not run on example_inputs",
        ),
        ([{"match": {"name": "*"}, "use": "keep"}], {}, ls.RuleError, "swap nothing"),
    ],
)
def test_an_error_leaves_the_model_untouched(rules, kwargs, error, words):
    model, stock = twins(nn.Sequential(nn.BatchNorm2d(4), block()))
    with pytest.raises(error, match=words):
        swap(model, rules, **kwargs)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert_close(model.state_dict(), stock.state_dict())


def test_a_model_without_such_layers_is_an_error():
    with pytest.raises(ls.RuleError, match="has no layer of any kind"):
        swap(nn.Linear(2, 2), "stock")
    with pytest.raises(ls.LayerSwapError, match=r"takes a torch\.nn\.Module"):
        swap(block().state_dict(), "stock")


def test_swapping_twice_replaces_the_formula_and_restore_keeps_trained_weights():
    model, stock = twins(block())
    swap(swap(model, "stock"), shifted_norm)
    assert [row.formula for row in ls.report(model)] == ["stock_depthwise_conv", "shifted_norm"]
    with torch.no_grad():
        model[1].weight.fill_(3), stock[1].weight.fill_(3)
    assert ls.restore(model) is model
    assert list(map(type, model)) == list(map(type, stock)) and not ls.report(model)
    assert_close(model.state_dict(), stock.state_dict())
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"layerswap" not in saved.getvalue()


def test_a_stock_checkpoint_loads_after_tensors_were_added():
    model, trained = swap(block(), shifted_norm), block()
    state = trained.state_dict()
    ls.load_stock_state(model, state)
    assert_close(
        model.state_dict(), {**state, "1.shift": torch.ones(4), "1.formula_shifted_norm": torch.tensor(0)}
    )
    assert "1.shift" not in state


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    model = swap(block(), shifted_norm)
    before, state = copy.deepcopy(model.state_dict()), block().state_dict()
    del state["1.bias"]
    with pytest.raises(ls.LayerSwapError, match=r"1\.bias"):
        ls.load_stock_state(model, state)
    assert_close(model.state_dict(), before)


def test_resized_weights_stay_tied_across_layers():
    model = nn.ModuleList([nn.LSTM(3, 3), nn.LSTMCell(3, 3)])
    model[1].weight_hh = model[0].weight_hh_l0
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ls.RuleError, match="1 shares one"):
        swap(model, [{"match": {"name": "0"}, "use": "coupled_lstm"}])
    for change, rows in ((partial(swap, rules="coupled_lstm"), 9), (ls.restore, 12)):
        change(model, optimizer=optimizer)
        assert model[1].weight_hh is model[0].weight_hh_l0 and len(model[1].weight_hh) == rows
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        ("l1_norm", "fast", "stock_batch_norm takes the place of l1_norm; to fold"),
        (shifted_norm, "stock", "takes the place of shifted_norm, and drops shift"),
        (shifted_norm, "l1_norm", "l1_norm drops shift, which the layer had with shifted_norm"),
        ({"use": "l1_norm", "with": {"scale": 3.0}}, {"use": "l1_norm", "fold": True}, "drops scale=3.0"),
    ],
)
def test_a_second_swap_says_what_it_takes_away(first, second, text):
    model = swap(block(), first)
    assert text in ls.plan(model, second)[1].reason
    with pytest.warns(ls.LayerSwapWarning, match=text):
        swap(model, second)


def test_a_layer_without_tensors_gets_new_ones_like_its_neighbours():
    model = nn.Sequential(nn.Linear(4, 4), nn.GroupNorm(2, 4, affine=False)).to("meta", torch.float64)
    added = swap(model, "evonorm_s0")[1].v
    assert (added.device.type, added.dtype) == ("meta", torch.float64)


@pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")
def test_a_redefined_formula_keeps_the_tensors_that_it_still_has():
    def redefined(*params):
        return ls.layer_norm(
            lambda x, layer: x * sum(getattr(layer, name) for name in params),
            params=dict.fromkeys(params, ls.Param()),
        )

    layer = swap(nn.LayerNorm(2), redefined("a"))
    nn.init.constant_(layer.a, 7)
    assert swap(layer, redefined("a", "b")).a.tolist() == [7, 7]
    with pytest.warns(ls.LayerSwapWarning, match="drops a,"):
        swap(layer, redefined("b"))


def test_a_second_swap_names_the_gate_that_it_drops():
    with pytest.warns(ls.LayerSwapWarning, match="drops .*the gate i,"):
        swap(swap(nn.LSTM(3, 4), "peephole"), "coupled_lstm")
