"""Whole layers and models on CUDA tensors: `pytest -m gpu`, on a GPU or on the mock."""

import copy
import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerswap as ls
from layerswap.builtin import FORMULAS
from layerswap.checks import cases
from layerswap.checks.samples import Sample
from tests import mock_gpu
from tests.backends import agreement
from tests.backends.agreement import CELLS, CONVS, NORMS, TOLERANCE, assert_agrees

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("without_tf32"),
    pytest.mark.filterwarnings("ignore:.*can get no gradient"),
]
full = pytest.mark.full
layouts = pytest.mark.parametrize("channels_last", [False, True])
dtypes = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)

EXAMPLES = ["funnel", "l1_norm", "choice_lstm"]
# Tensor cores round h to 16 bits, which puts some gates on the other side of a jump than the reference.
JUMPING = ("choice_lstm", "hard_sigmoid_lstm", "slstm")


@full
@layouts
@dtypes
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, dtype, channels_last):
    common = {"dtype": dtype, "channels_last": channels_last, "device": "cuda"}
    agreement.check_norm(name, "triton", shape=(37, 19, 5, 7), **common)
    agreement.check_norm(name, "triton", shape=(4, 32, 8, 16), training=False, **common)


@full
@layouts
@dtypes
@pytest.mark.parametrize("name", CONVS)
def test_convolutions(name, dtype, channels_last):
    common = {"dtype": dtype, "channels_last": channels_last, "device": "cuda"}
    agreement.check_conv(name, "triton", shape=(2, 19, 9, 11), **common)
    agreement.check_conv(name, "triton", shape=(2, 16, 16, 16), kernel=5, padding=2, stride=2, **common)


@full
@dtypes
@pytest.mark.parametrize("name", CELLS)
def test_cells(name, dtype):
    if name in JUMPING and dtype.itemsize == 2:
        found = cases.Case("values", Sample(FORMULAS[name], (7, 19, 37), dtype), "cuda")()
        assert (found["status"], found["backend"]) == ("ok", "triton"), found
        return
    for how in ({}, {"lengths": [5, 3, 3, 1], "reverse": True}, {"training": False}, {"single_step": True}):
        agreement.check_lstm(name, "triton", dtype=dtype, device="cuda", **how)


@full
@layouts
def test_images_large_enough_for_many_programs(channels_last):
    common = {"channels_last": channels_last, "device": "cuda"}
    agreement.check_norm("stock_batch_norm", "triton", shape=(32, 16, 56, 56), **common)
    for kernel in (3, 7):
        geometry = {"shape": (4, 32, 56, 56), "kernel": kernel, "padding": kernel // 2}
        agreement.check_conv("stock_depthwise_conv", "triton", **geometry, **common)


@full
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 64), (33, 128), (16, 768)])
def test_cells_whose_programs_wait_for_one_another(dtype, batch, hidden):
    agreement.check_lstm(
        "stock_lstm", "triton", steps=6, batch=batch, hidden=hidden, dtype=dtype, device="cuda"
    )


def test_selftest(tmp_path):
    flags = [f"--only={name}" for name in EXAMPLES] + ["--quick", "--no-timing", "--jobs=1", "--device=cuda"]
    subprocess.run(
        [sys.executable, "-m", "layerswap", "selftest", *flags, f"--output={tmp_path / 'out'}"], check=True
    )
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert [(result["status"], result["backend"]) for result in results] == [("ok", "triton")] * 3


@full
def test_the_one_command_for_a_gpu(tmp_path):
    script, output = Path(__file__).parents[1] / "benchmarks" / "gpu.py", tmp_path / "out"
    flags = ["--small", "--only=choice_lstm", "--seconds=3000", f"--output={output}"]
    printed = subprocess.check_output([sys.executable, script, *flags], text=True)
    results = json.loads(output.read_text())
    assert list(results["done"]) == ["values", "models", "layers", "torch.compile"] and not results["failed"]
    assert (
        printed.count("| graph |") == printed.count("| eager |") == len(results["done"]["torch.compile"]) > 1
    )


def test_a_channels_last_model_is_captured_after_one_run():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    model, x = (one.to("cuda", memory_format=torch.channels_last) for one in (model, torch.randn(2, 3, 6, 6)))
    stock, graph = copy.deepcopy(model), torch.cuda.CUDAGraph()
    ls.swap_layers(model, "fast", strict=True)(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, stock(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.lstm = nn.LSTM(8, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(self.norm(self.conv(x)).tanh().mean(2).mT)[0]


def batch():
    return torch.randn(5, 8, 6, 4).cuda()


def step(model, x, call=None):
    """The output, the gradients and the buffers after one training step."""
    x = x.detach().to(next(model.parameters())).requires_grad_()
    y = (model if call is None else call)(x)
    names, leaves = zip(("x", x), *model.named_parameters(), strict=True)
    grads = torch.autograd.grad(y.sin().sum(), leaves)
    return {"y": y.detach(), **dict(zip(names, grads, strict=True)), **dict(model.named_buffers())}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_agrees(actual[key], expected[key], torch.float32, key)


def backends_of(model):
    return {row.backend for row in ls.report(model)}


def twins():
    """A swapped model on CUDA, and the same formulas in eager and in float64 on the CPU."""
    stock = Net()
    reference = ls.swap_layers(copy.deepcopy(stock), EXAMPLES, backend="eager").double()
    model = ls.swap_layers(stock, EXAMPLES, strict=True)
    model.load_state_dict(reference.state_dict())
    return model.cuda(), reference


def test_a_model_swapped_with_stock_is_the_stock_model():
    model, x = Net(), batch()
    stock = copy.deepcopy(model).double()
    ls.swap_layers(model.cuda(), "stock", strict=True)
    for training in (True, False):
        assert_same(step(model.train(training), x), step(stock.train(training), x))
    assert backends_of(model) == {"triton"}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.out = nn.Embedding(11, 12), nn.LSTM(12, 40, 2), nn.Linear(40, 11)

    def forward(self, tokens):
        return self.out(self.lstm(self.embed(tokens))[0][-1])


def pretrained_resnet():
    try:
        return pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")


def mobilenet():
    return pytest.importorskip("torchvision").models.mobilenet_v2(dropout=0.0)


# In float64, so that no ReLU falls on the other side of zero and the tolerance can be tight.
@pytest.mark.parametrize(
    ("build", "rule", "count"),
    [
        (pretrained_resnet, {"use": "l1_norm", "fold": True}, 20),
        (mobilenet, {"use": "central_difference"}, 17),
        (Tagger, {"use": "choice_lstm"}, 1),
    ],
)
@pytest.mark.sample(3)
def test_real_models_train_as_they_do_on_the_cpu(build, rule, count, unchecked):
    on_cpu = ls.swap_layers(build().double(), [rule], strict=True)
    models = {"cuda": copy.deepcopy(on_cpu).cuda(), "cpu": on_cpu}
    for _ in range(2):
        x = torch.randint(11, (5, 4)) if build is Tagger else torch.randn(4, 3, 64, 64, dtype=torch.float64)
        for device, model in models.items():
            model.zero_grad()
            F.cross_entropy(model(x.to(device)), torch.arange(4).to(device)).backward()
            torch.optim.SGD(model.parameters(), 1e-4, foreach=False).step()
    calls = 4 if build is Tagger else 2  # one for each of its two layers
    found = [(model.state_dict(), [p.grad for p in model.parameters()]) for model in models.values()]
    torch.testing.assert_close(*found, rtol=1e-6, atol=1e-7, check_device=False)
    assert [(row.backend, row.calls) for row in ls.report(models["cuda"])] == [("triton", calls)] * count
    assert any("+" in row.formula for row in ls.report(models["cuda"])) == ("fold" in rule)
    assert not unchecked()


@full
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_mobilenet_passes_verify(autocast, layout):
    model = ls.swap_layers(mobilenet().to("cuda", memory_format=layout), ["funnel", "l1_norm"], strict=True)
    with torch.autocast("cuda", autocast) if autocast else nullcontext():
        result = ls.verify(model, torch.randn(4, 3, 64, 64).to("cuda", memory_format=layout))
    assert result.ok and {row.backend for row in result} == {"triton"}, str(result)


@pytest.mark.full
def test_a_model_follows_its_moves_between_devices():
    model, reference = twins()
    for place in ("cuda", "cpu", f"cuda:{torch.cuda.device_count() - 1}"):  # the last is not the current one
        for x in (batch(), batch()):
            assert_same(step(model.to(place), x), step(reference, x))
        assert backends_of(model) == {"cpp" if place == "cpu" else "triton"}
    with pytest.raises(ls.PlacementError, match="same device"):
        model(batch().cpu())


def test_kernels_run_on_the_current_stream():
    (model, reference), x = twins(), batch()
    assert_same(step(model, x), step(reference, x))  # and all is compiled
    side, late = torch.cuda.Stream(), torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(side), watched() as launches:
        torch.cuda._sleep(10**8)  # a kernel on any other stream would overtake this, and read NaN
        found = step(model, late.copy_(x))
    torch.cuda.synchronize()
    assert_same(found, step(reference, x))
    assert all(launch.stream == side.cuda_stream for launch in launches if launch.files)


def watched():
    """The launches in a block, where the mock can list them."""
    return sys.modules["tests.mock_gpu.gpu"].watched() if mock_gpu.ACTIVE else nullcontext([])


def test_a_captured_step_replays_with_the_options_that_it_was_captured_with():
    (model, reference), x = twins(), batch()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model, x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        results = step(model, x)
    step(reference, x)  # the warm-up moved the buffers; the capture did not
    for _ in range(3):
        x.copy_(batch())
        graph.replay()
        assert_same(results, step(reference, x))
        model.norm.options["scale"] = 2.0
    assert {(row.backend, row.calls) for row in ls.report(model)} == {("triton", 2), ("triton", 8)}


@pytest.mark.parametrize("mode", ["reduce-overhead", pytest.param("max-autotune", marks=full)])
def test_a_compiled_model_is_one_cuda_graph_and_follows_its_options(mode, allow_rnn):
    torch.compiler.reset()
    model, reference = twins()
    compiled, counters = torch.compile(model, mode=mode, fullgraph=True), torch._dynamo.utils.counters
    counters.clear()
    for scale in (1.2533, 2.0, 1.2533):
        model.norm.options["scale"] = reference.norm.options["scale"] = scale
        for _ in range(4):
            x = batch()
            with watched() as launches:
                found = step(model, x, compiled)
            assert_same(found, step(reference, x))
        assert not any(launch.files for launch in launches)  # they were all replayed
    assert (
        not counters["inductor"]["cudagraph_skips"] and not counters["inductor"]["cudagraph_partitions"] > 2
    )
    assert backends_of(model) == {"triton"}
