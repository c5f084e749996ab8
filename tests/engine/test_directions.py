"""Both directions of a layer in one call, and in one launch where they fit."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from layerswap.backends.triton import load
from layerswap.builtin import choice_lstm, stock_rnn
from layerswap.checks.recording import first_call
from layerswap.engine import persistent
from layerswap.engine.stepwise import Stepwise
from layerswap.kinds.recurrent import layers
from tests.backends.agreement import assert_agrees
from tests.backends.triton.variants import kernels, offered, only, sampled
from tests.engine.test_compiled import barriers_in_the_loop
from tests.engine.test_triton import TILINGS, everything
from tests.mock_gpu import device

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.mock,
    pytest.mark.usefixtures("without_tf32"),
    pytest.mark.filterwarnings("ignore:.*can get no gradient"),
]
full = pytest.mark.full


@pytest.fixture
def gpu():
    from tests.mock_gpu import gpu

    return gpu


def twins(kind, *sizes, formula="stock_all", dtype=torch.float64, backend="auto", **settings):
    """A swapped layer on CUDA, and the stock one with its weights in float64 on the CPU."""
    layer = kind(*sizes, bidirectional=True, **settings).to(dtype)
    stock = copy.deepcopy(layer).double()
    return ls.swap_layers(layer.cuda(), formula, backend=backend, strict=True), stock


def results(layer, x, *start, lengths=None, call=None, **sides):
    """The outputs, then the gradients of all that learns."""
    like = next(layer.parameters())
    x, *start = (one.to(like).detach().requires_grad_(one.requires_grad) for one in (x, *start))
    sides = {name: one.to(like).detach().requires_grad_() for name, one in sides.items()}
    input = pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x
    torch.manual_seed(1)
    call = layer if call is None else call
    y, state = call(input, (start if start[1:] else start[0]) if start else None, **sides)
    found = [y.data if isinstance(y, PackedSequence) else y]
    found += [state] if torch.is_tensor(state) else [*state, *getattr(state, "extra", {}).values()]
    leaves = [one for one in (x, *start, *sides.values(), *layer.parameters()) if one.requires_grad]
    arriving = [torch.arange(one.numel()).sin().bfloat16().view(one.shape).to(one) for one in found]
    return [*found, *torch.autograd.grad(found, leaves, arriving, materialize_grads=True)]


def assert_same(actual, expected, dtype=torch.float64):
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_agrees(ours, theirs, dtype, f"result {at}")


def learning(*shape):
    return torch.randn(shape).bfloat16().double().requires_grad_()


def directions_of(launches):
    """How many each launch of a loop ran."""
    return [launch.grid[2] for launch in kernels(launches) if launch.name == "recur"]


@contextmanager
def paired(tiling):
    def choose(call):
        own = TILINGS[tiling]
        return persistent.Persistent(call, replace(own, paired=True)) if own else Stepwise(call)

    with only(choose):
        yield


@pytest.mark.parametrize("tiling", sampled(["alone", "held", "streamed", "wide", "stepwise"], []))
def test_the_whole_language_with_the_noise_of_two_calls(tiling, gpu):
    layer = nn.LSTM(3, 19, 2, bidirectional=True, proj_size=5, dropout=0.3).to("cuda", torch.float64)
    ls.swap_layers(layer, everything, backend="triton")
    for weight in layer.parameters():
        nn.init.uniform_(weight, -0.5, 0.5)
    x, given = learning(3, 3, 3), {"lengths": [1, 3, 2], "mask": torch.rand(3, 3)}
    with paired(tiling), gpu.watched() as launches:
        found = results(layer, x, **given)
    with mock.patch.object(layers, "_may_pair", lambda each: False), ls.runtime.forced("eager"):
        assert_same(found, results(layer, x, **given))
    assert directions_of(launches) == ([] if tiling == "stepwise" else [2] * 4)


@pytest.mark.parametrize(
    ("kind", "dtype", "tiling"),
    [
        (nn.GRU, torch.float16, "held"),
        pytest.param(nn.LSTM, torch.bfloat16, "alone", marks=full),
        pytest.param(nn.LSTM, torch.float32, "streamed", marks=full),
    ],
    ids=str,
)
def test_one_launch_each_way_gives_the_stock_layers_results(kind, dtype, tiling, gpu):
    layer, stock = twins(kind, 3, 19, dtype=dtype)
    given = [learning(3, 17, 3), *(learning(2, 17, 19) for _ in range(1 + (kind is nn.LSTM)))]
    with paired(tiling):
        for lengths in (None, None, [1, 3] * 8 + [2]):
            with gpu.watched() as launches:
                found = results(layer, *given, lengths=lengths)
            assert_same(found, results(stock, *given, lengths=lengths), dtype)
            assert directions_of(launches) == [2, 2]
        assert ls.report(layer)[0].calls == 6
        for one in (layer, stock):  # the other direction then needs no gradient at all
            for name, weight in one.named_parameters():
                weight.requires_grad_(name == "weight_hh_l0_reverse")
        assert_same(results(layer, given[0].detach()), results(stock, given[0].detach()), dtype)


@pytest.mark.parametrize(
    ("hidden", "batch", "names"),
    [
        (64, 16, ["alone-16x64-held-paired", "alone-16x64-held"]),
        (1056, 16, ["cooperative-16x16-held-paired", "cooperative-16x16-held"]),
        (1057, 16, ["cooperative-16x16-held", "cooperative-64x32-paired"]),
        (512, 256, ["cooperative-64x32-paired", "cooperative-64x32", "stepwise"]),
    ],
)
def test_directions_are_paired_where_both_fit_the_sms(hidden, batch, names):
    layer = ls.swap_layers(nn.RNN(4, hidden, bidirectional=True).to("cuda", torch.float16), stock_rnn)
    call = first_call(layer, torch.empty(2, batch, 4, device="cuda", dtype=torch.float16))
    assert [variant.name for variant in offered(call)][: len(names)] == names


@pytest.mark.full
@pytest.mark.parametrize("refused", ["forward", "backward"])
def test_a_refused_launch_gives_way_to_one_for_each_direction(refused, gpu):
    layer, stock = twins(nn.RNN, 3, 130, formula=ls.rnn(stock_rnn.fn), dtype=torch.float16)
    x, room = learning(2, 17, 3), 18  # one direction has 9 tiles of units and 2 of samples

    def call(*args):
        with gpu.setting(resident=room if refused == "forward" else 0):
            return layer(*args)

    with gpu.setting(resident=room), gpu.watched() as launches:
        for _ in range(2):
            assert_same(results(layer, x, call=call), results(stock, x), torch.float16)
    assert 2 in directions_of(launches)
    assert directions_of(launches)[-3:] == [1 if refused == "forward" else 2, 1, 1]
    assert (ls.report(layer)[0].backend, ls.report(layer)[0].calls) == ("triton", 4)


@full
def test_a_fault_in_the_second_direction_alone_never_serves_data(gpu, monkeypatch):
    template, right = load.template, "reverse ^= tl.program_id(2)"
    monkeypatch.setattr(load, "template", lambda path: template(path).replace(right, "pass"))
    layer, stock = twins(nn.RNN, 3, 5, formula=ls.rnn(stock_rnn.fn))
    x = learning(3, 2, 3)
    for _ in range(2):
        with gpu.watched() as launches:
            assert_same(results(layer, x), results(stock, x))
    assert directions_of(launches) == [1] * 4


@full
def test_verify_checks_the_paired_kernel_and_counts_each_direction(gpu):
    layer = ls.swap_layers(nn.LSTM(3, 5, 2, bidirectional=True).double(), "peephole", strict=True)
    x = learning(3, 2, 3)
    (on_cpu,) = ls.verify(layer, x)
    with gpu.watched() as launches:
        (row,) = ls.verify(layer.cuda(), x.cuda())
    assert (row.status, row.backend, row.calls, on_cpu.calls) == ("ok", "triton", 4, 4)
    assert row.from_stock == pytest.approx(on_cpu.from_stock, abs=1e-9)
    assert set(directions_of(launches)) == {2}


@full
def test_compiled_code_pairs_them_too_and_an_exported_graph_does_not(gpu, fp32_precision, allow_rnn):
    layer, stock = twins(nn.GRU, 3, 5)
    x, compiled = learning(3, 2, 3), torch.compile(layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        with gpu.watched() as launches:
            assert_same(results(layer, x, call=compiled), results(stock, x))
    assert directions_of(launches) == [2, 2] and ls.report(layer)[0].calls == 4
    fp32_precision(rnn="tf32", conv="tf32")  # torch.export reads the old switch, which must agree
    for strict in (False, True):
        graph = torch.export.export(layer, (x.detach().cuda(),), strict=strict).graph
        assert sum("layerswap.exported" in str(node.target) for node in graph.nodes) == 2


def test_eager_runs_and_the_ops_that_count_flops():
    layer, stock = twins(nn.LSTM, 3, 5, 2, proj_size=2, backend="eager")
    x, flops = learning(3, 2, 3), []
    assert_same(results(layer, x, lengths=[2, 3]), results(stock, x, lengths=[2, 3]))
    for one in (layer, stock):
        with FlopCounterMode(display=False) as counter:
            one(x.to(next(one.parameters())))[0].sum().backward()
        flops.append(counter.get_total_flops())
    assert_same([p.grad for p in layer.parameters()], [p.grad for p in stock.parameters()])
    assert flops[0] == flops[1] and ls.report(layer)[0].calls == 8


@full
def test_second_derivatives():
    layer, stock = twins(nn.GRU, 3, 5)
    x, found = learning(3, 2, 3), []
    for one, own in ((layer, x.cuda()), (stock, x)):
        (grad,) = torch.autograd.grad(one(own)[0].square().sum(), own, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), [*one.parameters()]))
    assert_same(*found)


@full
def test_a_grid_barrier_that_times_out_poisons_both(gpu, monkeypatch):
    monkeypatch.setattr(persistent, "MAX_SPINS", 2000)
    layer, _ = twins(nn.RNN, 2, 17)
    with paired("held"), gpu.setting(serialised=True):
        assert all(one.isnan().all() for one in layer(learning(2, 2, 2).cuda()))


@full
@pytest.mark.parametrize(
    ("batch", "hidden", "dtype", "name"),
    [
        (16, 768, torch.float16, "H100"),
        (64, 512, torch.float32, "A100"),
        (64, 128, torch.float16, "H100"),
        (16, 32, torch.float32, "MI300X"),
    ],
    ids=str,
)
def test_pairing_costs_no_barrier_and_no_spill(batch, hidden, dtype, name, gpu):
    found = []
    for both in (False, True):
        layer = ls.swap_layers(nn.LSTM(8, hidden, bidirectional=both), choice_lstm).to(device(name), dtype)
        x = torch.empty(3, batch, 8, dtype=dtype, device=device(name))
        with gpu.setting(executes=False), only(lambda call: offered(call)[0]), gpu.watched() as launches:
            layer(x)[0].sum().backward()
        found.append(kernels(launches))
    for single, launch in zip(*found, strict=True):
        assert launch.grid[2] == 2
        if name != "MI300X":
            assert barriers_in_the_loop(launch) <= barriers_in_the_loop(single) and not launch.spilled
            assert launch.machine_code.count(".128") >= single.machine_code.count(".128") > 0
