"""A formula with its own padding, on input that comes padded."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import image, swap


def conv(**settings):
    return nn.Conv1d(4, 4, 3, groups=4, bias=False, **settings)


class Padding(nn.Module):
    def __init__(self, **how):
        super().__init__()
        self.how, self.conv = how, conv()

    def forward(self, x):
        return self.conv(F.pad(x, (1, 1), **self.how))


class Untraceable(Padding):
    def forward(self, x):
        return self.conv(F.pad(x, (int(x.shape[-1]) % 2, 1)))


class HoldsPadding(Padding):
    def __init__(self):
        super().__init__()
        self.zeros = nn.ZeroPad1d(1)

    def forward(self, x):
        return self.conv(self.zeros(x).float())


class OwnPadding(nn.Module):
    def forward(self, x):
        return F.pad(x, (1, 1))


class Same(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1)))


@pytest.mark.parametrize("formula", ["dilation", "causal_conv_silu"])
@pytest.mark.parametrize(
    "make",
    [
        Padding,
        Untraceable,
        HoldsPadding,
        lambda: nn.Sequential(OwnPadding(), conv()),
        lambda: Padding(value=1.0),
        lambda: Same(4, 4, 3, groups=4),
        lambda: nn.Sequential(nn.ZeroPad1d(1), conv()),
        lambda: nn.Sequential(nn.ZeroPad1d((0, 1)), conv(padding=1)),
        lambda: fx.symbolic_trace(Padding()),
        lambda: torch.export.export(Padding(), (image(2, 4, 5),)).module(),
    ],
)
@pytest.mark.sample(3)
def test_padding_that_the_formula_would_not_govern_is_refused(make, formula):
    model = make()
    assert [row.action for row in ls.plan(model, formula)] == ["refuse"]
    with pytest.raises(ls.RuleError, match="its input is padded before the convolution"):
        swap(model, formula)
    assert not ls.report(model)


def test_so_is_a_layer_class_that_pads():
    with pytest.raises(ls.RuleError, match="pad_value=-inf of dilation would not fill"):
        ls.layer_class(Same, "dilation")(4, 4, 3, groups=4)


@pytest.mark.parametrize(
    ("make", "formula", "how"),
    [
        (lambda: Padding(value=-math.inf), "dilation", {"value": -math.inf}),
        (lambda: Padding(mode="reflect"), "dilation", {"mode": "reflect"}),
        (lambda: nn.Sequential(nn.ConstantPad1d(1, -math.inf), conv()), "dilation", {"value": -math.inf}),
        (lambda: nn.Sequential(nn.ReplicationPad1d(1), conv()), "dilation", {"mode": "replicate"}),
        (Padding, ls.depthwise_conv(ls.builtin.dilation), {}),  # as the error advises
    ],
)
def test_padding_with_the_same_value_or_with_the_data_is_right(make, formula, how):
    model, x = swap(make(), formula), image(2, 4, 5) - 3
    (weight,) = model.parameters()
    assert_close(model(x), (F.pad(x, (1, 1), **how).unfold(2, 3, 1) + weight).amax(3))
