"""A user's own ops and modules in an exported file."""

import copy
import json

import onnx
import onnxruntime
import onnxscript
import pytest
import torch
from onnxscript import opset20 as op
from torch import nn

import layerswap as ls
from layerswap import builtin
from tests.onnx.running import Beside, assert_same, swapped


@torch.library.custom_op("onnx_tests::swish", mutates_args=())
def swish(x: torch.Tensor, alpha: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / (1 + 2.718281828459045 ** (-alpha * x.numpy())))


swish.register_fake(lambda x, alpha: torch.empty_like(x))


def swish_in_onnx(x, alpha: float):
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.CastLike(alpha, x))))


TABLE = {torch.ops.onnx_tests.swish.default: swish_in_onnx}


class Kernel(nn.Module):
    def __init__(self, alpha=1.5):
        super().__init__()
        self.alpha = alpha

    def forward(self, x):
        return swish(x, self.alpha)


class Defined(Kernel):
    def onnx_definition(self, x):
        return x * torch.sigmoid(self.alpha * x)


class Swish(Defined):
    onnx_op = "acme::Swish"
    onnx_attributes = ("alpha",)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_a_formula_beside_an_op_that_needs_a_translation(path):
    model, x = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), Defined()), torch.randn(2, 3, 4, 4)
    ls.swap_layers(model, [{"match": {"type": "ReLU"}, "use": Kernel}, "l1_norm"], backend="eager")
    cure = r"onnx_tests::swish has no .*=\{torch.ops.onnx_tests.swish.default: .*onnx_definition"
    with pytest.raises(ls.ExportError, match=cure):
        ls.export_onnx(model, x, path)
    assert ls.export_onnx(model, x, path, custom_translation_table=TABLE).ops == {"l1_norm": 1}
    assert_same(path, model, torch.randn_like(x))


def test_a_translation_to_an_undefined_op_says_how_to_define_it(path):
    def undefined(x, alpha: float):
        return onnxscript.values.Opset("acme", 1).Swish(x)

    onnx.defs.register_schema(
        onnx.defs.OpSchema(
            "Swish",
            "acme",
            1,
            inputs=[onnx.defs.OpSchema.FormalParameter("x", "tensor(float)")],
            outputs=[onnx.defs.OpSchema.FormalParameter("y", "tensor(float)")],
        )
    )
    try:
        with pytest.raises(ls.ExportError, match="set onnx_op"):
            ls.export_onnx(
                Kernel(), torch.randn(2), path, custom_translation_table=dict.fromkeys(TABLE, undefined)
            )
    finally:
        onnx.defs.deregister_schema("Swish", 1, "acme")


class Block(nn.Module):
    """Has tensors, a formula, another such op, an op with a translation, and reads its input's sizes."""

    onnx_op = "acme.blocks::Block"

    def __init__(self):
        super().__init__()
        self.norm = swapped(nn.BatchNorm1d(3), builtin.l1_norm)
        self.inner, self.translated = Swish(0.5), Kernel()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, x, shift=None, *, scale=1.0):
        y = self.translated(self.inner(self.norm(x.relu_()))) + torch.arange(x.shape[2]) * scale
        y = y if shift is None else y + shift
        return {"y": y, "rest": (None, self.lstm(y.permute(2, 0, 1))[0], x)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.acts = nn.Sequential(nn.ReLU(), nn.ReLU(), nn.Tanh())
        self.block = Block()
        self.block.register_forward_hook(lambda module, args, out: out | {"y": out["y"] * 2})

    def forward(self, x):
        out = self.block(scale=0.25, shift=x[:, :, :1], x=self.acts(x).repeat(1, 1, 2))
        return out["y"], *out["rest"][1:]


def test_modules_become_ops_that_run_at_any_size(path):
    model = Net()
    rules = [
        {"match": {"type": "ReLU"}, "use": Swish},
        {"match": {"type": "Tanh"}, "use": lambda: Swish(3.0)},
    ]
    ls.swap_layers(model, rules)
    before = copy.deepcopy(model.state_dict())
    keywords = {"dynamic_shapes": {0: "batch", 2: "length"}, "custom_translation_table": TABLE}
    result = ls.export_onnx(model, torch.randn(1, 3, 4), path, **keywords)
    assert_same(path, model, torch.randn(5, 3, 7))
    assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    file = onnx.load(path)
    assert result.ops == {"acme::Swish": 3, "acme.blocks::Block": 1} and "acme::Swish " in str(result)
    nodes = [node for node in file.graph.node if node.op_type == "Swish"]
    assert [[(a.name, a.f) for a in node.attribute] for node in nodes] == [
        [("alpha", a)] for a in (1.5, 1.5, 3)
    ]
    assert nodes[0].overload == nodes[1].overload != nodes[2].overload
    (block,) = (function for function in file.functions if function.name == "Block")
    own = [name for name, _ in (*model.block.named_parameters(), *model.block.named_buffers())]
    own.remove("norm.formula_l1_norm")
    assert list(block.input) == ["x", "shift", *(f"self.{name}" for name in own)]
    assert {"l1_norm", "Swish", "LSTM"} <= {node.op_type for node in block.node}


def test_a_registered_kernel_takes_over(path):
    class QuickGelu(Swish):
        onnx_op = "com.microsoft::QuickGelu"  # ONNX Runtime has a kernel of this name

    model, x = Beside([QuickGelu(1.5), QuickGelu(0.5)]), torch.randn(4, 5)
    ls.export_onnx(model, x, path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # so nothing fuses
    options.enable_profiling, options.profile_file_prefix = True, str(path)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    found = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close([torch.tensor(y) for y in found], model(x))
    with open(session.end_profiling()) as profile:
        ran = [event["args"]["op_name"] for event in json.load(profile) if event["cat"] == "Node"]
    assert ran == ["QuickGelu"] * 2


@pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")
def test_like_modules_share_a_definition_with_constants_and_noise(path):
    class Odd(nn.Module):
        onnx_op = "acme::Odd"

        def forward(self, x):
            return x, (x * 3 + 5) / 7 - 0.5 + torch.rand_like(x), torch.tensor([1.0, 2.0])

    assert ls.export_onnx(Beside([Odd(), Odd(), Odd()]), torch.randn(3), path).ops == {"acme::Odd": 3}
    assert len(onnx.load(path).functions) == 1


def test_a_setting_that_a_kernel_cannot_see_gets_a_warning_and_inline_leaves_standard_ops(path):
    class Hidden(Swish):
        onnx_attributes = ()

    with pytest.warns(ls.LayerSwapWarning, match="Hidden.onnx_attributes"):
        result = ls.export_onnx(Beside([Hidden(1.0), Hidden(2.0)]), torch.randn(3), path, inline=True)
    file = onnx.load(path)
    assert not result.ops and not file.functions and {node.domain for node in file.graph.node} == {""}


def test_the_definition_is_checked_against_the_kernel(path):
    class Wrong(Defined):
        def onnx_definition(self, x):
            return x * torch.sigmoid(x)

    with pytest.raises(ls.ExportError, match=r"differs from PyTorch's .* onnx_definition"):
        ls.export_onnx(Wrong(), torch.randn(3), path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("onnx_op", "Swish", "domain of your own"),
        ("onnx_op", "layerswap::Swish", "domain of your own"),
        ("onnx_attributes", ["beta"], "names 'beta'"),
        ("alpha", torch.tensor(1.0), "it is a Tensor"),
        ("onnx_definition", "plain", "must be a method"),
    ],
)
def test_bad_declarations(path, name, value, message):
    model = nn.Sequential(Swish(), Swish())
    setattr(model[1], name, value)
    with pytest.raises(ls.ExportError, match=message):
        ls.export_onnx(model, torch.randn(3), path)
    assert "forward" not in vars(model[0])
