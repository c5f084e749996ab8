import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import block, doubled_conv, image, swap


class Louder(nn.BatchNorm2d):
    def forward(self, x):
        return 1.25 * super().forward(x)


def rule(cls, use):
    return {"match": {"type": cls}, "use": use}


def test_each_module_is_compared_with_its_layer_on_its_own_input_and_present_weights():
    model, x = block(), image().double()
    model[2].inplace = True
    swap(model, [rule("BatchNorm2d", Louder), rule("ReLU", nn.SiLU)]).double()(x + 3)
    state = copy.deepcopy(model.state_dict())
    inner = copy.deepcopy(model[:2]).eval()(x)
    result = ls.verify(model, x, modes=["eval"])
    assert result.ok and str(result).endswith("Passed: 2 replaced.")
    assert [(row.name, row.formula, row.calls) for row in result] == [("1", "Louder", 1), ("2", "SiLU", 1)]
    expected = (F.silu(inner) - inner.relu()).norm() / inner.relu().norm()
    assert [row.from_stock for row in result] == pytest.approx([0.25, expected.item()])
    assert ls.verify(model, x)[0].from_stock == pytest.approx(0.25)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.LSTM(6, 3, 2, dropout=0.5)])
def test_an_empty_subclass_is_at_no_distance_whatever_noise_it_draws(layer):
    model = swap(nn.Sequential(layer), rule(type(layer), type("Mine", (type(layer),), {})))
    assert ls.verify(model, torch.randn(4, 2, 6))[0].from_stock == 0


def test_a_wrapped_formula_is_checked_once_and_another_shape_is_noted():
    model = swap(block(), doubled_conv)
    swap(model, rule("Conv2d", lambda module: nn.Sequential(module, nn.MaxPool2d(2))))
    outer, inner = ls.verify(model, image())
    assert (inner.name, inner.status, inner.calls) == ("0.0", "eager", 1)
    assert outer.from_stock is None and "[3, 4, 3, 3], where the old layer returns [3, 4, 6, 6]" in outer.note


def test_a_module_that_never_ran_fails():
    model = nn.Linear(2, 2)
    model.spare = nn.ReLU()
    result = ls.verify(swap(model, rule("ReLU", nn.GELU)), torch.ones(2))
    assert not result.ok and result[0].status == "never ran"
