"""Tables fold on a large model, and show as HTML."""

from xml.etree import ElementTree

import torch
from torch import nn

import layerswap as ls
from tests.checks.faults import one_value, plant
from tests.swap.models import block, doubled_conv, image, shifted_norm, swap


def body(text):
    return [" ".join(line.split()) for line in text.split("\n\n")[0].splitlines()[2:]]


def grid(result):
    root = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    return [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]


def deep(count=5):
    return nn.Sequential(*(block() for _ in range(count)))


def test_a_plan_folds_like_rows_and_keeps_the_odd_one():
    model = deep().append(nn.LazyBatchNorm2d())
    plan = ls.plan(model, shifted_norm)
    kept, swapped, refused = body(str(plan))
    assert kept == "0.0 and 4 more depthwise_conv Conv2d keep - no rule matches"
    assert swapped == "0.1 and 4 more batch_norm BatchNorm2d swap shifted_norm"
    assert refused.startswith("5 batch_norm LazyBatchNorm2d refuse")
    assert "5 to keep, 5 to swap, 1 to refuse. Like rows are merged" in str(plan)
    assert [line.split()[0] for line in body(plan.format(all=True))] == [row.name for row in plan]
    assert len(plan) == 11 and "folded" not in plan.format(all=True)
    assert "merged" not in plan.format(all=True)


def test_layers_that_each_miss_a_rule_in_their_own_way_fold_too():
    model = nn.Sequential(*(nn.BatchNorm2d(width) for width in range(1, 9)))
    _, kept = body(str(ls.plan(model, {"match": {"num_features": 1}, "use": shifted_norm})))
    assert kept.startswith("1 and 6 more") and kept.endswith("is 2, not 1 (the others differ in detail)")


def test_a_report_does_not_fold_away_a_layer_that_never_ran():
    model = swap(deep(), shifted_norm)
    model[:4](image())
    model[0](image())
    assert body(str(ls.report(model))) == [
        "0.1 and 3 more batch_norm shifted_norm eager 1 to 2",
        "4.1 batch_norm shifted_norm never ran 0",
    ]


def test_a_verification_shows_the_largest_error_and_every_mismatch(monkeypatch):
    model = ls.swap_layers(deep(3), "l1_norm")
    result = ls.verify(model, image())
    (row,) = grid(result)[1:]
    assert (row[0], row[4]) == ("0.1 and 2 more", f"{max(r.gradients for r in result):.0e}")
    plant(monkeypatch, "backward", "x", one_value(torch.nan))
    assert [row[0] for row in grid(ls.verify(model, image()))[1:]] == ["0.1", "1.1", "2.1"]


def test_html_has_the_same_cells_and_no_markup_from_names():
    name = "<b>$a&b$"
    model = swap(nn.ModuleDict({name: block()[0]}), doubled_conv)
    assert grid(ls.report(model)) == [
        ["layer", "kind", "formula", "back end", "calls"],
        [name, "depthwise_conv", "doubled_conv", "never ran", "0"],
    ]
    assert grid(ls.plan(model, "stock"))[1][0] == name
    assert grid(ls.placement(deep(1)))[0][:2] == ["name", "device"]
