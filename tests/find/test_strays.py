from types import SimpleNamespace

import pytest
from torch import nn

import layerswap as ls
from tests.swap.models import block, names, swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


def holding(value):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    model.rest = value
    return model


@pytest.mark.parametrize(
    ("value", "rules", "name"),
    [
        ([nn.BatchNorm2d(4)], "l1_norm", "rest[0]"),
        ({"a": (nn.LSTM(2, 2),)}, "stock", "rest['a'][0]"),
        (SimpleNamespace(net=block()[:1]), "stock", "rest.net.0"),
        ([holding([nn.LSTMCell(2, 2)])], "stock", "rest[0].rest[0]"),
        ([nn.ReLU()], {"match": {"type": "ReLU"}, "use": nn.GELU}, "rest[0]"),
    ],
)
def test_a_layer_in_a_plain_container_is_listed_and_warned_of(value, rules, name):
    model = holding(value)
    assert name in names(ls.plan(model, rules), action="skip")
    with pytest.warns(ls.LayerSwapWarning, match="not swapped: it is in a plain") as caught:
        swap(model, rules)
    assert name in str(caught[0].message) and len(ls.report(model)) == 1


def test_views_kept_layers_and_those_swapped_on_their_own_need_no_warning():
    model = holding([nn.BatchNorm2d(4), swap(nn.BatchNorm2d(4), "l1_norm")])
    model.rest += [model[0], model, model.rest]
    rules = [{"match": {"name": "rest[0]"}, "use": "keep"}, "l1_norm"]
    assert [(row.name, row.action) for row in ls.plan(model, rules)] == [
        ("rest[0]", "keep"),
        ("rest[1]", "skip"),
        ("0", "swap"),
    ]
    swap(model, rules)
