"""The kernels on CUDA tensors: `pytest -m gpu`.

Most bodies also run on the CPU for a few formulas, so that they are known to execute where there is no GPU.
"""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.backends import BY_DEVICE
from layerswap.builtin import FORMULAS
from layerswap.checks import cases
from layerswap.checks.samples import Sample
from tests.backends import agreement
from tests.backends.agreement import CELLS, CONVS, NORMS, TOLERANCE, assert_agrees

pytestmark = pytest.mark.filterwarnings("ignore:.*can get no gradient")

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
EXAMPLES = ["funnel", "l1_norm", "choice_lstm"]
# Tensor cores round h to 16 bits, which puts some gates on the other side of a jump than the reference.
JUMPING = ("choice_lstm", "hard_sigmoid_lstm", "slstm")

everywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])


def each(names, layouts=(False, True)):
    """All of `names` in all dtypes and layouts on CUDA, and the examples among them once on the CPU."""
    rows = [(name, torch.float32, False, "cpu") for name in names if name in EXAMPLES]
    rows += [(name, dtype, last, "cuda") for name in names for dtype in TOLERANCE for last in layouts]
    params = [
        pytest.param(*row, marks=GPU if row[-1] == "cuda" else (), id="-".join(map(str, row))) for row in rows
    ]
    return pytest.mark.parametrize(("name", "dtype", "channels_last", "device"), params)


@each(NORMS)
def test_norms(name, dtype, channels_last, device):
    common = {"dtype": dtype, "channels_last": channels_last, "device": device}
    agreement.check_norm(name, BY_DEVICE[device], shape=(37, 19, 5, 7), **common)
    agreement.check_norm(name, BY_DEVICE[device], shape=(4, 32, 8, 16), training=False, **common)


@each(CONVS)
def test_convolutions(name, dtype, channels_last, device):
    common = {"dtype": dtype, "channels_last": channels_last, "device": device}
    agreement.check_conv(name, BY_DEVICE[device], shape=(2, 19, 9, 11), **common)
    if device == "cuda":
        agreement.check_conv(name, "triton", shape=(2, 16, 16, 16), kernel=5, padding=2, stride=2, **common)


@each(CELLS, layouts=[False])
def test_cells(name, dtype, channels_last, device):
    if name in JUMPING and dtype.itemsize == 2:
        found = cases.Case("values", Sample(FORMULAS[name], (7, 19, 37), dtype), device)()
        assert (found["status"], found["backend"]) == ("ok", "triton"), found
        return
    common = {"dtype": dtype, "device": device}
    agreement.check_lstm(name, BY_DEVICE[device], **common)
    agreement.check_lstm(name, BY_DEVICE[device], lengths=[5, 3, 3, 1], reverse=True, **common)
    agreement.check_lstm(name, BY_DEVICE[device], training=False, **common)


@on_cuda
@pytest.mark.parametrize("channels_last", [False, True])
def test_images_large_enough_for_many_programs(device, channels_last):
    common = {"channels_last": channels_last, "device": device}
    agreement.check_norm("stock_batch_norm", "triton", shape=(32, 16, 56, 56), **common)
    for kernel in (3, 7):
        geometry = {"shape": (4, 32, 56, 56), "kernel": kernel, "padding": kernel // 2}
        agreement.check_conv("stock_depthwise_conv", "triton", **geometry, **common)


@on_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 64), (33, 128), (16, 768)])
def test_cells_whose_programs_wait_for_one_another(device, dtype, batch, hidden):
    agreement.check_lstm(
        "stock_lstm", "triton", steps=24, batch=batch, hidden=hidden, dtype=dtype, device=device
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.lstm = nn.LSTM(8, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(self.norm(self.conv(x)).tanh().mean(2).mT)[0]


def batch(device):
    return torch.randn(5, 8, 6, 9).to(device)


def step(model, x):
    """The output, the gradients and the buffers after one training step."""
    x = x.detach().requires_grad_()
    y = model(x)
    names, leaves = zip(("x", x), *model.named_parameters(), strict=True)
    grads = torch.autograd.grad(y.float().sin().sum(), leaves)
    return {"y": y.detach(), **dict(zip(names, grads, strict=True)), **dict(model.named_buffers())}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_agrees(actual[key], expected[key], torch.float32, key)


def backends_of(model):
    return {row.backend for row in ls.report(model)}


def twins(device):
    """A swapped model on `device`, and the same formulas in eager and in float64 on the CPU."""
    stock = Net()
    reference = ls.swap_layers(copy.deepcopy(stock), EXAMPLES, backend="eager").double()
    model = ls.swap_layers(stock, EXAMPLES, strict=True)
    model.load_state_dict(reference.state_dict())
    return model.to(device), reference


@everywhere
def test_a_model_swapped_with_stock_is_the_stock_model(device):
    model = Net()
    stock, x = copy.deepcopy(model).double(), batch("cpu")
    ls.swap_layers(model.to(device), "stock", strict=True)
    for training in (True, False):
        assert_same(step(model.train(training), x.to(device)), step(stock.train(training), x.double()))
    assert backends_of(model) == {BY_DEVICE[device]}


@on_cuda
@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_mobilenet_passes_verify(device, autocast, layout):
    model = pytest.importorskip("torchvision").models.mobilenet_v2().to(device, memory_format=layout)
    ls.swap_layers(model, ["funnel", "l1_norm"], strict=True)
    x = torch.randn(4, 3, 96, 96).to(device, memory_format=layout)
    with torch.autocast(device, autocast) if autocast else nullcontext():
        result = ls.verify(model, x)
    assert result.ok and {row.backend for row in result} == {BY_DEVICE[device]}, str(result)


@everywhere
def test_a_model_follows_its_moves_between_devices(device):
    model, reference = twins("cpu")
    last = f"cuda:{torch.cuda.device_count() - 1}" if device == "cuda" else device  # not the current one
    for place in (device, "cpu", last):
        x = batch("cpu")
        assert_same(step(model.to(place), x.to(place)), step(reference, x.double()))
        assert backends_of(model) == {BY_DEVICE[torch.device(place).type]}
    with pytest.raises(ls.PlacementError, match="same device"):
        model(batch("meta" if device == "cpu" else "cpu"))


@everywhere
def test_kernels_run_on_the_current_stream(device):
    streams = torch.get_device_module(device)
    (model, reference), x = twins(device), batch(device)
    assert_same(step(model, x), step(reference, x.cpu().double()))  # and all is compiled
    side, late = streams.Stream(), torch.full_like(x, torch.nan)
    busy = torch.zeros((4096, 4096) if device == "cuda" else (2, 2), device=device)
    streams.synchronize()
    with streams.stream(side):
        for _ in range(50):  # a kernel on any other stream would overtake this, and read NaN
            busy = busy @ busy
        found = step(model, late.copy_(x))
    streams.synchronize()
    assert_same(found, step(reference, x.cpu().double()))


class Replayed:
    """What a CUDA graph does, on the CPU: each replay writes its results to the same tensors."""

    def __init__(self, run):
        self.run, self.results = run, {}

    def replay(self):
        self.results.update(self.run())


def captured(run, device):
    """Warm `run` up once, and give its graph with the tensors that a replay fills."""
    if device == "cpu":
        run()
        return (graph := Replayed(run)), graph.results
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        return graph, run()


@everywhere
def test_a_training_step_replays_from_a_cuda_graph(device):
    (model, reference), x = twins(device), batch(device)
    graph, results = captured(lambda: step(model, x), device)
    step(reference, x.cpu().double())  # the warm-up moved the buffers; the capture did not
    for _ in range(3):
        x.copy_(batch(device))
        graph.replay()
        assert_same(results, step(reference, x.cpu().double()))
    assert backends_of(model) == {BY_DEVICE[device]}
