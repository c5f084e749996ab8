"""Plain `torch.onnx.export` of swapped layers."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import layerswap as ls
from layerswap import builtin
from tests.export.test_export import ranked
from tests.kinds.depthwise.test_onnx import OWN, Ranks
from tests.kinds.norm.test_onnx import chunked_range, every_op, flat
from tests.onnx.running import Beside, assert_same, run, swapped

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def export(model, x, path, way, axes=()):
    if way == "legacy":
        named = {"x": {axis: f"axis{axis}" for axis in axes}}
        torch.onnx.export(
            model, x, path, dynamo=False, input_names=["x"], dynamic_axes=named, opset_version=13
        )
    else:
        shapes = (dict.fromkeys(axes, Dim.DYNAMIC),)
        model = torch.export.export(model, (x,), dynamic_shapes=shapes) if way == "program" else model
        torch.onnx.export(model, (x,), path, dynamic_shapes=shapes, verbose=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


def odd():
    return nn.Conv2d(3, 6, (2, 3), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=3, bias=False)


def test_every_form_of_definition(path):
    norms = (builtin.l1_norm, builtin.norm_act, chunked_range, flat)
    layers = [swapped(nn.BatchNorm2d(3), formula) for formula in norms]
    for formula in (builtin.causal_conv_silu, builtin.binary_taps, builtin.erosion, *OWN[:2]):
        layers += [swapped(odd(), formula)]
    model = Beside(layers).eval()
    export(model, torch.randn(2, 3, 8, 9), path, "legacy", (0, 2, 3))
    for shape in ((1, 3, 5, 12), (7, 3, 6, 5)):
        assert_same(path, model, torch.randn(shape))


def test_one_and_three_dimensions(path):
    model = Ranks().eval()
    export(model, torch.randn(2, 2, 3, 4, 5), path, "legacy", (0, 2, 3, 4))
    assert_same(path, model, torch.randn(1, 2, 4, 5, 2))


def test_every_ir_op(path):
    model = Beside([swapped(nn.BatchNorm1d(2), every_op)]).eval()
    export(model, torch.randn(4, 2), path, "legacy", [0])
    assert_same(path, model, torch.arange(-2.5, 3, 0.25).view(-1, 2))


def test_dynamic_sizes_in_the_new_exporter(path):
    model = Beside([swapped(odd(), builtin.dilation), swapped(nn.BatchNorm2d(3), chunked_range)]).eval()
    export(model, torch.randn(2, 3, 8, 9), path, "module", (0, 2))
    for shape in ((1, 3, 5, 9), (7, 3, 6, 9)):
        assert_same(path, model, torch.randn(shape))


def test_an_exported_program(path):
    conv = swapped(nn.Conv2d(3, 3, 3, padding=1, groups=3), builtin.central_difference, theta=0.3)
    model = nn.Sequential(conv, swapped(nn.BatchNorm2d(3), builtin.l1_norm)).eval()
    export(model, torch.randn(2, 3, 4, 4), path, "program", [0])
    assert_same(path, model, torch.randn(3, 3, 4, 4))


def test_training_mode_uses_the_batch_and_moves_no_buffer(path):
    model, x = nn.Sequential(swapped(nn.BatchNorm1d(3), builtin.stock_batch_norm)), torch.randn(5, 3, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    export(model, torch.randn(2, 3, 4), path, "module", [0])
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    torch.testing.assert_close(
        run(path, x)[0], F.batch_norm(x, None, None, model[0].weight, model[0].bias, True)
    )


class Mixer(nn.Module):
    """Calls its convolution, and the stock function with its weights."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 3, 3, groups=3), nn.BatchNorm1d(3)

    def forward(self, x):
        return F.conv1d(self.norm(self.conv(x)), self.conv.weight, self.conv.bias, groups=3)


def test_functional_calls_get_the_formula_once(path):
    model = ls.swap_layers(Mixer(), ["funnel", "l1_norm"], backend="eager", strict=True).eval()
    export(model, torch.randn(2, 3, 9), path, "legacy", (0, 2))
    assert_same(path, model, torch.randn(3, 3, 12))


@pytest.mark.parametrize(
    ("way", "layer", "formula", "why"),
    [
        *((way, nn.LSTM(2, 2), builtin.peephole, "length") for way in ("legacy", "module")),
        ("legacy", nn.Conv1d(2, 2, 2, groups=2), ranked, "outside the kernels' language"),
        ("program", nn.BatchNorm1d(2), builtin.batch_renorm, "training mode"),
    ],
)
def test_what_could_be_wrong_is_refused(path, way, layer, formula, why):
    with pytest.raises(
        Exception, match=rf"cannot translate the formula {formula.name}; .*export_onnx.*{why}"
    ):
        export(Beside([swapped(layer, formula)]), torch.randn(3, 2, 2), path, way)
    assert not path.exists()
