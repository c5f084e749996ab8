import copy
import subprocess
import sys
from importlib import import_module

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import layerswap as ls
from layerswap import builtin
from layerswap.export import runtime
from tests import mock_gpu
from tests.onnx.running import assert_same, bodies, swapped


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = swapped(nn.Conv1d(4, 4, 3, padding=1, groups=4), builtin.central_difference)
        self.norm = swapped(nn.BatchNorm1d(4), builtin.l1_norm)
        self.lstm = swapped(nn.LSTM(4, 32, batch_first=True), builtin.stock_lstm)

    def forward(self, x):
        return self.lstm(self.norm(self.conv(x)).transpose(1, 2))[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_the_result_and_the_untouched_model(path):
    model, x = Mixed(), torch.randn(1, 4, 6)
    model.conv.eval()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    shapes = ({0: Dim("batch"), 2: 2 * Dim("half", max=3)},)
    result = ls.export_onnx(model, x, str(path), dynamic_shapes=shapes, provider="cpu")
    assert (model.training, model.norm.training, model.conv.training) == (True, True, False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not model._forward_hooks and not model._forward_pre_hooks
    assert [row.calls for row in ls.report(model)] == [0, 0, 0]
    assert list(path.parent.iterdir()) == [path]

    assert result.provider == "CPUExecutionProvider" and result.max_error < 1e-5
    assert [run.shapes["x"] for run in result.runs] == [(1, 4, 6), (2, 4, 6), (1, 4, 4)]
    assert "layerswap::l1_norm" in str(result) and "CPUExecutionProvider" in str(result)
    functions = {function.name: function for function in onnx.load(path).functions}
    assert list(functions["l1_norm"].input) == ["x", "weight", "bias", "running_mean", "running_var"]
    assert list(functions["stock_lstm"].input) == ["x", "h", "c", "weight_ih", "weight_hh", "bias"]


def test_inline_with_external_data(path, monkeypatch):
    monkeypatch.setattr(import_module("layerswap.export.export"), "_EMBEDDED_BYTES", 1000)
    model = Mixed()
    result = ls.export_onnx(model, torch.randn(2, 4, 6), path, inline=True, dynamic_shapes=({2: "length"},))
    assert sorted(path.parent.iterdir()) == [path, result.external_data]
    assert result.external_data.stat().st_size > 4 * 128 * 32
    file = onnx.load(path)
    assert not result.ops and not file.functions
    assert {node.domain for node in file.graph.node} == {opset.domain for opset in file.opset_import} == {""}
    assert_same(path, model, torch.randn(2, 4, 11))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 4e-3)])
def test_other_dtypes(path, dtype, tolerance):
    model = Mixed().to(dtype)
    ls.export_onnx(model, torch.randn(2, 4, 6, dtype=dtype), path)
    assert_same(path, model, torch.randn(2, 4, 6, dtype=dtype), tolerance=tolerance)


class WrongWhenLong(nn.Module):
    def forward(self, x):
        return x + (1 if torch.compiler.is_exporting() or len(x) < 5 else 2)


class Looping(nn.Module):
    def forward(self, x):
        return torch.stack([x[at] * at for at in range(len(x))])


@pytest.mark.parametrize(
    ("model", "message"),
    [(WrongWhenLong, r"x \[7, 2\] .* differs from PyTorch's"), (Looping, "fixes a size|specialized")],
)
def test_a_failed_export_leaves_the_earlier_file(path, model, message):
    path.write_bytes(b"earlier")
    with pytest.raises(ls.ExportError, match=message):
        ls.export_onnx(model(), torch.randn(4, 2), path, dynamic_shapes=({0: Dim("rows")},))
    assert path.read_bytes() == b"earlier" and list(path.parent.iterdir()) == [path]


class Branching(nn.Module):
    def forward(self, x):
        return x.relu() if x.shape[0] < 20 else -x


def test_a_branch_on_a_size_must_be_declared(path):
    for rows in (4, 30):
        with pytest.raises(ls.ExportError, match="branch on a size"):
            ls.export_onnx(Branching(), torch.randn(rows, 2), path, dynamic_shapes={0: "rows"})
    ls.export_onnx(Branching(), torch.randn(4, 2), path, dynamic_shapes={0: Dim("rows", max=19)})


def test_a_dict_as_the_last_argument_is_not_taken_for_keywords(path):
    class Batched(Mixed):
        def forward(self, batch):
            return self.norm(batch["x"]) * batch["gain"]

    model, axes = Batched(), ({"x": {0: "rows"}, "gain": None},)
    ls.export_onnx(model, ({"x": torch.randn(2, 4), "gain": torch.randn(4)},), path, dynamic_shapes=axes)
    assert_same(path, model, {"x": torch.randn(7, 4), "gain": torch.randn(4)})


def test_wrappers_autocast_and_an_lstm_that_is_not_swapped(path):
    model = Mixed()
    ls.restore(model.lstm)
    wrapped = nn.DataParallel(torch.compile(model))
    with torch.autocast("cpu"):
        result = ls.export_onnx(wrapped, torch.randn(2, 4, 6), path, dynamic_shapes={2: "steps"})
    assert result.ops.keys() == bodies(path).keys() == {"central_difference", "l1_norm"}
    assert type(model.lstm) is nn.LSTM
    assert_same(path, model, torch.randn(2, 4, 11))


@ls.depthwise_conv
def ranked(x, layer):
    return (x.sort().values * layer.weight).sum()


def test_a_formula_outside_the_language_is_exported_as_it_runs(path):
    model = swapped(nn.Conv1d(2, 2, 3, groups=2), ranked)
    with pytest.warns(ls.LayerSwapWarning, match="without a custom op"):
        ls.export_onnx(model, torch.randn(2, 2, 6), path)
    assert not bodies(path)
    assert_same(path, model, torch.randn(2, 2, 6))


@ls.batch_norm
def above_least(x, layer):
    return x - x.sort(dim=1).values[:, :1]


def test_a_failure_inside_vmap_names_the_formula_and_leaves_torch_usable(path):
    model = swapped(nn.BatchNorm1d(2), above_least)
    with pytest.raises(ls.ExportError, match=r"likely cause: .*above_least"):
        ls.export_onnx(model, torch.randn(2, 2, 6), path, dynamic_shapes=({0: "batch", 2: "length"},))
    assert torch.randn(2).tolist()  # both fail inside vmap


def test_a_graph_module_and_the_newer_tf32_switches(path, fp32_precision):
    fp32_precision(conv="ieee", rnn="tf32")
    model = torch.fx.symbolic_trace(nn.Sequential(swapped(nn.BatchNorm1d(2), builtin.l1_norm)))
    assert ls.export_onnx(model, torch.randn(3, 2), path).ops == {"l1_norm": 1}
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == (
        "ieee",
        "tf32",
    )


def test_cuda_is_never_claimed_where_it_does_not_run(path):
    if not runtime._cuda_problem():
        pytest.skip("CUDA works here")
    with pytest.raises(ls.ExportError, match="cannot use CUDA"):
        ls.export_onnx(nn.ReLU(), torch.randn(2), path, provider="cuda")
    assert not path.exists()


@pytest.mark.parametrize("starts", [False, True])
def test_auto_says_why_cuda_was_passed_over(path, starts, monkeypatch):
    def session(model, provider, profile=None, real=runtime.session):
        if provider == runtime.CUDA:
            raise RuntimeError("cuDNN is\nmissing")
        return real(model, provider)

    monkeypatch.setattr(runtime, "_cuda_problem", lambda: None if starts else "cuDNN is missing")
    monkeypatch.setattr(runtime, "session", session)
    result = ls.export_onnx(nn.ReLU(), torch.randn(2), path)
    assert result.provider == runtime.CPU and "cuDNN is missing" in result.passed_over[runtime.CUDA]
    assert "Not checked on CUDAExecutionProvider" in str(result)


def test_nodes_that_cuda_leaves_to_the_cpu_are_named(path, monkeypatch):
    class Angles(nn.Module):
        def forward(self, x):
            return x.atan().atan().reshape(x.shape[0] * 2, -1)

    def without_kernels(model, provider, profile=None, real=runtime.session):
        return real(model, runtime.CPU, profile)

    x, dynamic = torch.randn(3, 4), {"dynamic_shapes": {0: "batch"}}
    assert not ls.export_onnx(Angles(), x, path, provider="cpu", **dynamic).on_cpu
    monkeypatch.setattr(runtime, "_cuda_problem", lambda: None)
    monkeypatch.setattr(runtime, "session", without_kernels)
    result = ls.export_onnx(Angles(), x, path, **dynamic)
    assert result.on_cpu == {"Atan": 2, "Reshape": 1}  # and none of those that compute sizes
    assert "which ran on the CPU: 2 Atan, 1 Reshape" in " ".join(str(result).split())
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    assert "Tanh" in ls.export_onnx(ls.swap_layers(nn.LSTM(4, 4), "peephole"), x[:, None], path).on_cpu


@pytest.mark.gpu
def test_on_cuda(path):
    if mock_gpu.ACTIVE or runtime._cuda_problem():
        pytest.skip("needs a GPU that torch and ONNX Runtime can use")
    result = ls.export_onnx(Mixed().cuda(), torch.randn(2, 4, 6).cuda(), path, dynamic_shapes=({2: "steps"},))
    assert result.provider == "CUDAExecutionProvider"


def test_bad_arguments(path):
    model, x = nn.Linear(2, 2), torch.randn(2)
    for arguments, keywords, message in (
        ((model, x, path), {"provider": "gpu"}, "'auto', 'cpu' or 'cuda'"),
        ((model, x, path), {"tolerance": -1}, "zero or more"),
        ((model, x, path), {"custom_translation_table": {"me::op": abs}}, "dict from ops"),
        ((model, x, path.parent), {}, "not a regular file"),
        ((model, x, path / "deeper.onnx"), {}, "no folder"),
        ((model, torch.randn(3), path), {}, "fails on the example inputs"),
        ((model, x.bfloat16(), path), {}, "bfloat16"),
        ((torch.relu, x, path), {}, "takes a torch.nn.Module"),
    ):
        with pytest.raises(ls.ExportError, match=message):
            ls.export_onnx(*arguments, **keywords)
    assert not list(path.parent.iterdir())


def test_a_missing_extra_gives_the_install_command():
    code = (
        "import sys; sys.modules.update(onnx=None, onnx_ir=None, onnxscript=None, onnxruntime=None)\n"
        "import layerswap; layerswap.export_onnx(None, None, 'model.onnx')"
    )
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ExportError" in failed.stderr and "pip install 'layerswap[onnx]'" in failed.stderr
