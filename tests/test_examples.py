import copy
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import layerswap as ls
from examples import demo, digits, mamba, my_layers, unrolled
from examples.own_kernel import train as own_kernel
from layerswap import builtin
from tests import mock_gpu


@pytest.mark.parametrize(
    ("build", "formula"), [(digits.RowReader, builtin.peephole), (digits.small_cnn, builtin.l1_norm)]
)
def test_training_on_kernels_follows_the_eager_formula(build, formula):
    model = build()
    losses, accuracy, _ = digits.train(model, formula, "auto", epochs=3)
    assert losses == pytest.approx(digits.train(model, formula, "eager", epochs=3)[0], rel=0.02)
    assert losses[-1] < 0.6 * losses[0]
    assert accuracy > 0.6


@pytest.mark.full
def test_the_unrolled_cell_learns_as_its_loop_does():
    (looped, *_), (fused, *_) = unrolled.both(epochs=1).values()
    assert fused == pytest.approx(looped, rel=1e-3) and fused[0] < 2.25  # guessing gives ln 10


@pytest.mark.full
def test_a_mamba_recovers_from_a_change_of_its_recurrence(tmp_path):
    trained, changed, tuned, reloaded = mamba.main(tmp_path, steps=40)
    assert trained < 3.2 and changed != trained and tuned < changed  # guessing gives ln 256
    assert reloaded == pytest.approx(tuned)


def test_the_demos_tagger_learns_on_a_kernel(capsys):
    losses = demo.show("", demo.Tagger(), "stock", lambda: demo.sentences(50), steps=60, lr=1e-2, seconds=0)
    assert losses[0] > 2.2 and losses[-1] < 0.5  # guessing gives ln 10
    assert f"stock_lstm  {'triton' if demo.DEVICE == 'cuda' else 'cpp'}" in capsys.readouterr().out


def test_the_example_rules_give_the_built_in_maths():
    stock = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.BatchNorm1d(4), nn.LSTM(6, 5))
    built_in = ["funnel", "l1_norm", {"use": "choice_lstm", "with": {"straight_through": True}}]
    x, outputs = torch.randn(3, 4, 8), []
    for rules in (Path(my_layers.__file__).with_name("my_rules.yaml"), built_in):
        torch.manual_seed(0)
        outputs.append(ls.swap_layers(copy.deepcopy(stock), rules, backend="eager")(x))
    torch.testing.assert_close(*outputs)


def test_the_example_norm_is_the_stock_layer_when_switched_off():
    stock, x = nn.BatchNorm2d(4), torch.randn(3, 4, 5, 5)
    ours = ls.swap_layers(copy.deepcopy(stock), [{"use": my_layers.l1_norm, "with": {"l1": False}}])
    torch.testing.assert_close(
        (ours(x), ours.state_dict()), (stock(x), stock.state_dict() | {"formula_l1_norm": torch.tensor(0)})
    )


class PlainSnake(nn.Module):
    """What the hand-written layer should do, with autograd's gradients."""

    def __init__(self, module):
        super().__init__()
        self.conv, self.gain = module, nn.Parameter(torch.zeros(8, 1, 1))

    def forward(self, x):
        y = self.conv(x)
        return y + self.gain * (1 - torch.cos(4 * y)) / 2


@pytest.mark.gpu
def test_a_layer_on_its_own_kernel_is_swapped_in_trained_and_exported(tmp_path, without_tf32):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    with sys.modules["tests.mock_gpu.gpu"].watched() if mock_gpu.ACTIVE else nullcontext() as launches:
        model = own_kernel.main(tmp_path / "snake.onnx", "cuda", steps=4)
    assert launches is None or sum(launch.name == "snake_kernel" for launch in launches) >= 4

    torch.manual_seed(0)
    plain, (images, labels) = own_kernel.stock_model(), own_kernel.stripes(16, "cpu")
    plain[1] = PlainSnake(plain[1])
    own_kernel.train(ls.swap_layers(plain, "l1_norm", backend="eager"), images, labels, steps=4)
    assert plain[1].gain.abs().max() > 1e-3
    torch.testing.assert_close(model[1].gain.cpu(), plain[1].gain.flatten(), rtol=1e-3, atol=1e-6)
    assert [(row.formula, row.calls) for row in ls.report(model)] == [("SnakeConv2d", 4), ("l1_norm", 4)]

    expected = plain.eval()(images)
    torch.testing.assert_close(model(images.cuda()).cpu(), expected, rtol=1e-4, atol=1e-5)
    nodes = onnx.load(tmp_path / "snake.onnx").graph.node
    assert [node.op_type for node in nodes if node.domain == "own_kernel"] == ["SnakeConv2d"]
    session = runtime.InferenceSession(tmp_path / "snake.onnx", providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), expected, rtol=1e-4, atol=1e-5)
