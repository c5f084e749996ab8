import copy
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap import builtin
from layerswap.ir import POINTWISE, walk
from layerswap.layers import kind_of
from tests.onnx.running import Beside, assert_same, bodies, builtins, run, swapped

IMAGES = ({0: "batch", 2: "height", 3: "width"},)


@ls.batch_norm(params={"mix": ls.Param(2, 2, init=0.5)}, buffers={"level": ls.Param(init=1.0)}, chunk_size=3)
def chunked_range(x, layer, *, eps=0.25):
    spread = x.amax() - x.amin() + x.sum(1, keepdim=True).abs().mean() + eps + layer.eps
    return (x - x.mean()) / spread * layer.mix[1, 0] + layer.mix[0, 1] * layer.level


@ls.batch_norm
def flat(x, layer):
    return torch.zeros_like(x) + layer.bias


@ls.batch_norm
def every_op(x, layer):
    size = x.abs() + 0.1
    smooth = size.sqrt() + size.rsqrt() - size.log() + (-size).exp() + x.expm1() + size.log1p() + size**x
    curved = x.tanh() + x.sigmoid() + x.erf() + x.sin() * x.cos() + x.atan() / size
    stepped = x.floor() + x.round() + torch.minimum(x, layer.bias) + x.clamp(-0.5, 0.7)
    picked = (((x < 0) & (x != -1)) | ~(x <= 1) | (x == 0.5)).to(x.dtype)
    return smooth + curved + stepped + picked


@ls.batch_norm
def tiny(x, layer):
    return torch.expm1(x * 1e-9) * 1e9 + torch.log1p(x * 1e-9) * 1e9


@pytest.mark.full
def test_every_builtin_with_and_without_running_statistics(tmp_path):
    formulas = builtins("batch_norm")
    layers = [swapped(nn.BatchNorm2d(3), formula) for formula in formulas]
    for formula in set(formulas) - {builtin.frozen_norm, builtin.batch_renorm}:
        layers.append(swapped(nn.BatchNorm2d(3, affine=False, track_running_stats=False), formula))
    layers += [swapped(nn.BatchNorm2d(3), builtin.norm_act, activation=a) for a in ("relu6", "elu", "mish")]
    layers += [swapped(nn.BatchNorm2d(3), formula) for formula in (chunked_range, flat)]
    model, path = Beside(layers), tmp_path / "norms.onnx"
    result = ls.export_onnx(model, torch.randn(2, 3, 4, 5), path, dynamic_shapes=IMAGES)
    assert sum(result.ops.values()) == len(layers)
    assert {formula.name for formula in formulas} <= result.ops.keys()
    for shape in ((1, 3, 6, 2), (37, 3, 3, 3), (6, 3, 1, 4)):
        assert_same(path, model, torch.randn(shape) * 2 + 1)
    for name in ("stock_batch_norm", "l1_norm", "range_norm", "norm_act"):
        assert bodies(path)[name].count("BatchNormalization") == 1


def test_every_ir_op_and_no_spatial_axis(tmp_path):
    model = Beside(swapped(nn.BatchNorm1d(2), formula) for formula in (every_op, tiny, chunked_range))
    program = ls.layers.settings_of(model[0]).binding.program(False, torch.float32, ("weight", "bias"))
    assert {node.op for node in walk(program.ir.outputs.values())} >= set(POINTWISE)
    ls.export_onnx(model, torch.randn(4, 2), tmp_path / "m.onnx", dynamic_shapes=({0: "batch"},))
    assert_same(tmp_path / "m.onnx", model, torch.arange(-2.5, 3, 0.25).view(-1, 2))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = Beside(
            swapped(nn.BatchNorm1d(3, track_running_stats=kept), builtin.masked_norm)
            for kept in (True, False)
        )

    def forward(self, x, mask):
        with ls.feed(self, mask=mask):
            return self.norms(x)


def test_a_side_input_is_an_input_of_the_file(tmp_path):
    model, path = Masked(), tmp_path / "m.onnx"
    example = {"mask": torch.rand(2, 5) < 0.7, "x": torch.randn(2, 3, 5)}
    shapes = {"x": {0: "batch", 2: "length"}, "mask": {0: "batch", 1: "length"}}
    ls.export_onnx(model, example, path, dynamic_shapes=shapes)
    mask = torch.rand(4, 9) < 0.6
    assert_same(path, model, torch.randn(4, 3, 9).masked_fill(~mask[:, None], torch.nan), mask)
    with ls.feed(model, mask=mask), pytest.raises(ls.ExportError, match="frozen into the file"):
        ls.export_onnx(model.norms, torch.randn(4, 3, 9), path)


def test_options_are_attributes_and_the_runtime_fuses_the_body(tmp_path):
    def block(formula, **options):
        return [nn.Conv2d(4, 4, 3), swapped(nn.BatchNorm2d(4), formula, **options)]

    model = nn.Sequential(*block(builtin.l1_norm), *block(builtin.l1_norm))
    model.append(swapped(nn.Conv2d(4, 4, 3, groups=4), builtin.central_difference, theta=0.25))
    model.extend([nn.ReLU(), *block(builtin.norm_act)])
    path, x = tmp_path / "m.onnx", torch.randn(1, 4, 11, 11)
    assert ls.export_onnx(model, x, path).ops == {"l1_norm": 2, "central_difference": 1, "norm_act": 1}

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    left = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert left["Conv"] == 4 and not left["BatchNormalization"] and not left["Div"]

    edited, before = onnx.load(path), run(path, x)
    (theta,) = (a for node in edited.graph.node for a in node.attribute if a.name == "theta")
    assert theta.f == 0.25
    theta.f = model[4].options["theta"] = 0.9
    onnx.save(edited, path)
    assert_same(path, model, x)
    assert not torch.allclose(before[0], run(path, x)[0])


def on(stock, formula):
    return swapped(stock, getattr(ls, kind_of(stock))(formula))


@pytest.mark.full
def test_other_kinds_use_onnxs_own_norms_where_the_maths_is_theirs(tmp_path):
    stocks = [nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, affine=True), nn.LayerNorm((4, 5)), nn.RMSNorm(5)]
    layers = [on(copy.deepcopy(stock), builtin.FORMULAS[f"stock_{kind_of(stock)}"]) for stock in stocks]
    for formula in (builtin.l1_norm, builtin.range_norm, builtin.evonorm_s0, builtin.dice):
        layers += [on(copy.deepcopy(stock), formula) for stock in stocks[:3]]
    layers += [on(nn.InstanceNorm2d(6, track_running_stats=True), builtin.stock_instance_norm)]
    model, path = Beside(layers), tmp_path / "norms.onnx"
    ls.export_onnx(model, torch.randn(2, 6, 4, 5), path, dynamic_shapes=({0: "batch"},))
    assert_same(path, model, torch.randn(5, 6, 4, 5) * 2 + 1)
    found = bodies(path)
    for name, op in (("group", "Instance"), ("instance", "Instance"), ("layer", "Layer")):
        assert (
            f"{op}Normalization" in found[f"stock_{name}_norm"]
            and "ReduceSum" not in found[f"stock_{name}_norm"]
        )
    torch.onnx.export(model.eval(), (torch.randn(2, 6, 4, 5),), path, dynamic_shapes=({0: "batch"},))
    assert_same(path, model, torch.randn(5, 6, 4, 5) * 2 + 1)


class Modulated(nn.ModuleList):
    def forward(self, x):
        *images, rows = self
        found = [norm(x, gain=x.mean((2, 3), keepdim=True), shift=x[:, :1]) for norm in images]
        found += [norm(x, gain=x.sin()) for norm in self]
        return [*found, rows(x, gain=x[:, :1, :1], shift=x[..., :1])]


@pytest.mark.full
def test_side_inputs_of_every_form(tmp_path):
    stocks = [nn.BatchNorm2d(6), nn.GroupNorm(2, 6), nn.InstanceNorm2d(6), nn.LayerNorm(5)]
    model, path = Modulated(on(stock, builtin.modulated_norm) for stock in stocks), tmp_path / "sides.onnx"
    ls.export_onnx(model, torch.randn(2, 6, 4, 5), path, dynamic_shapes=({0: "batch", 2: "height"},))
    assert_same(path, model, torch.randn(3, 6, 7, 5))


def test_a_dynamic_axis_whose_example_is_1_does_not_broadcast(tmp_path):
    stocks = [nn.BatchNorm2d(6), nn.GroupNorm(2, 6), nn.LayerNorm(5)]
    model, path = Modulated(on(stock, builtin.modulated_norm) for stock in stocks), tmp_path / "sides.onnx"
    ls.export_onnx(model, torch.randn(1, 6, 4, 5), path, dynamic_shapes=({0: "batch"},))
    assert_same(path, model, torch.randn(3, 6, 4, 5))
