"""Options as attributes, and the classes of swapped layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import layerswap as ls
from tests.layers.twins import assert_same_step, randn, swapped

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("taps", torch.rand(3, 1, 3))

    def forward(self, x):
        return F.conv1d(x, self.taps, groups=3)


@pytest.mark.parametrize(
    ("make", "formula", "name", "value"),
    [
        (lambda: nn.BatchNorm1d(3), "norm_act", "activation", "silu"),
        (lambda: nn.BatchNorm1d(3), "ghost_norm", "chunk_size", 2),
        (lambda: nn.Conv1d(3, 3, 3, groups=3), "central_difference", "theta", 0.1),
        (
            lambda: parametrizations.weight_norm(nn.Conv1d(3, 3, 3, groups=3)),
            "central_difference",
            "theta",
            0.1,
        ),
        (Blur, "central_difference", "theta", 0.1),
        (lambda: nn.LSTM(5, 2), "layer_norm_lstm", "eps", 0.5),
    ],
)
def test_assigning_to_an_options_name_sets_it(make, formula, name, value):
    stock = nn.Sequential(make()).double()
    expected = ls.swap_layers(copy.deepcopy(stock), {"use": formula, "with": {name: value}}, backend="eager")
    original = ls.swap_layers(stock, formula, backend="eager")
    model, path = copy.deepcopy(original), ls.report(original)[0].name
    layer = model.get_submodule(path)
    setattr(layer, name, value)
    assert getattr(layer, name) == layer.options[name] == value != getattr(original.get_submodule(path), name)
    assert type(layer) is type(original.get_submodule(path))
    assert_same_step(model, expected, randn(4, 3, 5))
    ls.restore(model)
    assert not hasattr(layer, name)


@pytest.mark.parametrize("value", ["2", nn.ReLU(), nn.Parameter(torch.tensor(2.0))])
def test_a_value_that_an_option_cannot_take_is_refused(value):
    layer = swapped(nn.BatchNorm1d(3), ls.builtin.l1_norm)
    with pytest.raises(ls.FormulaError, match="'scale'"):
        layer.scale = value
    assert layer.scale == 1.2533 and not layer._modules and "scale" not in layer._parameters


def test_the_layers_own_attribute_keeps_its_name():
    layer = swapped(nn.BatchNorm1d(3), ls.batch_norm(lambda x, layer, *, eps=0.5: x + eps), backend="eager")
    with pytest.warns(ls.LayerSwapWarning, match=r"layer.options\['eps'\]"):
        layer.eps = 0.25
    assert (layer.eps, layer.options["eps"]) == (0.25, 0.5)


def test_the_next_formula_may_add_a_tensor_under_an_old_options_name():
    formula = ls.batch_norm(params={"scale": ls.Param(init=2.0)})(lambda x, layer: x * layer.scale)
    layer = swapped(swapped(nn.BatchNorm1d(3), ls.builtin.l1_norm), formula, backend="eager")
    assert layer(torch.ones(2, 3)).tolist() == [[2] * 3] * 2 and layer.scale.shape == (3,)


@pytest.mark.parametrize(
    ("stock", "formula", "args"),
    [
        (nn.Conv2d(4, 4, 3, groups=4), "central_difference", (4, 2, 1)),
        (nn.BatchNorm2d(4), "evonorm_b0", (2,)),
        (nn.LSTM(2, 2), "coupled_lstm", (3, 4)),
        (nn.LSTMCell(2, 2), "peephole", (3, 4)),
    ],
)
def test_the_class_says_that_it_is_swapped_and_builds_stock_layers(stock, formula, args):
    name = type(stock).__name__
    layer = ls.swap_layers(copy.deepcopy(stock), formula, backend="eager")
    assert repr(layer).startswith(f"Swapped{name}(") and "Swapped" in repr(type(layer))
    built = type(layer)(*args)
    assert type(built) is type(stock) and repr(built) == repr(type(stock)(*args))


def test_rules_know_a_swapped_layer_by_its_stock_names():
    def matched(model, **match):
        rule = {"match": match, "use": "funnel", "optional": True}
        return [row.name for row in ls.plan(model, rule) if row.action == "swap"]

    def conv():
        return nn.Conv1d(2, 2, 1, groups=2)

    model = nn.Sequential(conv(), nn.BatchNorm1d(2), conv()).eval()
    ls.swap_layers(model, "l1_norm")
    graph = torch.export.export(model, (torch.randn(2, 2, 3),)).module()
    assert matched(graph, after="BatchNorm1d") == ["2"]
    ls.swap_layers(model, "central_difference", backend="eager")
    assert matched(model, after="BatchNorm1d") == ["2"] and matched(model, before="nn.BatchNorm1d") == ["0"]
    for wanted in ("Conv1d", "nn.Conv1d", "torch.nn.modules.conv.Conv1d", nn.Conv1d):
        assert matched(model, type=wanted) == ["0", "2"]
    parametrizations.weight_norm(model[0])
    assert matched(model, type="ParametrizedConv1d") == ["0"]
    assert type(ls.restore(model)[0]).__name__ == "ParametrizedConv1d"


def test_a_compiled_subclass_may_set_attributes():
    class Remembering(nn.BatchNorm1d):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    layer = ls.swap_layers(Remembering(3), "l1_norm")
    y = torch.compile(layer, fullgraph=True, backend="eager")(torch.randn(4, 3))
    assert_close(layer.last, y)
