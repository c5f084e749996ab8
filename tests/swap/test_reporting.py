import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import layerswap as ls
from tests.swap.models import block, doubled_conv, image, names, shifted_norm, swap


def test_the_report_shows_what_ran():
    model = swap(block(), [doubled_conv, shifted_norm])
    model[0](image())
    assert str(ls.report(model)).splitlines() == [
        "layer  kind            formula       back end   calls",
        "-----  --------------  ------------  ---------  -----",
        "0      depthwise_conv  doubled_conv  eager      1",
        "1      batch_norm      shifted_norm  never ran  0",
    ]
    assert ls.report(model)[1].backend is None


def test_a_trial_forward_is_not_counted():
    model = swap(block(), "stock")
    swap(model, shifted_norm, example_inputs=image())
    assert [row.calls for row in ls.report(model)] == [0, 0]


def test_a_layer_that_something_overwrote_shows_as_a_loss():
    model = copy.deepcopy(swap(nn.Sequential(block()), "stock"))
    with pytest.warns(ls.LayerSwapWarning):
        model[0][1] = nn.SyncBatchNorm(4)
    lost = ls.report(model)[-1]
    assert (lost.name, lost.lost, lost.backend) == ("0.1", True, None)
    assert "SyncBatchNorm" in lost.reason and "LOST" in str(ls.report(model))
    assert names(ls.report(model[0]), lost=True) == ["1"]
    assert not names(ls.report(swap(model, "stock")), lost=True)


def test_a_later_convert_sync_batchnorm_is_no_loss():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(swap(nn.Sequential(block()), shifted_norm))
    assert [(row.name, row.formula, row.lost) for row in ls.report(model)] == [("0.1", "shifted_norm", False)]


@pytest.mark.parametrize("rules", [doubled_conv, shifted_norm, [doubled_conv, shifted_norm]])
def test_a_later_folding_of_the_norm_is_refused_if_either_has_changed_maths(rules):
    model = swap(block(), rules).eval()
    with pytest.raises(ls.LayerSwapError, match="Identity cannot take the place"):
        model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()


def test_with_the_stock_maths_it_is_right_and_shows_as_a_loss():
    model, x = swap(block(), "stock").eval(), image()
    expected = model(x)
    with pytest.warns(ls.FormulaLostWarning):
        model[0], model[1] = fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    torch.testing.assert_close(model(x), expected)
    assert [row.lost for row in ls.report(model)] == [False, True]


def test_a_layer_that_was_moved_or_restored_is_not_lost():
    model = swap(nn.Sequential(block(), block()), shifted_norm)
    model[0] = nn.Sequential(model[0])
    ls.restore(model[1])
    assert [(row.name, row.lost) for row in ls.report(model)] == [("0.0.1", False)]
