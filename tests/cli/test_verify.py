import json
import math

import pytest
from typer.testing import CliRunner

from layerswap import LayerSwapError
from layerswap.cli import app
from tests.checks.faults import one_value, plant

NET = ["tests.checks.test_verify:Net", "--input", "4x6x7x9", "--device", "cpu"]


def run(*args):
    return CliRunner().invoke(app, ["verify", *args], catch_exceptions=False)


def test_checks_both_modes_unless_told_one():
    result = run(*NET)
    assert result.exit_code == 0 and result.stdout.endswith("Passed: 3 ok.\n")
    for flags, calls in (([], 2), (["--mode", "eval"], 1)):
        (layer,) = json.loads(run(*NET, "--rules", "l1_norm", "--json", *flags).stdout)["layers"]
        assert (layer["formula"], layer["calls"], layer["buffers"] is None) == ("l1_norm", calls, bool(flags))


def test_a_mismatch_exits_with_1(monkeypatch):
    plant(monkeypatch, "backward", "x", one_value(math.nan))
    result = run(*NET, "l1_norm", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["ok"], found["layers"][0]["gradients"]) == (1, False, "inf")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (NET[:1], "give the shape of each input"),
        ([NET[0], "--input", "4x5x7x9"], "4x5x7x9|example_inputs"),
        ([*NET[:3], "--device", "gpu"], "cpu, cuda or cuda:N"),
        ([*NET[:3], "--device", "cuda:99"], "there is no cuda:99"),
    ],
)
def test_unusable_input(args, message):
    with pytest.raises(LayerSwapError, match=message):
        run(*args)
