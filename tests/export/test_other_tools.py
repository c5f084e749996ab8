"""Exported files in a float16 converter, and in OpenVINO.

The OpenVINO tests need `pip install --no-deps openvino`, which leaves out its telemetry.
"""

import sys

import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import layerswap as ls
from tests.onnx.running import assert_same, run, swapped
from tests.unrolling.steps import STEPS


class Scaled(nn.Module):
    onnx_op = "acme::Scaled"

    def forward(self, x):
        return x * 0.75


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = swapped(nn.GroupNorm(2, 4), ls.builtin.evonorm_s0)
        self.conv, self.scaled = swapped(nn.Conv1d(4, 4, 3, groups=4), ls.builtin.funnel), Scaled()
        self.lstm, self.cell = swapped(nn.LSTM(6, 5), ls.builtin.peephole), nn.GRUCell(5, 5)

    def forward(self, x):
        ys = self.lstm(self.scaled(self.conv(self.norm(x))))[0]
        return ls.unroll(self.cell, ys, ys[0], backend="eager")[0]


def assert_in_float16(path, x, expected):
    weights = [weight for weight in onnx.load(path).graph.initializer if sorted(weight.dims) == [5, 20]]
    assert [weight.data_type for weight in weights] == [onnx.TensorProto.FLOAT16]  # the LSTM's
    assert_close(run(path, x)[0].float(), expected, atol=2e-2, rtol=0)


@pytest.mark.full
def test_a_model_in_float16_keeps_its_maths_in_float32(tmp_path):
    model, path = Mixed().eval(), tmp_path / "model.onnx"
    x = torch.randn(3, 4, 8) * 1000  # whose squares overflow in float16
    expected = model(x).detach()
    ls.export_onnx(model.half(), x.half(), path, provider="cpu")
    assert_in_float16(path, x.half(), expected)


@pytest.mark.full
def test_an_inlined_file_survives_the_float16_converter(tmp_path):
    model, path, x = Mixed().eval(), tmp_path / "model.onnx", torch.randn(3, 4, 8)
    ls.export_onnx(model, x, path, provider="cpu", inline=True)
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    assert_in_float16(path, x, model(x).detach())


class Unrolled(nn.Module):
    def __init__(self, step, constants):
        super().__init__()
        self.step, self.constants = step, constants

    def forward(self, xs, state):
        return ls.unroll(self.step, xs, state, *self.constants, backend="eager")


class FromZeros(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.gate, self.settings = nn.Linear(12, 6), settings

    def step(self, x, h):
        return torch.lerp(h, x.tanh(), self.gate(torch.cat([x, h], 1)).sigmoid())

    def forward(self, xs, lengths=None):
        start = xs.new_zeros(xs.shape[1], 6)
        return ls.unroll(self.step, xs, start, lengths=lengths, backend="eager", **self.settings)


class Attending(nn.Module):
    """Its loop reads a value of each sample, a bias, and weights too large for the exporter to fold."""

    def __init__(self):
        super().__init__()
        self.cell = nn.utils.parametrizations.weight_norm(nn.GRUCell(100, 100), "weight_hh")

    def forward(self, xs):
        context = xs.mean(0)
        return ls.unroll(
            lambda x, h: self.cell(x, h) * context, xs, torch.zeros_like(context), backend="eager"
        )


def test_an_inlined_scan_reads_only_weights_from_outside(tmp_path):
    model, path, xs = Attending().eval(), tmp_path / "model.onnx", torch.randn(7, 3, 100)
    axes = {0: "steps", 1: "batch"}
    ls.export_onnx(model, torch.randn(5, 2, 100), path, inline=True, provider="cpu", dynamic_shapes=axes)
    graph = onnx.load(path).graph
    (body,) = [one.g for node in graph.node for one in node.attribute if one.name == "body"]
    weights = {one.name for one in (*graph.initializer, *body.initializer)}
    known = weights | {one.name for one in body.input} | {name for node in body.node for name in node.output}
    assert known.issuperset(name for node in body.node for name in node.input)
    assert weights.issuperset(node.input[1] for node in body.node if node.op_type == "MatMul")
    assert_same(path, model, xs)


def assert_same_in_openvino(model, example, other, axes, folder, monkeypatch):
    for name in ("openvino_telemetry", "openvino.tools.ovc"):  # or importing it may send telemetry
        monkeypatch.setitem(sys.modules, name, None)
    openvino, path = pytest.importorskip("openvino"), folder / "model.onnx"
    ls.export_onnx(model.eval(), example, path, inline=True, provider="cpu", dynamic_shapes=axes)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for inputs in (other, example):
        found = compiled([tensor.numpy() for tensor in tree_leaves(inputs)]).to_tuple()
        assert_close([*map(torch.tensor, found)], tree_leaves(model(*inputs)), atol=2e-5, rtol=2e-5)


@pytest.mark.full
@pytest.mark.parametrize("way", ["plain", "reverse", "lengths"])
def test_openvino_runs_a_step_that_starts_from_zeros(way, tmp_path, monkeypatch):
    count = 1 + (way == "lengths")
    example, other = (
        (torch.randn(steps, batch, 6), torch.arange(batch) + 2)[:count] for steps, batch in ((5, 2), (7, 3))
    )
    axes = ({0: "steps", 1: "batch"}, {0: "batch"})[:count]
    assert_same_in_openvino(FromZeros(reverse=way == "reverse"), example, other, axes, tmp_path, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("name", ["attending", "peephole", "layer_norm_gru"])
def test_openvino_runs_wide_recurrences(name, tmp_path, monkeypatch):
    stock = nn.LSTM(100, 100, bidirectional=True) if name == "peephole" else nn.GRU(100, 100)
    model = Attending() if name == "attending" else swapped(stock, ls.builtin.FORMULAS[name])
    example, other, axes = (torch.randn(5, 2, 100),), (torch.randn(7, 3, 100),), {0: "steps", 1: "batch"}
    assert_same_in_openvino(model, example, other, axes, tmp_path, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in STEPS if name != "static_input"])
def test_openvino_runs_each_step(name, tmp_path, monkeypatch):
    step, xs, state, *constants = STEPS[name]()
    axes = tree_map(lambda _: {0: "steps", 1: "batch"}, xs), tree_map(lambda _: {0: "batch"}, state)
    other = STEPS[name](t=7, b=5)[1:3]
    assert_same_in_openvino(Unrolled(step, constants), (xs, state), other, axes, tmp_path, monkeypatch)
