"""docs/api.md and the docstrings' examples say what the code does."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerswap as ls
from layerswap.kinds.scan.plain import DeltaLayer, SelectiveLayer

LAYERS = {
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm1d(4),
    "layer_norm": lambda: nn.LayerNorm(6),
    "rms_norm": lambda: nn.RMSNorm(6),
    "depthwise_conv": lambda: nn.Conv1d(4, 4, 3, padding=1, groups=4),
    "lstm": lambda: nn.LSTM(6, 3),
    "gru": lambda: nn.GRU(6, 3),
    "rnn": lambda: nn.RNN(6, 3),
    "ssm": lambda: SelectiveLayer(6),
    "delta_rule": lambda: DeltaLayer(6),
}


def entry(name):
    """The signature without annotations, and the first sentence of the docstring."""
    thing, call = getattr(ls, name), ""
    if not (name == "Formula" or name.endswith(("Error", "Warning"))):
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
        call = str(inspect.Signature(parameters)).replace("'", '"').replace("=<factory>", "={}")
    summary = re.split(r"(?<=\.)\s", " ".join(inspect.getdoc(thing).split()))[0]
    return f"- `ls.{name}{call}`\\\n  {summary}"


def test_the_page_lists_each_public_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^- `ls\..*\n.*", page, re.M)) == sorted(map(entry, ls.__all__))


@pytest.mark.parametrize("kind", LAYERS)
def test_each_decorator_has_an_example_that_runs(kind):
    text, scope = inspect.getdoc(getattr(ls, kind)), {"ls": ls, "torch": torch, "F": F}
    exec(textwrap.dedent(text[text.index("    @ls.") :]), scope)
    (formula,) = [value for value in scope.values() if isinstance(value, ls.Formula)]
    layer = ls.swap_layers(LAYERS[kind](), formula, backend="eager")
    assert layer(torch.randn(2, 4, 6))[0].isfinite().all() and ls.report(layer)[0].calls
