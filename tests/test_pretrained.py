"""transformers and PEFT save and load a model with its maths."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from layerswap import runtime
from tests.layers.twins import shaken, unmarked
from tests.swap.models import doubled_conv, shifted_norm, swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.FormulaLostWarning")
X, TOKENS = torch.linspace(-3, 3, 2 * 3 * 16 * 16).sin().view(2, 3, 16, 16), torch.arange(10).view(2, 5)
FORMULA = "import layerswap as ls\n@ls.batch_norm\ndef {name}(x, layer):\n    return 3 * x\n"


@pytest.fixture
def hf():
    return pytest.importorskip("transformers")


def resnet(hf, rules, cls="ResNetModel", **how):
    model = getattr(hf, cls)(hf.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=4))
    return shaken(swap(model, rules, **how) if rules else model).eval()


def bert(hf):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return shaken(hf.BertModel(hf.BertConfig(vocab_size=16, **sizes))).eval()


def assert_same(loaded, saved, x=X):
    assert_close(dict(loaded.state_dict()), dict(saved.state_dict()), rtol=0, atol=0)
    with runtime.forced("eager"):
        assert_close(loaded(x)[0], saved(x)[0])


def edit_config(folder, **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))


@pytest.mark.parametrize(
    "rules",
    [
        "evonorm_b0",
        {"use": "norm_act", "with": {"activation": "silu"}},
        {"use": shifted_norm, "fold": True},
        "fast",
    ],
)
@pytest.mark.sample(4)
def test_a_plain_load_gives_the_model_that_was_saved(hf, rules, tmp_path):
    (model := resnet(hf, rules)).save_pretrained(tmp_path, max_shard_size="1KB")
    loaded, info = hf.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert_same(loaded, model)
    assert ls.rules_of(loaded) == ls.rules_of(model) and not any(info.values())


def test_a_stock_or_restored_model_is_untouched(hf, tmp_path):
    (model := resnet(hf, "l1_norm")).save_pretrained(tmp_path)
    ls.restore(model).save_pretrained(tmp_path)
    assert "layerswap" not in (tmp_path / "config.json").read_text()
    assert_same(loaded := hf.ResNetModel.from_pretrained(tmp_path), model)
    assert not ls.report(loaded)


def test_a_wrapper_for_training_is_not_part_of_a_layers_name(hf, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = resnet(hf, "evonorm_b0")
    model.embedder = checkpoint_wrapper(model.embedder)
    model.save_pretrained(tmp_path)
    assert_same(hf.ResNetModel.from_pretrained(tmp_path), model)


def test_a_head_may_come_or_go(hf, tmp_path):
    (model := resnet(hf, "evonorm_b0")).save_pretrained(tmp_path)
    assert_same((headed := hf.ResNetForImageClassification.from_pretrained(tmp_path)).resnet, model)
    headed.classifier.append(swap(nn.BatchNorm1d(2), "l1_norm"))
    headed.save_pretrained(tmp_path)
    assert_same(hf.ResNetModel.from_pretrained(tmp_path), model)
    with pytest.raises(ls.RuleError, match="do not fit"):
        hf.ResNetForImageClassification.from_pretrained(tmp_path)


@pytest.mark.full
def test_a_part_with_its_own_config_loads_alone(hf, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = hf.CLIPConfig(text_config=sizes, vision_config={**sizes, "image_size": 16, "patch_size": 8})
    model = swap(hf.CLIPModel(config).eval(), {"match": {"kind": "layer_norm"}, "use": "l1_norm"})
    model.save_pretrained(tmp_path)
    with runtime.forced("eager"):
        assert_close(hf.CLIPVisionModel.from_pretrained(tmp_path)(X)[0], model.vision_model(X)[0])


@pytest.mark.full
def test_a_parent_that_takes_a_childs_weights(hf, tmp_path):
    config = hf.MambaConfig(vocab_size=16, hidden_size=8, state_size=2, num_hidden_layers=1)
    (model := swap(hf.MambaForCausalLM(config).eval(), doubled_conv)).save_pretrained(tmp_path)
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path), model, TOKENS)


@pytest.mark.full
def test_another_dtype_and_offloading(hf, tmp_path):
    (model := resnet(hf, "evonorm_b0")).save_pretrained(tmp_path)
    places = {"embedder": "cpu", "encoder": "disk", "pooler": "cpu"}
    loaded = hf.ResNetModel.from_pretrained(
        tmp_path, dtype=torch.float64, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    with runtime.forced("eager"):
        assert_close(loaded(X.double())[0], model.double()(X.double())[0])


def test_an_earlier_releases_folder_and_tensors_that_are_missing(hf, tmp_path):
    (model := resnet(hf, "evonorm_b0")).save_pretrained(tmp_path)
    save_file(state := unmarked(load_file(file := tmp_path / "model.safetensors")), file, {"format": "pt"})
    assert_same(hf.ResNetModel.from_pretrained(tmp_path), model)
    save_file({key: t.clone() for key, t in state.items() if not key.endswith(".v")}, file, {"format": "pt"})
    assert hf.ResNetModel.from_pretrained(tmp_path).embedder.embedder.normalization.v.tolist() == [1] * 4


@pytest.mark.parametrize("rules", [None, "mean_only_norm"])
@pytest.mark.parametrize("cls", ["ResNetModel", "ResNetForImageClassification"])
def test_a_config_that_has_lost_its_rules_does_not_give_other_maths(hf, rules, cls, tmp_path):
    resnet(hf, "l1_norm").save_pretrained(tmp_path)
    edit_config(tmp_path, layerswap_rules=rules)
    with pytest.raises(ls.LayerSwapError, match=r"a formula that this model lacks.*formula_l1_norm"):
        getattr(hf, cls).from_pretrained(tmp_path)


@pytest.mark.parametrize("source", ["{folder}/theirs.py", "theirs"])
@pytest.mark.parametrize(
    "rules",
    [
        lambda use: [{"match": {"kind": "batch_norm"}, "use": use}],
        lambda use: [{"use": "l1_norm", "then": {"use": f" {use} "}}],
        lambda use: {"rules": [use]},
        lambda use: use,
    ],
)
def test_a_config_runs_no_code_unless_it_is_trusted(hf, rules, source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    ran = tmp_path / "ran"
    (tmp_path / "theirs.py").write_text(f"open({str(ran)!r}, 'w').close()\n")
    resnet(hf, None).save_pretrained(tmp_path)
    edit_config(tmp_path, layerswap_rules=rules(source.format(folder=tmp_path) + ":formula"))
    with pytest.raises(ls.RuleError, match="trust_remote_code=True"):
        hf.ResNetModel.from_pretrained(tmp_path)
    assert not ran.exists()


def test_a_trusted_config_loads_a_file_which_is_known_from_then_on(hf, tmp_path):
    (tmp_path / "own.py").write_text(FORMULA.format(name="tripled"))
    (model := resnet(hf, None)).save_pretrained(tmp_path)
    edit_config(tmp_path, layerswap_rules=[{"use": f"{tmp_path}/own.py:tripled"}])
    swap(model, ls.batch_norm(lambda x, layer: 3 * x))
    with runtime.forced("eager"):
        assert_close(hf.AutoModel.from_pretrained(tmp_path, trust_remote_code=True)(X)[0], model(X)[0])
        for place in (tmp_path, "/moved"):
            edit_config(tmp_path, layerswap_rules=[{"use": f"{place}/own.py:tripled"}])
            assert_close(hf.AutoModel.from_pretrained(tmp_path)(X)[0], model(X)[0])
    edit_config(tmp_path, layerswap_rules=[{"use": "another_package:tripled"}])
    with pytest.raises(ls.RuleError, match="define or import that formula"):
        hf.AutoModel.from_pretrained(tmp_path)


@pytest.mark.full
def test_a_local_formula_is_found_by_its_name_unless_two_have_it(hf, tmp_path):
    def times(factor):
        @ls.batch_norm
        def multiple(x, layer):
            return factor * x

        return multiple

    (model := resnet(hf, times(2))).save_pretrained(tmp_path)
    assert_same(hf.ResNetModel.from_pretrained(tmp_path), model)
    other = times(3)
    with pytest.raises(ls.RuleError, match=f"2 formulas of that name .*{other.where}"):
        hf.ResNetModel.from_pretrained(tmp_path)


def test_two_saved_formulas_of_one_name_are_not_taken_for_one(hf, tmp_path):
    @ls.batch_norm
    def namesake(x, layer):
        return 2 * x

    rules = [{"match": {"name": "embedder.*"}, "use": namesake}, pickle.loads(pickle.dumps(namesake))]
    resnet(hf, rules).save_pretrained(tmp_path)
    with pytest.raises(ls.RuleError, match="several formulas or factories named namesake"):
        hf.ResNetModel.from_pretrained(tmp_path)


class Slope(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("slope", torch.tensor(0.3), persistent)

    def forward(self, x):
        return torch.maximum(x, self.slope * x)


@pytest.mark.parametrize("rules", ["frelu", {"match": {"type": "ReLU"}, "use": Slope}])
@pytest.mark.full
def test_a_factory_needs_trust(hf, rules, tmp_path):
    (model := resnet(hf, rules, example_inputs=X)).save_pretrained(tmp_path)
    with pytest.raises(ls.RuleError, match="trust_remote_code=True"):
        hf.ResNetModel.from_pretrained(tmp_path)
    assert_same(hf.ResNetModel.from_pretrained(tmp_path, trust_remote_code=True), model)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"use": lambda: nn.Tanh()}, "swap it with your own rules"),
        ({"use": nn.PReLU, "with": {"dtype": torch.float32}}, "swap it with your own rules"),
        ({"use": Slope, "with": {"persistent": False}}, r"cannot fill .*\.slope"),
    ],
)
@pytest.mark.full
def test_what_cannot_be_built_again_is_saved_and_fails_to_load(hf, rule, message, tmp_path):
    resnet(hf, {"match": {"type": "ReLU"}, **rule}).save_pretrained(tmp_path)
    with pytest.raises(ls.RuleError, match=message):
        hf.ResNetModel.from_pretrained(tmp_path, trust_remote_code=True)


@pytest.mark.parametrize("copied", [None, ["embeddings.LayerNorm"]])
@pytest.mark.sample(2)
def test_an_adapter_loads_only_onto_the_maths_that_it_was_trained_on(hf, copied, tmp_path):
    peft, rule = pytest.importorskip("peft"), {"match": {"kind": "layer_norm"}, "use": "evonorm_s0"}
    config = peft.LoraConfig(target_modules=["query"], modules_to_save=copied, init_lora_weights=False)
    stock = bert(hf)
    base = swap(copy.deepcopy(stock), rule)
    (trained := peft.get_peft_model(copy.deepcopy(base), config).eval()).save_pretrained(tmp_path)
    expected = trained(TOKENS)[0]
    with pytest.raises(ls.LayerSwapError, match="formula_evonorm_s0"):
        peft.PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path)
    assert_close(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)(TOKENS)[0], expected)
    if not copied:
        with pytest.raises(ls.LayerSwapError, match="formula_evonorm_s0"):
            stock.load_adapter(tmp_path)
        (native := copy.deepcopy(base)).load_adapter(tmp_path)
        native.save_pretrained(tmp_path / "native")
        assert (
            load_file(tmp_path / "native/adapter_model.safetensors").keys()
            == load_file(tmp_path / "adapter_model.safetensors").keys()
        )
    file = tmp_path / "adapter_model.safetensors"
    save_file({key: t.clone() for key, t in unmarked(load_file(file)).items()}, file)  # an earlier release's
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(TOKENS)[0], expected)
    trained.merge_and_unload().save_pretrained(tmp_path / "merged")
    with runtime.forced("eager"):
        assert_close(hf.AutoModel.from_pretrained(tmp_path / "merged")(TOKENS)[0], expected)


@pytest.mark.full
def test_the_trainers_checkpoints(hf, tmp_path):
    model = resnet(hf, "evonorm_b0", "ResNetForImageClassification")
    start = copy.deepcopy(model.state_dict())
    settings = hf.TrainingArguments(tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[])
    data = [{"pixel_values": x, "labels": label} for label, x in enumerate(X)]
    hf.Trainer(model, settings, train_dataset=data).train()
    assert not all(torch.equal(t, start[key]) for key, t in model.state_dict().items() if key.endswith(".v"))
    assert_same(hf.AutoModelForImageClassification.from_pretrained(tmp_path / "checkpoint-2"), model.eval())


LOAD = """
import sys, torch
{imports}
model = transformers.AutoModel.from_pretrained("stock")
assert "layerswap.layers" not in sys.modules
try:
    transformers.AutoModel.from_pretrained("changed")
except layerswap.RuleError as error:
    assert "define or import" in str(error)
else:
    sys.exit("it loaded without the formula")
{formula}
torch.save(transformers.AutoModel.from_pretrained("changed")(torch.load("x.pt"))[0], "y.pt")
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "imports", ["import layerswap, transformers", "import transformers.modeling_utils, layerswap"]
)
def test_a_new_process_that_defines_the_formula_again(hf, imports, tmp_path):
    @ls.batch_norm
    def thrice(x, layer):
        return 3 * x

    resnet(hf, None).save_pretrained(tmp_path / "stock")
    (model := resnet(hf, thrice)).save_pretrained(tmp_path / "changed")
    torch.save(X, tmp_path / "x.pt")
    script = LOAD.format(imports=imports, formula=FORMULA.format(name="thrice"))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "y.pt"), model(X)[0])
