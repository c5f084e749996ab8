"""Unedited models of transformers."""

import copy
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.integrations import hub_kernels

import layerswap as ls
from benchmarks import state_space_zoo as zoo
from benchmarks.state_space_zoo import CHANGED, assert_near, padded_batch, small, trained
from tests.kinds.scan.packages import fla, loaded, mamba_ssm
from tests.onnx.running import assert_same
from tests.references import scans

full = pytest.mark.full


def each(*in_ci, among=("mamba", "mamba2", "qwen3_5")):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=[full] * (n not in in_ci)) for n in among])


@each("mamba2", "qwen3_5", among=zoo.architectures())
def test_each_architecture(name):
    assert zoo.check(name) in ("ssm", "delta_rule")


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
@each("mamba2")
def test_gradient_checkpointing(name):
    model, batch = ls.swap_layers(small(name), CHANGED), padded_batch()
    expected = trained(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(trained(model, batch), expected)


@each("qwen3_5")
def test_compiled(name):
    model, batch = ls.swap_layers(small(name), CHANGED), padded_batch()
    for actual, expected in zip(
        trained(torch.compile(model, backend="aot_eager"), batch), trained(model, batch), strict=True
    ):
        assert_near(actual, expected)
    assert {row.calls for row in ls.report(model)} == {2}


@each()
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(name, autocast):
    stock, tokens = small(name), padded_batch()["input_ids"][:1]
    ours, expected = ls.swap_layers(copy.deepcopy(stock), "state_space"), stock(tokens).logits
    with torch.autocast("cpu", enabled=autocast):
        results = [(model if autocast else model.bfloat16())(tokens).logits for model in (ours, stock)]
        assert ours.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (1, 22)
    results[0].sum().backward()
    assert results[0].dtype == results[1].dtype
    assert (results[0] - expected).norm() < 1.5 * (results[1] - expected).norm()


@each("mamba2")
@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=full)])
def test_beside_its_swapped_convolution(name, order):
    stock, batch = small(name), padded_batch()
    ours = copy.deepcopy(stock)
    for rules in (CHANGED, "stock_depthwise_conv")[::order]:
        torch.manual_seed(1)
        ls.swap_layers(ours, rules, strict=True)
    torch.manual_seed(1)
    assert_near(trained(ours, batch)[0], trained(ls.swap_layers(stock, CHANGED), batch)[0])
    assert all(row.calls for row in ls.report(ours))
    assert {*map(type, ls.restore(ours).modules())} == {*map(type, ls.restore(stock).modules())}


@each("mamba")
def test_where_the_cuda_packages_are_installed(name, monkeypatch):
    """In training, these models then hand most of a layer to one fused function."""
    for package, stand_in in (("mamba_ssm", mamba_ssm), ("fla", fla)):
        for path in ("", *(f".{path}" for path in hub_kernels._KERNELS_INTERNAL_PATH_MAPPINGS.values())):
            monkeypatch.setitem(sys.modules, package + path, stand_in)
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    plain, batch = small(name), {**padded_batch(), "attention_mask": torch.ones(2, 19)}
    home = sys.modules[type(plain).__module__]
    monkeypatch.setitem(sys.modules, home.__name__, again := loaded(home.__name__, home.__file__))
    model = getattr(again, type(plain).__name__)(plain.config)
    model.load_state_dict(plain.state_dict())
    scans.CALLS.clear()
    trained(model, batch)
    assert scans.CALLS
    for one in (model, plain):
        torch.manual_seed(1)
        ls.swap_layers(one, CHANGED)
    scans.CALLS.clear()
    assert_close(trained(model, batch), trained(plain, batch))
    assert not scans.CALLS


@each("mamba2")
def test_saved_and_loaded(name, tmp_path):
    model, tokens = ls.swap_layers(small(name), CHANGED).eval(), padded_batch()["input_ids"]
    model.save_pretrained(tmp_path)
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits
    )


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@each("mamba2")
def test_onnx_with_a_dynamic_length(name, tmp_path):
    model, tokens = Logits(ls.swap_layers(small(name), CHANGED)).eval(), padded_batch()["input_ids"]
    ls.export_onnx(model, tokens, tmp_path / "model.onnx", dynamic_shapes=({0: "batch", 1: "steps"},))
    assert_same(tmp_path / "model.onnx", model, torch.randint(64, (3, 41)), tolerance=2e-4)
