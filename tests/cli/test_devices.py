import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from layerswap.cli import main
from tests.devices.saving import save_from

DEEP, LEAKY, TAGGER = (f"tests.devices.models:{name}" for name in ("deep", "Leaky", "Tagger"))


@pytest.fixture
def devices(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["layerswap", "devices", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_json_is_all_that_is_printed(devices, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "from torch import nn\nprint('importing')\n"
        "class Net(nn.Linear):\n    def forward(self, x):\n        print(x.shape)\n        return x\n"
    )
    sizes = ["--arg", "in_features=2", "--arg", "out_features=3"]
    code, out, _ = devices("noisy.py:Net", *sizes, "--to", "cuda", "--input", "1x2", "--json")
    report = json.loads(out)
    assert (code, report["problems"], report["totals"]) == (0, [], {"cuda:0": 36})
    assert report["tensors"][0].items() >= {"name": "weight", "role": "parameter", "shape": [3, 2]}.items()


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([LEAKY, "--to", "cuda"], 0),
        ([DEEP, "--expect", "cpu"], 0),
        ([DEEP, "--expect", "cuda"], 1),
        ([DEEP, "--to", "cuda:1", "--expect", "cuda"], 0),
        ([DEEP, "--to", "cuda:1", "--expect", "cuda:0"], 1),
        ([LEAKY, "--to", "cuda", "--expect", "cuda"], 1),
        ([TAGGER, "--to", "cuda", "--expect", "cuda"], 0),
        ([TAGGER, "--to", "cuda", "--expect", "cuda", "--input", "3x2:int64"], 1),
    ],
)
def test_expect(devices, arguments, code):
    found, out, err = devices(*arguments)
    assert (found, bool(err)) == (code, bool(code))
    assert out and "\x1b" not in out


def test_a_checkpoint(devices, tmp_path):
    weight = torch.ones(2)
    save_from([(weight, "cuda:1")], {"[bold]w\x1b[0m": weight}, tmp_path / "a.pt")
    code, out, _ = devices("a.pt", "--expect", "cuda", "--all")
    assert code == 0
    assert out.startswith("All saved from cuda:1") and r"[bold]w\x1b[0m" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.pt"], "does not exist"),
        (["gone.py:net"], "no file"),
        (["broken.py:net"], "no_such_package"),
        (["os:getcwd"], "not a torch.nn.Module"),
        (["whole.pt"], "--unpickle"),
        (["whole.pt", "--to", "cuda"], "needs a model"),
        (["a.safetensors", "--expect", "cpu"], "records no devices"),
        (["empty"], "holds no checkpoint"),
        ([DEEP, "--expect", "gpu"], "not a device"),
        ([LEAKY, "--input", "2x3"], "failed on these inputs"),
    ],
)
def test_unusable_input_exits_with_2_and_one_line(devices, tmp_path, arguments, message):
    (tmp_path / "broken.py").write_text("import no_such_package")
    (tmp_path / "empty").mkdir()
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    save_file({"w": torch.ones(1)}, tmp_path / "a.safetensors")
    code, out, err = devices(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_rules_say_which_back_end_each_layer_would_use(devices):
    arguments = ["torch.nn:BatchNorm1d", "--arg", "num_features=4", "--rules", "stock", "--input", "3x4"]
    code, out, _ = devices(*arguments, "--to", "mps", "--expect", "mps", "--json")
    assert code == 0
    assert [(layer["device"], layer["backend"]) for layer in json.loads(out)["layers"]] == [
        ("mps:0", "eager")
    ]
    code, out, _ = devices(*arguments)
    assert out.split()[-2:] == ["cpu", "cpp"]


@pytest.mark.filterwarnings("ignore::layerswap.LayerSwapWarning")
def test_rules_say_why_a_formula_runs_eagerly(devices, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import layerswap as ls\nnorm = ls.batch_norm(lambda x, _: x - x.median())"
    )
    (tmp_path / "rules.yaml").write_text("rules: [{match: {kind: batch_norm}, use: 'mine.py:norm'}]")
    _, out, _ = devices(LEAKY, "--rules", "rules.yaml", "--json")
    (layer,) = json.loads(out)["layers"]
    assert (layer["name"], layer["backend"]) == ("norm", "eager")
    assert "median" in layer["reason"]


def test_a_downloaded_models_folder(devices, tmp_path):
    (tmp_path / "download").mkdir()
    for at in (1, 2):
        save_file({f"layer{at}": torch.ones(at)}, tmp_path / "download" / f"model-{at}-of-2.safetensors")
    code, out, _ = devices("download", "--json")
    assert (code, [row["name"] for row in json.loads(out)["tensors"]]) == (0, ["layer1", "layer2"])
