"""A checkpoint says what its maths is."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, load_model, save, save_file
from torch import fx, nn
from torch.optim import swa_utils
from torch.testing import assert_close

import layerswap as ls
from layerswap.cli.weights import swap_and_load
from tests.layers.test_attributes import Blur
from tests.layers.twins import Net, randn, reference_net, shaken, swapped_net, unmarked
from tests.swap.models import block, image, swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


def pickled(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("through", [pickled, dict, lambda state: load(save(state))])
@pytest.mark.parametrize(
    ("make", "saved", "other"),
    [
        (lambda: nn.BatchNorm1d(3), "l1_norm", "mean_only_norm"),
        (lambda: nn.BatchNorm1d(3, affine=False, track_running_stats=False), "l1_norm", "stock"),
        (lambda: nn.LayerNorm(3), ls.layer_norm(ls.builtin.l1_norm), "stock_all"),
        (lambda: nn.Conv1d(3, 3, 1, groups=3), "funnel", "stock"),
        (lambda: nn.LSTM(3, 3), "hard_sigmoid_lstm", "stock"),
        (Blur, "funnel", "dilation"),
    ],
)
@pytest.mark.sample(2)
def test_changed_maths_loads_only_into_itself_and_stock_weights_into_all(make, saved, other, through):
    def model():
        return nn.Sequential(make(), make())

    key = f"formula_{getattr(saved, 'name', saved)}"
    state, stock = through(shaken(swap(model(), saved)).state_dict()), through(shaken(model()).state_dict())
    assert [value.dtype for name, value in state.items() if name.endswith(key)] == [torch.long] * 2
    assert unmarked(state).keys() == stock.keys() and len(state) == len(stock) + 2
    (again := swap(model(), saved)).load_state_dict(state)
    assert_close(again.state_dict(), state)
    for target in (model(), swap(model(), other)):
        with pytest.raises(RuntimeError, match=f"Unexpected key.*{key}"):
            target.load_state_dict(state)
        target.load_state_dict(unmarked(state))  # on purpose
        assert_close(unmarked(target.state_dict()), unmarked(state))
    again.load_state_dict(stock)
    assert_close(unmarked(again.state_dict()), stock)
    assert not any(".formula_" in name for name in stock)


@pytest.mark.full
def test_a_process_without_layerswap_refuses_it(tmp_path):
    save_file(swap(nn.BatchNorm1d(3), "l1_norm").state_dict(), tmp_path / "w.safetensors")
    script = "import torch, safetensors.torch as s; s.load_model(torch.nn.BatchNorm1d(3), 'w.safetensors')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and 'Unexpected key(s) in state_dict: "formula_l1_norm"' in done.stderr


@pytest.mark.parametrize("trace", [lambda model: model, fx.symbolic_trace])
def test_the_key_follows_the_formula_and_the_stock_maths_has_none(trace):
    model, keys = trace(block()), list(block().state_dict())
    assert list(swap(model, "fast").state_dict()) == keys
    assert list(swap(model, {"use": "l1_norm", "fold": True}).state_dict()) == [*keys, "1.formula_l1_norm"]
    assert list(swap(model, "evonorm_b0").state_dict()) == [*keys, "1.v", "1.formula_evonorm_b0"]
    assert list(ls.restore(model).state_dict()) == keys


def test_a_formula_that_is_only_named_like_the_stock_one_has_a_key():
    in_chunks = ls.batch_norm(chunk_size=2)(ls.builtin.stock_batch_norm)
    assert "formula_stock_batch_norm" in swap(nn.BatchNorm1d(3), in_chunks).state_dict()
    assert "formula_lambda" in swap(nn.BatchNorm1d(3), ls.batch_norm(lambda x, layer: x)).state_dict()


def test_an_option_that_chooses_other_maths_is_refused_and_a_float_is_warned_of():
    def norm(formula, **options):
        return swap(nn.Sequential(nn.BatchNorm1d(3)), {"use": formula, "with": options})

    state = pickled(norm("norm_act", activation="silu").state_dict())
    norm("norm_act", activation="silu").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"0.formula_norm_act\(activation='silu'\)"):
        norm("norm_act").load_state_dict(state)
    del state["0.formula_norm_act"]
    norm("norm_act").load_state_dict(state)
    with pytest.warns(ls.FormulaLostWarning, match=r"saved with r_max=2.0, and batch_renorm has r_max=3.0"):
        norm("batch_renorm").load_state_dict(norm("batch_renorm", r_max=2.0).state_dict())


def of_version_2(formula):
    """It had the stock keys, and named the formula in the metadata."""
    state = shaken(block()).state_dict()
    state._metadata["1"]["layerswap"] = {
        "kind": "batch_norm",
        "formula": formula,
        "options": {},
        "call": False,
    }
    return pickled(state)


def test_an_earlier_releases_checkpoint_loads_unless_its_metadata_names_another_formula(tmp_path):
    model = swap(block(), "mean_only_norm")
    for state in map(of_version_2, ("mean_only_norm", "stock_batch_norm")):
        model.load_state_dict(state)
        assert_close(unmarked(model.state_dict()), state)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*1.formula_l1_norm"):
        model.load_state_dict(of_version_2("l1_norm"))
    torch.save(of_version_2("l1_norm"), tmp_path / "w.pt")
    swap_and_load(block(), "l1_norm", tmp_path / "w.pt")
    for rules in (None, "mean_only_norm"):
        with pytest.raises(ls.LayerSwapError, match="formula_l1_norm"):
            swap_and_load(block(), rules, tmp_path / "w.pt")


def test_stock_weights_fill_a_model_on_the_meta_device(tmp_path):
    stock, x = shaken(block()), image()
    model = swap(block().to("meta"), ["funnel", "l1_norm"])
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_close(copy.deepcopy(model).to("cpu")(x), swap(copy.deepcopy(stock), ["funnel", "l1_norm"])(x))
    save_file(stock.state_dict(), tmp_path / "w.safetensors")
    for fill in (model[1].reset_parameters, lambda: load_model(model, tmp_path / "w.safetensors")):
        model[1].formula_l1_norm.fill_(7)  # as `to_empty` may leave it
        fill()
        assert model[1].formula_l1_norm == 0


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    ("average", "share"), [({}, 0.5), ({"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}, 0.1)]
)
@pytest.mark.sample(3)
def test_ema_and_swa(average, share, use_buffers):
    net, x = swapped_net("eager"), randn(3, 4, 6)
    averaged, first = swa_utils.AveragedModel(net, use_buffers=use_buffers, **average), copy.deepcopy(net)
    averaged.update_parameters(net)
    averaged.update_parameters(shaken(net))
    swa_utils.update_bn([x], averaged)
    (again := swapped_net("eager")).load_state_dict(averaged.module.state_dict())
    expected = {name: p.lerp(net.get_parameter(name), share) for name, p in first.named_parameters()}
    assert_close(again(x), reference_net(net, x, expected))
    with pytest.raises(RuntimeError, match="formula_funnel"):
        Net().load_state_dict(averaged.module.state_dict())


@pytest.mark.parametrize(("is_stock", "offload_buffers"), [(False, False), (False, True), (True, False)])
def test_accelerates_offloading(is_stock, offload_buffers, tmp_path):
    accelerate, rules = pytest.importorskip("accelerate"), ["funnel", "l1_norm"]
    stock, x = shaken(block()).eval(), image()
    trained = swap(copy.deepcopy(stock), rules)
    save_file((stock if is_stock else trained).state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    with accelerate.init_empty_weights():
        model = swap(block(), rules).eval()
    model = accelerate.load_checkpoint_and_dispatch(
        model,
        str(tmp_path / "model.safetensors"),
        {"0": "cpu", "1": "disk", "2": "cpu"},
        offload_folder=tmp_path,
        offload_buffers=offload_buffers,
    )
    assert model[1].weight.is_meta
    assert_close(model(x), trained(x))
    assert_close(accelerate.cpu_offload(copy.deepcopy(trained), "cpu", offload_buffers)(x), trained(x))
