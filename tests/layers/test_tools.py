"""Swapped layers under other packages."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import NormAct, doubled_conv, swap


def test_lora_adds_plain_convolutions_to_a_swapped_one():
    peft = pytest.importorskip("peft")
    model, x = swap(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4)), "funnel"), torch.randn(2, 4, 5, 5)
    base = model(x)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["0"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    down, up = model[0].lora_A["default"], model[0].lora_B["default"]
    assert_close(adapted(x), base + F.conv2d(F.conv2d(x, down.weight), up.weight, groups=4))
    assert [row.formula for row in ls.report(adapted)] == ["funnel"]


@pytest.mark.parametrize("removed", [False, True])
def test_restore_after_accelerates_hooks(removed):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, x = nn.Sequential(nn.BatchNorm1d(3), NormAct(3), nn.LSTM(4, 2)).eval(), torch.randn(2, 3, 4)
    model = swap(copy.deepcopy(stock), ["l1_norm", "hard_sigmoid_lstm"])
    for layer in model:
        hooks.add_hook_to_module(layer, hooks.ModelHook())
    if removed:
        hooks.remove_hook_from_submodules(model)
    assert_close(ls.restore(model)(x), stock(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: swap(nn.BatchNorm1d(4, track_running_stats=False), "l1_norm"),
        lambda: copy.deepcopy(swap(nn.SyncBatchNorm(4), "stock")),
        lambda: swap(NormAct(4), "stock"),
        lambda: ls.layer_class(nn.BatchNorm3d, "l1_norm")(4),
        lambda: swap(nn.LSTM(4, 4), "stock"),
    ],
)
def test_opacus_refuses_what_it_refuses_in_stock(make):
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    model = nn.Sequential(make())
    assert len(validator.validate(model)) == 1
    if ls.report(model)[0].formula == "l1_norm":
        with pytest.raises(ls.LayerSwapError, match="instead of l1_norm"):
            validator.fix(model)
    else:
        with pytest.warns(ls.FormulaLostWarning, match="Opacus replaces"):
            assert validator.is_valid(validator.fix(model))


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_takes_a_convolutions_gradients_from_its_formula():
    opacus = pytest.importorskip("opacus")
    stock, x = nn.Conv1d(4, 4, 3, groups=4), torch.randn(3, 4, 5)
    layer = swap(copy.deepcopy(stock), doubled_conv)
    opacus.GradSampleModule(layer, loss_reduction="sum")(x).sum().backward()
    expected = [torch.autograd.grad(2 * stock(sample).sum(), stock.weight)[0] for sample in x]
    assert_close(layer.weight.grad_sample, torch.stack(expected))


def test_opacus_refuses_if_it_is_imported_first_too(tmp_path):
    """The tests above import it after layerswap."""
    pytest.importorskip("opacus")
    torch.save(swap(nn.BatchNorm1d(2), "l1_norm"), tmp_path / "norm.pt")
    script = (
        "import opacus, torch; layer = torch.load('norm.pt', weights_only=False)\n"
        "assert not opacus.validators.ModuleValidator.is_valid(layer)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def narrow(layer, names, width, axis=0):
    for name in names:
        tensor = getattr(layer, name)
        tensor.data = tensor.data.narrow(axis, 0, width)


def test_pruning_that_leaves_an_added_tensor_says_what_to_do():
    gained = ls.depthwise_conv(params={"gain": ls.Param(2)})(lambda x, layer: x.sum() * layer.gain.sum())
    norm, conv = swap(nn.BatchNorm1d(4), "evonorm_b0"), swap(nn.Conv1d(4, 4, 1, groups=4), gained)
    cell, x = swap(nn.LSTMCell(3, 4, bias=False), "peephole"), torch.randn(5, 2, 3)
    narrow(norm, ("weight", "bias", "running_mean", "running_var"), 2)
    narrow(conv, ("weight", "bias"), 2)
    narrow(cell, ("weight_ih", "weight_hh"), 8)
    narrow(cell, ("weight_hh",), 2, axis=1)
    norm.num_features = conv.groups = conv.in_channels = conv.out_channels = cell.hidden_size = 2
    for layer, input, axis in ((norm, x, 0), (conv, x, 0), (cell, x[0], -1)):
        with pytest.raises(ls.LayerSwapError, match=f"is now 2 wide.* along axis {axis} .*ls.restore"):
            layer(input)
        narrow(layer, layer._layerswap.binding.formula.params, 2, axis)
        assert len(layer(input)) in (5, 2)
