"""A formula is kept, or its loss is told at once."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.layers.twins import assert_same_step, randn, shaken
from tests.swap.models import swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")
convert = nn.SyncBatchNorm.convert_sync_batchnorm


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("settings", [{}, {"affine": False, "track_running_stats": False}])
@pytest.mark.parametrize("rule", [{"use": "evonorm_b0"}, {"use": "l1_norm", "with": {"scale": 2.0}}])
def test_convert_sync_batchnorm_keeps_the_formula(rule, settings, alone):
    norm = nn.BatchNorm1d(3, **settings).double()
    model = shaken(swap(norm if alone else nn.Sequential(nn.Sequential(norm)), rule))
    twin, tensors = copy.deepcopy(model), model.state_dict(keep_vars=True)
    model = convert(convert(model))
    (row,) = ls.report(model)
    layer = model.get_submodule(row.name)
    assert isinstance(layer, nn.SyncBatchNorm) and not row.lost
    assert all(getattr(layer, name) == value for name, value in norm.options.items())
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(tensors) and all(after[key] is tensors[key] for key in after)
    assert_same_step(model, twin, randn(5, 3, 2))
    assert type(ls.restore(layer)) is nn.SyncBatchNorm and not ls.report(model)


def test_timms_conversion_keeps_the_formula_and_the_activation():
    layers = pytest.importorskip("timm.layers")
    model = swap(nn.Sequential(layers.BatchNormAct2d(3)).double(), "mean_only_norm")
    model, x = layers.convert_sync_batchnorm(model), randn(4, 3, 2, 2)
    assert isinstance(model[0], layers.SyncBatchNormAct)
    assert_close(model(x), (x - x.mean((0, 2, 3), keepdim=True)).relu())


def test_a_conversion_by_hand_keeps_the_formula():
    model, new = swap(nn.Sequential(nn.BatchNorm1d(3)), "mean_only_norm"), nn.SyncBatchNorm(3)
    for name, tensor in model[0].state_dict(keep_vars=True).items():
        setattr(new, name, tensor)
    model[0] = new
    assert_close(model(x := torch.randn(4, 3)), x - x.mean(0))


def network():
    block = nn.Sequential(nn.Conv1d(3, 3, 1, groups=3), nn.BatchNorm1d(3), nn.LSTMCell(3, 3))
    return swap(nn.Sequential(block), ["funnel", "l1_norm", "peephole"])


@pytest.mark.parametrize(
    ("path", "new", "lost"),
    [
        ("0.0", lambda: nn.Conv1d(3, 3, 1, groups=3), "funnel"),
        ("0.1", lambda: nn.SyncBatchNorm(3), "l1_norm"),
        ("0", lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)), "funnel, l1_norm"),
    ],
)
def test_other_maths_in_a_formulas_place_is_refused_until_that_part_is_restored(path, new, lost):
    model = network()
    before = list(model.modules())
    with pytest.raises(ls.LayerSwapError, match=f"instead of {lost}. .*ls.restore"):
        model.set_submodule(path, new())
    assert list(model.modules()) == before
    ls.restore(model.get_submodule(path))
    model.set_submodule(path, module := new())
    assert model.get_submodule(path) is module


@pytest.mark.parametrize(
    ("path", "new", "lost"),
    [
        ("0.1", lambda: swap(nn.BatchNorm1d(3), "mean_only_norm"), "l1_norm"),
        ("0.2", lambda: None, "peephole"),
        ("0.0", nn.Identity, "funnel"),
        ("0", nn.Identity, "funnel, l1_norm, peephole"),
    ],
)
def test_a_removal_or_another_formula_is_warned_of(path, new, lost):
    model, (parent, _, name) = network(), path.rpartition(".")
    with pytest.warns(ls.FormulaLostWarning, match=f"so {lost} no longer runs") as caught:
        setattr(model.get_submodule(parent), name, new())
    assert [warning.filename for warning in caught] == [__file__]


def test_so_is_the_loss_of_a_module_that_a_rule_put_there():
    model = swap(nn.Sequential(nn.ReLU()), {"match": {"type": "ReLU"}, "use": nn.GELU})
    with pytest.warns(ls.FormulaLostWarning, match="so GELU no longer runs"):
        model[0] = nn.ReLU()


def test_a_wrapper_a_copy_and_layerswaps_own_changes_are_not_warned_of():
    model = network()
    model[0][0] = nn.Sequential(model[0][0])
    model[0] = copy.deepcopy(model[0])
    assert [row.formula for row in ls.report(model) if not row.lost] == ["funnel", "l1_norm", "peephole"]
    with pytest.warns(ls.LayerSwapWarning, match="drops the tensors") as caught:  # the rule's own warning
        swap(model, {"match": {"type": "LSTMCell"}, "use": lambda: nn.Identity()})
    assert len(caught) == 1
    ls.restore(model)
    model[0][1] = nn.Identity()
    graph = torch.fx.symbolic_trace(swap(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()), "l1_norm"))
    assert ls.report(swap(graph, {"use": "mean_only_norm", "fold": True}))[0].formula == "mean_only_norm+relu"
    ls.restore(graph)
