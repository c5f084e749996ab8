import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import layerswap as ls
from layerswap.cli import app
from layerswap.cli.options import with_options

INPUT = ["--input", "4x6x7x9", "--device", "cpu"]


def stock():
    return nn.BatchNorm2d(6)


def swapped():
    return ls.swap_layers(stock(), "l1_norm")


def run(command, model, *args):
    target = f"{__file__}:{model}"
    return CliRunner().invoke(app, [command, target, *INPUT, *args], catch_exceptions=False).stdout


def test_each_option_goes_to_the_formulas_that_have_it(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text("- {use: batch_renorm, with: {r_max: 2, d_max: 3}}\n- {use: l1_norm}\n- {use: funnel}\n")
    rules = with_options(str(path), ["r_max=5", "scale=1e-1"])
    assert [rule.options for rule in rules] == [{"r_max": 5.0, "d_max": 3.0}, {"scale": 0.1}, {}]


@pytest.mark.parametrize("target", [("stock", "l1_norm"), ("swapped",)])
def test_verify_runs_with_the_option(target):
    def distance(*flags):
        return json.loads(run("verify", *target, "--mode", "train", "--json", *flags))["layers"][0][
            "from_stock"
        ]

    assert distance() < 0.1 and distance("--with", "scale=2.5") == pytest.approx(0.5, abs=0.05)


@pytest.mark.filterwarnings("error::layerswap.FormulaLostWarning")
def test_weights_are_compared_with_the_maths_after_the_swap(tmp_path):
    torch.save(swapped().state_dict(), path := tmp_path / "trained.pt")
    flags = ["l1_norm", "--mode", "train", "--weights", str(path)]
    assert "Passed" in run("verify", "stock", *flags)
    with pytest.warns(ls.FormulaLostWarning, match="l1_norm has scale=2.0"):
        run("verify", "stock", *flags, "--with", "scale=2")


@pytest.mark.parametrize("command", ["verify", "bench"])
@pytest.mark.parametrize(
    ("pair", "message"),
    [("scal=1", "Did you mean 'scale'"), ("scale=big", "takes float values"), ("scale", "NAME=VALUE")],
)
def test_unusable_input(command, pair, message):
    with pytest.raises(ls.LayerSwapError, match=message):
        run(command, "stock", "l1_norm", "--with", pair)
