import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import layerswap as ls
from examples import demo, digits, my_layers
from layerswap import builtin


@pytest.mark.parametrize(
    ("build", "formula"), [(digits.RowReader, builtin.peephole), (digits.small_cnn, builtin.l1_norm)]
)
def test_training_on_kernels_follows_the_eager_formula(build, formula):
    model = build()
    losses, accuracy, _ = digits.train(model, formula, "auto", epochs=3)
    assert losses == pytest.approx(digits.train(model, formula, "eager", epochs=3)[0], rel=0.02)
    assert losses[-1] < 0.6 * losses[0]
    assert accuracy > 0.6


def test_the_demo_reports_the_kernel_that_ran(capsys):
    tokens = torch.randint(100, (2, 5))
    demo.show("A tagger", demo.Tagger(), "stock", tokens, tokens % 10, seconds=0.01)
    assert f"1 × stock_lstm on {'triton' if demo.DEVICE == 'cuda' else 'cpp'}" in capsys.readouterr().out


def test_the_example_rules_give_the_built_in_maths():
    stock = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.BatchNorm1d(4), nn.LSTM(6, 5))
    built_in = ["funnel", "l1_norm", {"use": "choice_lstm", "with": {"straight_through": True}}]
    x, outputs = torch.randn(3, 4, 8), []
    for rules in (Path(my_layers.__file__).with_name("my_rules.yaml"), built_in):
        torch.manual_seed(0)
        outputs.append(ls.swap_layers(copy.deepcopy(stock), rules, backend="eager")(x))
    torch.testing.assert_close(*outputs)


def test_the_example_norm_is_the_stock_layer_when_switched_off():
    stock, x = nn.BatchNorm2d(4), torch.randn(3, 4, 5, 5)
    ours = ls.swap_layers(copy.deepcopy(stock), [{"use": my_layers.l1_norm, "with": {"l1": False}}])
    torch.testing.assert_close((ours(x), ours.state_dict()), (stock(x), stock.state_dict()))
