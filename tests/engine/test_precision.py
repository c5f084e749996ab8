"""How recurrences round: over long memories, and under each of torch's precision switches."""

import copy
import re
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.backends import triton as backend
from layerswap.engine.persistent import Persistent
from layerswap.engine.stepwise import Stepwise
from layerswap.engine.tiling import Tiling
from tests.backends import agreement
from tests.backends.agreement import assert_agrees, check_lstm
from tests.backends.triton.variants import kernels

gpu, full = pytest.mark.gpu, pytest.mark.full
STEPS = 256
# Half a unit in the last place, which is the most that one rounding to nearest moves a value.
UNIT = {"float32": 2**-24, "tf32": 2**-11, "float16": 2**-11, "bfloat16": 2**-8}
WAYS = {
    "cpp": None,
    "alone": Tiling("alone", 16, 16, held=True),
    "held": Tiling("cooperative", 16, 16, held=True, stage=0),
    "streamed": Tiling("cooperative", 16, 16, stage=0),
    "wide": Tiling("cooperative", 64, 32, stage=0),
    "stepwise": None,
}


def long_memories():
    in_ci = {("alone", "tf32"), ("streamed", "tf32")}
    for way in WAYS:
        for precision in UNIT:
            if (way, precision) != ("cpp", "tf32"):
                marks = [] if way == "cpp" else [gpu, *[full] * ((way, precision) not in in_ci)]
                yield pytest.param(way, precision, marks=marks)


@pytest.mark.parametrize(("way", "precision"), list(long_memories()))
def test_a_long_memory_neither_fades_nor_grows(way, precision, fp32_precision, monkeypatch):
    """A state that is only rotated keeps its length. Unbiased errors grow with the root of the steps, and
    one-sided ones, such as cutting off digits, with the steps themselves."""
    fp32_precision(rnn="tf32" if precision == "tf32" else "ieee")
    if way != "cpp":
        variant = (lambda call: Persistent(call, WAYS[way])) if WAYS[way] else Stepwise
        monkeypatch.setattr(backend, "kernel_for", variant)
    dtype, device = getattr(torch, precision, torch.float32), "cpu" if way == "cpp" else "cuda"
    stock = nn.RNN(16, 16, bias=False).to(dtype)
    # Weights that every precision holds exactly, and that mix all units.
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    stock.weight_hh_l0.data.copy_(signs[torch.randperm(16)] * torch.randn(16).sign() / 4)
    layer = ls.swap_layers(stock, ls.rnn(lambda gates, h, layer: gates[0]), strict=True).to(device)
    x, start = (
        torch.zeros(STEPS, 8, 16, dtype=dtype),
        torch.randn(1, 8, 16).to(device, dtype).requires_grad_(),
    )
    end = layer(x.to(device), start)[1]
    (gradient,) = torch.autograd.grad(end, start, start.detach())
    for rotated in (end, gradient):
        drift = rotated.double().norm() / start.double().norm() - 1
        assert abs(drift) < STEPS**0.5 * UNIT[precision] * (4 if precision == "float32" else 1)


@gpu
@pytest.mark.parametrize("way", ["alone", "streamed"])
def test_tf32_rounds_weights_to_nearest_and_keeps_nan(way, fp32_precision, monkeypatch):
    fp32_precision(rnn="tf32")
    monkeypatch.setattr(backend, "kernel_for", lambda call: Persistent(call, WAYS[way]))
    layer = ls.swap_layers(nn.RNN(16, 16, bias=False), ls.rnn(lambda gates, h, layer: gates[0]), strict=True)
    layer.weight_hh_l0.data.copy_(torch.eye(16) * (1 - 2**-13))
    layer.weight_hh_l0.data[15, 15] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    end = layer.cuda()(torch.zeros(1, 1, 16).cuda(), torch.ones(1, 1, 16).cuda())[1].flatten()
    assert end[:15].tolist() == [1.0] * 15 and end[15].isnan()


def switched(**values):
    stack = ExitStack()
    for name, value in values.items():
        stack.callback(setattr, torch.backends.cuda.matmul, name, getattr(torch.backends.cuda.matmul, name))
        setattr(torch.backends.cuda.matmul, name, value)
    return stack


@gpu
@pytest.mark.mock
@pytest.mark.parametrize(
    ("dtype", "switches"),
    [
        (torch.float16, {"allow_fp16_accumulation": True}),
        (torch.bfloat16, {"allow_bf16_reduced_precision_reduction": True}),
        *(
            pytest.param(dtype, {f"allow_{name}_reduced_precision_reduction": value}, marks=full)
            for dtype, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16"))
            for value in (True, False, (False, False))
        ),
    ],
    ids=str,
)
def test_no_switch_lets_products_sum_in_16_bits(dtype, switches):
    from tests.mock_gpu import gpu

    a, before = torch.ones(8, 8, dtype=dtype, device="cuda"), gpu.state.narrow_sums
    with switched(**switches):
        if True in switches.values():  # the mock sees what ATen makes of the switch
            torch.mm(a, a, out=torch.empty_like(a))
            assert gpu.state.narrow_sums == (before := before + 1)
        check_lstm("stock_gru", "triton", steps=2, dtype=dtype, device="cuda")
        check_lstm("stock_gru", "triton", single_step=True, dtype=dtype, device="cuda")
    assert gpu.state.narrow_sums == before


@gpu
@pytest.mark.mock
def test_each_layer_follows_the_tf32_switch_of_the_one_it_replaces(fp32_precision):
    from tests.mock_gpu import gpu

    layer, cell = (
        ls.swap_layers(make(8, 16).cuda(), "stock", backend="triton") for make in (nn.LSTM, nn.LSTMCell)
    )
    x = torch.randn(3, 2, 8, device="cuda", requires_grad=True)

    def products(module, x):
        """How the recurrence rounds, cuBLAS's products, and those for which it was told to use TF32."""
        for _ in range(2):
            before = gpu.state.tf32_products
            with gpu.watched() as launches:
                module(x)[0].sum().backward()
        dots = {
            re.search(r"inputPrecision = (\w+)|$", one.compiled("ttir").read_text())[1]
            for one in kernels(launches)
        }
        return dots, sum(launch.name == "cublas" for launch in launches), gpu.state.tf32_products - before

    for cudnn in ("tf32", "ieee"):
        for matmul in ("ieee", "tf32"):
            fp32_precision(rnn=cudnn, matmul=matmul)
            assert products(layer, x) == (({"tf32"}, 4, 4) if cudnn == "tf32" else ({"tf32x3"}, 4, 0))
            assert products(cell, x[0]) == ({None}, 5, 5 * (matmul == "tf32"))


@gpu
@pytest.mark.parametrize(("cudnn", "matmul"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_values_when_the_two_switches_differ(cudnn, matmul, fp32_precision, monkeypatch):
    fp32_precision(rnn=cudnn, matmul=matmul)
    precision = torch.float16 if cudnn == "tf32" else torch.float32  # TF32 has the digits of float16
    monkeypatch.setitem(agreement.TOLERANCE, torch.float32, agreement.TOLERANCE[precision])
    check_lstm("stock_lstm", "triton", projection=7, lengths=[3, 2, 1], device="cuda")


@gpu
@pytest.mark.mock
@pytest.mark.usefixtures("without_tf32")
def test_the_stock_maths_runs_on_the_stock_kernel_where_ours_loses():
    from tests.mock_gpu import device

    def ran(stock, where, rule="stock", training=True, **how):
        x = torch.randn(2, 3, 4)[0 if isinstance(stock, nn.LSTMCell) else ...]
        layer = ls.swap_layers(copy.deepcopy(stock), rule, strict=True, **how).to(device(where))
        y = layer.train(training)(x.to(device(where)))[0]
        y.sum().backward()
        assert_agrees(y, stock(x)[0], torch.float32)
        (row,) = ls.report(layer)
        assert ("PyTorch's own kernel is faster" in (row.reason or "")) == (row.backend == "stock")
        return row.backend, row.calls

    lstm, cell = nn.LSTM(4, 4, 2), nn.LSTMCell(4, 4)
    assert (ran(lstm, "T4"), ran(cell, "H100")) == (("stock", 2), ("stock", 1))
    named_alike = ls.lstm(ls.builtin.stock_lstm.fn)
    with mock.patch.object(nn.LSTM, "flatten_parameters") as flatten:
        assert ran(lstm, "H100") == ran(lstm, "T4", named_alike) == ("triton", 2)
        assert ran(lstm, "T4", backend="triton") == ("triton", 2)
        flatten.reset_mock()
        assert ran(lstm, "T4", training=False) == ("triton", 2)  # cuDNN would have no backward
        assert flatten.called
