"""A formula is kept, or its loss is told at once."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.layers.test_attributes import Blur
from tests.layers.twins import assert_same_step, randn, shaken
from tests.swap.models import Mixer, convolve, doubled_conv, swap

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
        ("0.1", lambda: swap(nn.BatchNorm1d(3), "mean_only_norm"), "l1_norm"),
        ("0.2", lambda: None, "peephole"),
        ("0", nn.Identity, "funnel, l1_norm, peephole"),
    ],
)
def test_anything_else_in_a_swapped_layers_place_is_warned_of(path, new, lost):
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


def stored(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("make", "saved", "other"),
    [
        (lambda: nn.BatchNorm1d(3), "l1_norm", "mean_only_norm"),
        (lambda: nn.BatchNorm1d(3), "norm_act", {"use": "norm_act", "with": {"activation": "silu"}}),
        (lambda: nn.Conv1d(3, 3, 1, groups=3), "funnel", "stock"),
        (lambda: nn.LSTM(3, 3), "hard_sigmoid_lstm", "stock"),
        (Blur, "funnel", "dilation"),
    ],
)
def test_a_checkpoint_of_other_maths_is_warned_of(make, saved, other):
    def model():
        return nn.Sequential(make(), make())

    state = stored(swap(model(), saved))
    assert list(state) == list(model().state_dict())
    swap(model(), saved).load_state_dict(state)
    for target in (model(), swap(model(), other)):
        with pytest.warns(ls.FormulaLostWarning, match=f"was saved with {saved}") as caught:
            target.load_state_dict(state)
        assert len(caught) == 1
        assert_close(target.state_dict(), state)
    # Stock weights are where every swap starts, and the stock formulas are the stock maths.
    swap(model(), saved).load_state_dict(stored(model()))
    model().load_state_dict(stored(swap(model(), "stock")))


def test_as_an_error_the_warning_comes_before_anything_is_loaded():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    state, before = shaken(swap(copy.deepcopy(model), "l1_norm")).state_dict(), stored(model)
    with pytest.raises(ls.FormulaLostWarning, match=r"1 was saved with l1_norm\(scale=1.2533\)"):
        model.load_state_dict(state)
    assert_close(model.state_dict(), before)
    for key in model[1].state_dict(prefix="1."):
        del state[key]
    assert model.load_state_dict(state, strict=False).missing_keys


class Fused(Mixer):
    def forward(self, x, around=False):
        return x * self.conv.weight.sum() if around else super().forward(x)


class Mixed(Mixer):
    def forward(self, x, around=False):
        taps = self.conv.weight[:, 0]
        return convolve(x, taps * x.mean() if around else taps, None)


@pytest.mark.parametrize("cls", [Fused, Mixed])
def test_a_call_around_the_formula_has_its_own_warning_and_is_an_error_if_strict(cls):
    x = torch.randn(2, 4, 5)
    with warnings.catch_warnings(action="ignore"):
        lax, strict = (swap(cls(), doubled_conv, strict=strict) for strict in (False, True))
    with pytest.warns(ls.FormulaLostWarning, match="did not run"):
        lax(x, around=True)
    assert strict(x).shape == x.shape
    with pytest.raises(ls.FormulaError, match="did not run"):
        strict(x, around=True)
