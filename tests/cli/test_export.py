import sys

import onnx
import pytest
import torch

import layerswap as ls
from layerswap.cli import main
from layerswap.cli.targets import load_model
from tests.onnx.running import assert_same

SOURCE = """from torch import nn
def net():
    print("building")
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
"""
COMMON = ("net.py:net", "--rules", "evonorm_b0", "-o", "model.onnx")


@pytest.fixture
def export(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(SOURCE)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["layerswap", "export", *COMMON, *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_weights_saved_after_the_swap_with_dynamic_axes(export):
    model = ls.swap_layers(load_model("net.py:net"), "evonorm_b0", backend="eager")
    torch.nn.init.normal_(model[1].v)
    torch.save(model.state_dict(), "trained.pt")
    dynamic = ("--dynamic", "0=batch", "--dynamic", "0:3")
    code, out, _ = export("--input", "1x3x4x5", "--weights", "trained.pt", *dynamic)
    assert code == 0 and "building" not in out
    assert "layerswap::evonorm_b0" in out and "ExecutionProvider" in out and "Largest error" in out
    dims = onnx.load("model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", 3, 4, "input0_axis3"]
    assert_same("model.onnx", model, torch.randn(3, 3, 4, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give --input SHAPE"),
        (("--input", "1x3x4x4", "--dynamic", "batch"), "[INPUT:]AXIS[=NAME]"),
        (("--input", "1x3x4x4", "--dynamic", "1:0"), "no such axis"),
        (("--input", "1x3x4x4", "--weights", "none.pt"), "no file none.pt"),
        (("--input", "1x3x4x4", "--provider", "tpu"), "'auto', 'cpu' or 'cuda'"),
    ],
)
def test_bad_input_exits_with_2(export, tmp_path, arguments, message):
    code, _, err = export(*arguments)
    assert code == 2 and message in err
    assert not (tmp_path / "model.onnx").exists()
