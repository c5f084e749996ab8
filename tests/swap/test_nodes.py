"""Models that are graphs already."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import layerswap as ls
from tests.layers.twins import unmarked
from tests.swap.models import (
    Functional,
    NormAct,
    block,
    doubled_conv,
    image,
    names,
    shifted_norm,
    swap,
    twins,
)

GRAPHS = {
    "traced": lambda model, x: fx.symbolic_trace(model),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
    "decomposed": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
}


def graph_of(how, model, x):
    return GRAPHS[how](copy.deepcopy(model), x)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("how", GRAPHS)
def test_a_graph_gets_what_the_model_would(how, training):
    model, x = nn.Sequential(block(), NormAct(4), Functional()).train(training), image()
    graph, stock = graph_of(how, model, x), copy.deepcopy(model)
    keys = list(graph.state_dict())
    rules = [doubled_conv, "l1_norm"]
    assert_close(swap(graph, rules)(x), swap(model, rules)(x))
    assert list(unmarked(graph.state_dict())) == keys
    assert len(graph.state_dict()) == len(keys) + 5
    assert_close(unmarked(graph.state_dict()), {key: model.state_dict()[key] for key in keys})
    assert [row.calls for row in ls.report(graph)] == [1] * 5
    assert_close(copy.deepcopy(graph)(x), model(x))
    ls.restore(graph).load_state_dict({key: stock.state_dict()[key] for key in keys})
    assert_close(graph(x), stock(x))
    assert not ls.report(graph)


def test_an_exported_layer_keeps_its_name_type_and_keys():
    model, x = nn.Sequential(block(), block()), image()
    graph = graph_of("exported", model, x)
    rules = [{"match": {"name": "1.*", "type": "BatchNorm2d", "before": "ReLU"}, "use": shifted_norm}]
    assert names(ls.report(swap(graph, rules))) == ["1.1"]
    assert graph.state_dict().keys() == swap(model, rules).state_dict().keys()


def test_a_rewritten_graph_can_be_pickled():
    graph, x = swap(fx.symbolic_trace(Functional()), [doubled_conv, shifted_norm]), image()
    assert_close(pickle.loads(pickle.dumps(graph))(x), graph(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), nn.LSTMCell(6, 3)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return self.cell(y[:, 0], self.cell(y[:, 1])), h, c


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_exported_lstms_are_swapped():
    model, x = Recurrent(), image(2, 5, 4)
    graph = graph_of("exported", model, x)
    swap(graph, "hard_sigmoid_lstm"), swap(model, "hard_sigmoid_lstm")
    assert_close(graph(x), model(x))
    assert names(ls.report(graph)) == ["lstm", "cell"]
    assert_close(ls.restore(graph)(x), ls.restore(model)(x))


FOLD = [{"use": "stock_batch_norm", "fold": True}, {"use": doubled_conv, "fold": True}]


@pytest.mark.parametrize("activation", [nn.SiLU(inplace=True), nn.LeakyReLU(0.3), nn.ReLU6()])
@pytest.mark.parametrize("how", ["traced", "exported"])
def test_a_following_activation_is_folded_and_restored(how, activation):
    model, stock = twins(nn.Sequential(nn.BatchNorm2d(4), activation, block()[0], nn.GELU("tanh")))
    x = image()
    graph = swap(GRAPHS[how](model, x), FOLD)
    assert all("+" in row.formula for row in ls.report(graph))
    expected = stock[3](2 * stock[:3](x))
    assert_close(graph(x), expected)
    assert_close(model(x), stock(x))  # a traced graph shares its layers with the model
    assert_close(swap(graph, FOLD)(x), expected)
    with pytest.warns(ls.LayerSwapWarning, match="takes the place of doubled_conv"):
        assert_close(swap(copy.deepcopy(graph), "stock")(x), stock(x))
    assert_close(ls.restore(copy.deepcopy(graph))(x), stock(x))


def test_a_folded_graph_can_be_pickled():
    graph, x = swap(fx.symbolic_trace(block()), FOLD), image()
    assert_close(pickle.loads(pickle.dumps(graph))(x), graph(x))


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.hooked, self.free = (nn.BatchNorm2d(4) for _ in range(3))
        self.hooked.register_forward_hook(lambda *args: None)

    def forward(self, x):
        x = self.shared(x)
        return torch.sigmoid(self.free(self.hooked(x.relu() + x).relu()))


def test_nothing_is_folded_where_the_value_between_is_read():
    model, stock = twins(Forked())
    graph = fx.symbolic_trace(model)
    assert {row.name: row.reason for row in ls.plan(graph, FOLD[:1])} == {
        "shared": "not folded: more than one node reads its result",
        "hooked": "not folded: a hook reads the value between",
        "free": "with the sigmoid that follows",
    }
    x = image()
    assert_close(swap(graph, FOLD[:1])(x), stock(x))
    assert_close(ls.restore(graph)(x), stock(x))


@pytest.mark.parametrize("name", ["1", "2"])
def test_a_hook_added_to_a_folded_graph_is_an_error(name):
    graph = swap(fx.symbolic_trace(block()), FOLD)
    graph.get_submodule(name).register_forward_hook(lambda *args: None)
    with pytest.raises(ls.LayerSwapError, match="Swap again"):
        graph(image())
    assert "+" not in ls.report(swap(graph, FOLD))[1].formula


def test_the_hooks_of_a_trial_run_are_not_warned_of():
    graph = swap(fx.symbolic_trace(block()), FOLD)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ls.LayerSwapWarning)
        assert ls.plan(graph, FOLD, example_inputs=image()).ok


def test_a_folded_formula_reads_its_closure_at_swap_time():
    gain = 2.0
    formula, x = ls.batch_norm(lambda x, layer: gain * x), image()
    graph = swap(fx.symbolic_trace(block()[1:]), [{"use": formula, "fold": True}])
    gain = 3.0
    assert_close(graph(x), 2 * x.relu())


@pytest.mark.parametrize("how", ["traced", "exported"])
def test_folding_and_unfolding_keep_what_the_formula_has_learned(how):
    graph = swap(graph_of(how, block(), image()), shifted_norm)
    nn.init.constant_(graph.get_parameter("1.shift"), 3)
    for fold in (True, False):
        swap(graph, {"use": shifted_norm, "fold": fold})
        assert graph.get_parameter("1.shift").tolist() == [3] * 4


class Lowered(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.inner = module

    def forward(self, x):
        return self.inner(x) - 1


class OwnNorm(nn.BatchNorm2d):
    pass


@pytest.mark.filterwarnings("ignore:.*drops the formula")
@pytest.mark.parametrize(
    ("cls", "use", "after"),
    [
        ("BatchNorm2d", Lowered, lambda y: (y - 1).relu()),
        ("BatchNorm2d", OwnNorm, torch.relu),
        ("ReLU", nn.Tanh, torch.tanh),
    ],
)
@pytest.mark.parametrize("at_once", [False, True])
def test_replacing_a_part_of_a_fold_undoes_it(cls, use, after, at_once):
    graph, x = fx.symbolic_trace(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())), image()
    rules = [{"match": {"type": cls}, "use": use}, "fast"]
    for each in [rules] if at_once else reversed(rules):
        swap(graph, each)
    normed = nn.BatchNorm2d(4)(x)
    assert_close(graph(x), after(normed))
    assert not any("+" in row.formula for row in ls.report(graph))
    assert_close(ls.restore(graph)(x), normed.relu())
