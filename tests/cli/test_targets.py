import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import layerswap as ls
from layerswap import LayerSwapError
from layerswap.cli.targets import load_model, make_inputs, parse_args
from layerswap.cli.weights import load_weights, swap_and_load
from tests.layers.twins import shaken

LINEAR = ("torch.nn:Linear", ["in_features=2", "out_features=3"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(
        "from torch import nn\nprint('hello')\nready = nn.Linear(2, 3)\nnumber = 3\n"
        "def build(width):\n    from late_neighbour import OUT\n    return nn.Linear(width, OUT)\n"
    )
    (tmp_path / "late_neighbour.py").write_text("OUT = 5")


def test_a_file_gives_a_model_or_builds_one_and_prints_to_stderr(capsys):
    assert load_model("net.py:ready").weight.shape == (3, 2)
    assert load_model("net.py:build", ["width=7"]).weight.shape == (5, 7)
    assert tuple(capsys.readouterr()) == ("", "hello\n")


def test_library_models():
    assert load_model("torchvision:squeezenet1_1", ["num_classes=7"]).num_classes == 7
    assert load_model("timm:test_resnet", ["num_classes=7"]).num_classes == 7


def test_argument_values():
    pairs = ["a=1e-3", "b=false", "c=(1, 2)", "d=relu", "e=x=y", "f=None"]
    assert parse_args(pairs) == {"a": 1e-3, "b": False, "c": (1, 2), "d": "relu", "e": "x=y", "f": None}


@pytest.mark.parametrize("layout", ["plain", "lightning", "safetensors"])
def test_weights(layout, tmp_path):
    state, path = nn.Linear(2, 3).state_dict(), tmp_path / f"w.{layout}"
    if layout == "safetensors":
        save_file(state, path)
    else:
        nested = {"state_dict": {f"model.module.{key}": value for key, value in state.items()}, "epoch": 1}
        torch.save(state if layout == "plain" else nested, path)
    load_weights(model := load_model(*LINEAR), path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [(nn.Linear(9, 3).state_dict(), "do not fit.*weight"), (nn.ReLU(), "not a plain"), ([1], "holds a list")],
)
def test_bad_weights(content, message, tmp_path):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(LayerSwapError, match=message):
        load_weights(load_model(*LINEAR), tmp_path / "w.pt")


@pytest.mark.parametrize("swapped", [False, True])
def test_weights_load_on_either_side_of_the_swap(swapped, tmp_path):
    saved, model = ls.swap_layers(nn.LSTM(2, 3), "peephole") if swapped else nn.LSTM(2, 3), nn.LSTM(2, 3)
    torch.save(state := dict(shaken(saved).state_dict()), "w.pt")
    swap_and_load(model, "peephole", tmp_path / "w.pt")
    assert ls.report(model) and all(torch.equal(model.state_dict()[name], t) for name, t in state.items())


@ls.lstm(gates=("f", "i", "g", "o"))
def reordered(gates, state, layer):
    return ls.builtin.stock_lstm(gates[[1, 0, 2, 3]], state, layer)


def test_weights_that_mean_two_things_are_refused(tmp_path):
    torch.save(nn.LSTM(2, 3).state_dict(), "w.pt")
    with pytest.raises(LayerSwapError, match=r"both before and after.*weight_ih_l0"):
        swap_and_load(nn.LSTM(2, 3), reordered, tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("target", "args", "message"),
    [
        ("resnet18", [], "torchvision:NAME"),
        ("torchvision:resnet19", [], "Did you mean 'resnet1"),
        ("timm:resnet19", [], "Did you mean"),
        ("net.py:number", [], "not a torch.nn.Module"),
        ("net.py:build", [], "width.*--arg"),
        ("net.py:ready", ["a=1"], "built already"),
        ("net.py:build", ["width"], "NAME=VALUE"),
    ],
)
def test_bad_targets(target, args, message):
    with pytest.raises(LayerSwapError, match=message):
        load_model(target, args)


def test_inputs():
    image, tokens = make_inputs(["1x3x4x4", "8x20:int64"])
    assert (image.shape, image.dtype) == ((1, 3, 4, 4), torch.float32)
    assert (tokens.shape, tokens.dtype, tokens.unique().tolist()) == ((8, 20), torch.int64, [0, 1])
    assert torch.equal(make_inputs(["(1, 3, 4, 4)"])[0], image)


@pytest.mark.parametrize("spec", ["", "3x", "0x2", "2x2:flaot32", "9999999999x9999999999"])
def test_bad_inputs(spec):
    with pytest.raises(LayerSwapError, match="--input"):
        make_inputs([spec])
