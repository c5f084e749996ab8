from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.rules import load_rules, nearest_misses


@dataclass
class Layer:
    name: str
    kind: str | None
    module: nn.Module
    aliases: tuple = ()
    after: tuple = ()
    before: tuple = ()

    def attribute(self, key):
        return getattr(self.module, key)


class Subclass(nn.BatchNorm2d):
    pass


CONV = Layer("layer3.0.conv", "depthwise_conv", nn.Conv2d(4, 4, 7, (1, 2), groups=4))
NORM = Layer(
    "layer3.0.bn",
    "batch_norm",
    Subclass(4, momentum=1 - 0.99, affine=False),
    aliases=("shared",),
    after=(SimpleNamespace(name=CONV.name, types=("Conv2d", "Module")),),
    before=(SimpleNamespace(name="relu_1", types=("relu",)),),
)
RELU = Layer("act", None, nn.ReLU())


def rule(**match):
    return load_rules({"match": match, "use": "keep"})[0]


@pytest.mark.parametrize(
    ("match", "matched"),
    [
        ({}, [CONV, NORM, RELU]),
        ({"kind": "batch_norm"}, [NORM]),
        ({"name": "layer[34].*"}, [CONV, NORM]),
        ({"name": ["act", "shared"]}, [NORM, RELU]),
        ({"name": "layer3"}, []),
        ({"type": "BatchNorm2d"}, [NORM]),
        ({"type": ["torch.nn.ReLU", "nn.Conv2d"]}, [CONV, RELU]),
        ({"type": "torch.nn.modules.activation.ReLU"}, [RELU]),
        ({"type": nn.BatchNorm2d}, [NORM]),
        ({"type": "other.ReLU"}, []),
        ({"kernel_size": 7}, [CONV]),
        ({"kernel_size": [7, 7], "stride": [1, 2]}, [CONV]),
        ({"kernel_size": [7, 7, 7]}, []),
        ({"stride": 2}, []),
        ({"bias": True}, [CONV]),
        ({"bias": False}, [NORM]),
        ({"momentum": 0.01, "eps": "1e-5"}, [NORM]),
        ({"momentum": None}, []),
        ({"after": "nn.Conv2d", "before": "ReLU"}, [NORM]),
        ({"after": "*.conv", "before": torch.relu}, [NORM]),
        ({"before": "Conv2d"}, []),
    ],
)
def test_what_matches(match, matched):
    assert [layer for layer in (CONV, NORM, RELU) if rule(**match).match.miss(layer) is None] == matched


@pytest.mark.parametrize(
    ("match", "layer", "reason"),
    [
        ({"kind": "lstm"}, RELU, "it is a ReLU layer, not lstm"),
        ({"kernel_size": 3}, CONV, "its kernel_size is (7, 7), not 3"),
        ({"kernel_size": 3}, NORM, "it has no attribute 'kernel_size'"),
        ({"after": "Linear"}, NORM, "it comes after layer3.0.conv (Conv2d), not 'Linear'"),
        ({"after": "Linear"}, CONV, "it is not known to come after any layer or function"),
    ],
)
def test_reasons(match, layer, reason):
    assert rule(**match).match.miss(layer) == reason


def test_nearest_misses_come_first():
    names = ["stem.bn", "head.bn", "layer1.0.bn1", "layer3.0.bn2", "tail.bn"]
    layers = [RELU, CONV, *(Layer(name, "batch_norm", NORM.module) for name in names)]
    lines = nearest_misses(rule(kind="batch_norm", name="layer3.0.bn3"), layers).splitlines()
    assert lines[0] == "rule 1: the rule {kind: batch_norm, name: 'layer3.0.bn3'} matches no layer."
    assert [line.partition(":")[0].strip() for line in lines[2:4]] == ["layer3.0.bn2", "layer1.0.bn1"]
    assert len(lines) == 6 and "optional: true" in lines[-1]


@pytest.mark.parametrize(
    ("match", "hint"),
    [
        ({"kind": "depthwise_conv", "kernal_size": 7}, "Did you mean 'kernel_size'?"),
        ({"type": "Relu"}, "Did you mean 'ReLU'?"),
        ({"name": "layer3"}, "write 'layer3.*'"),
        ({"kind": "lstm"}, "The model has no lstm layer."),
        ({"kind": "batch_norm"}, "layer3.0.bn: an earlier rule takes it"),
    ],
)
def test_hints(match, hint):
    assert hint in nearest_misses(rule(**match), [CONV, NORM, RELU])


@pytest.mark.parametrize("prepare", [lambda model: model, torch.fx.symbolic_trace])
@pytest.mark.parametrize(
    ("match", "matched"),
    [
        ({"type": "BatchNorm2d"}, ["1", "3"]),
        ({"type": "torch.nn.BatchNorm2d"}, ["1", "3"]),
        ({"type": "torch.nn.modules.batchnorm.BatchNorm2d"}, ["1", "3"]),
        ({"type": nn.BatchNorm2d}, ["1", "3"]),
        ({"after": "Conv2d"}, ["1"]),
        ({"before": nn.Conv2d}, ["3"]),
        ({"before": "ReLU"}, ["1"]),
    ],
)
def test_a_swap_does_not_change_what_a_rule_matches(match, matched, prepare):
    conv, norm = partial(nn.Conv2d, 4, 4, 1, groups=4), partial(nn.BatchNorm2d, 4)
    model = nn.Sequential(conv(), norm(), nn.ReLU(), norm(), conv())
    for _ in range(2):
        plan = ls.plan(prepare(model), {"match": match, "use": "l1_norm"})
        assert [(row.name, row.type) for row in plan if row.formula] == [(n, "BatchNorm2d") for n in matched]
        ls.swap_layers(model, ["funnel", "l1_norm"], backend="eager")
