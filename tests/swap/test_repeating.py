import copy
import json
import pickle

import pytest
import torch
import yaml
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import Functional, Mixer, block, doubled_conv, image, shifted_norm, swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


class MyNorm(nn.BatchNorm2d):
    pass


def wrap(module, slope=0.1):
    return nn.Sequential(module, nn.LeakyReLU(slope))


def assert_repeats(build, model, x, folder, **kwargs):
    """Through a file of each format, into a fresh model that then takes the checkpoint strictly."""
    rules = ls.rules_of(model)
    for name, dump in (("rules.json", json.dumps), ("rules.yaml", yaml.safe_dump)):
        (folder / name).write_text(dump(rules))
        again = swap(build(), folder / name, **kwargs)
        again.load_state_dict(model.state_dict())
        assert_close(again(x), copy.deepcopy(model)(x))
        assert str(again) == str(model) and ls.rules_of(again) == rules
    return rules


def test_formulas_options_and_switches(tmp_path):
    rules = [
        {"match": {"name": "a[[]0].*"}, "use": "l1_norm", "with": {"scale": 1e-5}, "sync": False},
        {"match": {"name": "[*]"}, "use": shifted_norm},
        doubled_conv,
    ]
    model = swap(odd_names(), rules)
    model[0][1].options["scale"] = 0.5
    assert assert_repeats(odd_names, model, image(), tmp_path)[1] == {
        "match": {"kind": "batch_norm", "name": "a[[]0].1"},
        "use": "l1_norm",
        "with": {"scale": 0.5},
        "sync": False,
    }


def odd_names():
    model = nn.Sequential()
    for name, part in {
        "a[0]": block(),
        "a0": block(),
        "*": nn.BatchNorm2d(4),
        "1": nn.BatchNorm2d(4),
    }.items():
        model.add_module(name, part)
    return model


def test_a_single_layer_with_resized_weights(tmp_path):
    model = swap(nn.LSTM(3, 4), {"use": "coupled_lstm", "restart_states": True})
    assert assert_repeats(lambda: nn.LSTM(3, 4), model, torch.randn(5, 2, 3), tmp_path)[0]["restart_states"]


@pytest.mark.parametrize(("build", "shape"), [(Functional, (3, 4, 6, 6)), (Mixer, (3, 4, 6))])
def test_call_sites(build, shape, tmp_path):
    x = image(*shape)
    model = swap(build(), [doubled_conv, {"use": shifted_norm, "optional": True}], example_inputs=x)
    assert_repeats(build, model, x, tmp_path, example_inputs=x)


def test_folds(tmp_path):
    def build():
        return torch.fx.symbolic_trace(block())

    model = swap(build(), {"use": "l1_norm", "fold": True})
    assert assert_repeats(build, model, image(), tmp_path)[0]["fold"]
    assert ls.rules_of(pickle.loads(pickle.dumps(model))) == ls.rules_of(model)


def test_replacements_and_what_was_swapped_in_them_before_or_after(tmp_path):
    model, x = swap(block(), doubled_conv), image()
    wrapping = {"match": {"type": "Conv2d"}, "use": wrap, "with": {"slope": 0.5}}
    swap(model, [wrapping, {"match": {"type": "BatchNorm2d"}, "use": MyNorm}, "frelu"], example_inputs=x)
    assert ["then" in rule for rule in ls.rules_of(model)] == [True, False, False]
    swap(model, shifted_norm)
    rules = assert_repeats(block, model, x, tmp_path, example_inputs=x)
    assert [[inner["match"]["name"] for inner in rule["then"]] for rule in rules] == [["0"], [""], ["norm"]]
    assert [row.name for row in ls.plan(block(), rules, example_inputs=x)][:4] == ["0", "0.0", "1", "1"]
    assert ls.rules_of(pickle.loads(pickle.dumps(model))) == rules


def test_a_file_is_named_so_that_any_folder_finds_it(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import layerswap as ls\ntwice = ls.batch_norm(lambda x, layer: 2 * x)\n"
    )
    monkeypatch.chdir(tmp_path)
    model = swap(block(), "own.py:twice")
    monkeypatch.chdir("/")
    (tmp_path / "elsewhere").mkdir()
    assert_repeats(block, model, image(), tmp_path / "elsewhere")


def test_what_has_no_name_is_given_as_itself():
    local = ls.batch_norm(lambda x, layer: 2 * x)
    model = swap(block(), [local, {"match": {"type": "ReLU"}, "use": lambda: nn.Tanh()}])
    again, x = swap(block(), ls.rules_of(model)), image()
    again.load_state_dict(model.state_dict())
    assert_close(again(x), torch.tanh(2 * model[0](x)))
    with pytest.raises(ls.LayerSwapError, match="2 was built by <lambda>"):
        ls.rules_of(pickle.loads(pickle.dumps(model)))


def test_a_model_that_lacks_one_of_the_layers_is_an_error():
    assert ls.rules_of(block()) == []
    with pytest.raises(ls.RuleError, match="matches no layer"):
        swap(odd_names()[:3], ls.rules_of(swap(odd_names(), "l1_norm")))


class ThreeCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(4, 1, 1, 1)) for _ in range(3))

    def forward(self, x):
        for weight in (self.a, self.b, self.c):
            x = torch.conv2d(x, weight, groups=4)
        return x


@pytest.mark.parametrize("kept", [None, "conv2d_call*", "conv2d_call_1"])
def test_calls_in_a_graph_that_share_a_modules_name(kept, tmp_path):
    def build():
        return torch.fx.symbolic_trace(nn.Sequential(ThreeCalls()))

    rules = [{"match": {"name": kept}, "use": "keep"}] * bool(kept)
    assert_repeats(build, swap(build(), [*rules, doubled_conv]), image(), tmp_path)
