import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.backends.timing import Ratio


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, image, gain=1.0):
        return self.norm(image.mul_(gain))


def test_it_takes_keywords_and_leaves_everything_as_it_was():
    model, x = Net(), torch.randn(3, 4, 5, 5)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with torch.no_grad():
        result = ls.bench(model, "l1_norm", {"image": x, "gain": 2.0}, seconds=0)
    assert (result.mode, [row.part for row in result.rows]) == ("train", ["batch_norm", "total"])
    assert list(result.rows[0].ratios) == ["stock", "eager"]
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert type(model.norm) is nn.BatchNorm2d and model.norm.weight.grad is None


def test_it_says_when_it_cannot_tell():
    result = ls.bench(Net().eval(), "l1_norm", torch.randn(3, 4, 5, 5), eager=False, seconds=0)
    ratios = Ratio(0.5, 0.4, 0.6, 20, True), Ratio(0.98, 0.9, 1.1, 20, False)
    rows = [replace(row, ratios={"stock": ratio}) for row, ratio in zip(result.rows, ratios, strict=True)]
    text = str(replace(result, rows=rows))
    assert result.mode == "eval" and "0.50 (0.40–0.60)  " in text and "0.98 (0.90–1.10) ?" in text
    assert "Cannot tell swapped from stock in: total." in text


@pytest.mark.parametrize(
    ("build", "how", "message"),
    [
        (lambda: ls.swap_layers(Net(), "stock"), {}, "swapped already"),
        (lambda: Net().to("meta"), {}, "the tensors are on cpu, meta"),
        (lambda: nn.utils.weight_norm(nn.Linear(5, 5)), {}, "copy.deepcopy fails"),
        (Net, {"mode": "test"}, "mode= takes"),
        (Net, {"seconds": float("nan")}, "seconds="),
        (Net, {"autocast": True}, "autocast= takes"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_unusable_input(build, how, message):
    with pytest.raises(ls.LayerSwapError, match=message):
        ls.bench(build(), "stock", torch.randn(3, 4, 5, 5), **how)
