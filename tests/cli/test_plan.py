import pytest
from typer.testing import CliRunner

from layerswap.cli import app
from layerswap.errors import RuleError

MODELS = """
from torch import nn
def net(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 1), nn.BatchNorm2d(width), nn.ReLU())
lazy = nn.Sequential(nn.LazyBatchNorm2d())
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(MODELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(app, ["plan", *args])


@pytest.mark.parametrize(
    ("args", "row"),
    [
        ((), "1 batch_norm BatchNorm2d swap stock_batch_norm"),
        (("l1_norm", "--arg", "width=8"), "1 batch_norm BatchNorm2d swap l1_norm"),
        (("--rules", "frelu", "--input", "2x3x8x8"), "2 module ReLU replace frelu"),
    ],
)
def test_it_prints_the_plan(plan, args, row):
    result = plan("nets.py:net", *args)
    assert result.exit_code == 0
    assert row in [" ".join(line.split()) for line in result.output.splitlines()]


def test_all_lists_each_layer(plan):
    folded, each = (plan("torchvision:mobilenet_v2", "funnel", *flag).stdout for flag in ([], ["--all"]))
    assert len(folded.splitlines()) < 10 and "and 16 more" in folded
    assert each.count(" swap ") == 17


def test_a_swap_that_would_be_refused_exits_with_1(plan):
    result = plan("nets.py:lazy")
    assert result.exit_code == 1 and "run one forward first" in result.output


def test_a_rule_that_matches_nothing_is_an_error(plan):
    assert isinstance(plan("nets.py:net", "funnel").exception, RuleError)
