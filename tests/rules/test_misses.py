"""A rule that matches nothing names the kinds that are there."""

import pytest
from torch import nn

import layerswap as ls


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("peephole", r"no lstm layer\. It has 2 batch_norm\.\n.*ls\.unroll"),
        ("funnel", "For a Conv2d to be a depthwise_conv layer, it must be depthwise"),
        ({"match": {"type": "BatchNorm2d"}, "use": "funnel"}, r"of the kind batch_norm: .*@ls\.batch_norm"),
        ({"match": {"type": "ReLU"}, "use": "l1_norm"}, "ReLU takes no formula"),
        ({"match": {"kind": "lstm"}, "use": "peephole", "optional": True}, "layers are: 2 batch_norm"),
    ],
)
def test_the_message_has_the_cure(rules, message):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4))
    with pytest.raises(ls.RuleError, match=message):
        ls.swap_layers(model, rules)
