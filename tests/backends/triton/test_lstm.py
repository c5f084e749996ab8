import contextlib
import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import layerswap as ls
from layerswap.backends import triton as backend
from layerswap.backends.triton import lstm
from layerswap.backends.triton.launch import Limits
from layerswap.backends.triton.lstm_tiling import Sizes, Tiling, tilings
from tests.backends.agreement import CELLS, assert_agrees, check_lstm

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="looks into Triton's interpreter")

# Those that `tilings` can offer, with the smallest chunks so that small layers take several.
TILINGS = [
    Tiling("alone", 16, 64, held=True, stage=0),
    Tiling("cooperative", 16, 16, held=True, stage=0),
    Tiling("cooperative", 16, 16, stage=0),
    Tiling("cooperative", 16, 16, warps=4, stage=0),
    Tiling("cooperative", 64, 32, stage=0),
    Tiling("stepwise", 32, 32, stage=0),
]
ALONE, HELD, STREAMED, _, _, STEPWISE = TILINGS
each_tiling = pytest.mark.parametrize("tiling", TILINGS, ids=lambda t: f"{t.name}-{t.warps}")


@pytest.fixture
def use(monkeypatch, device):
    """Makes one tiling serve every call, with its programs running at once."""
    with contextlib.ExitStack() as stack:

        def use(tiling, processors=3, together=True):
            monkeypatch.setattr(backend, "kernel_for", lambda call: lstm.Recurrence(call, tiling))
            if device == "cpu":
                from tests.backends.triton.together import programs_together

                monkeypatch.setattr(lstm, "_limits", lambda x: Limits(processors, 101_376, 0))
                if together and tiling.mode == "cooperative":
                    stack.enter_context(programs_together())

        yield use


@ls.lstm(
    gates=3,
    params={"gain": ls.Param(2, init=1.0), "idle": ls.Param()},
    states={"n": 1.0},
    noise={"step": ls.Noise("normal"), "once": ls.Noise(per="sequence")},
    inputs={"mask": 1.0},
)
def everything(gates, state, layer, *, rate=0.3):
    i, f, g = layer.from_input * layer.gain[0] + layer.from_hidden.tanh() + layer.bias
    c = f.softmax(0) * state[1] + (i + rate * layer.step).sigmoid() * (g - g.amax()).exp() * layer.once
    layer.output(c - c.amin() + layer.gain[1] * layer.mask)
    return c.tanh() / state[2].square().mean().sqrt(), c, state[2] + layer.mask * g.sigmoid()


@ls.lstm(gates=2, states={"n": 0.0})
def forgetful(gates, state, layer):
    """One gate and every old state get no gradient, and two new states are the same for all units."""
    return gates[0].tanh(), torch.ones_like(gates[0]), gates[0].mean().expand_as(gates[0])


@pytest.mark.parametrize("name", CELLS)
def test_every_built_in_cell(name, device):
    check_lstm(name, "triton", steps=3, device=device)


@pytest.mark.full
@each_tiling
@pytest.mark.parametrize("name", CELLS)
def test_every_built_in_cell_on_every_tiling(name, tiling, use, device):
    use(tiling)
    check_lstm(name, "triton", hidden=35, lengths=[3, 2, 1], reverse=True, device=device)


@each_tiling
def test_every_tiling(tiling, use, device):
    use(tiling)
    check_lstm("peephole", "triton", hidden=35, lengths=[3, 2, 1], device=device)


@pytest.mark.parametrize("tiling", [ALONE, HELD, STEPWISE], ids=lambda tiling: tiling.name)
def test_the_whole_language_packed_reversed_and_projected(tiling, use, device):
    use(tiling)
    shape = {"hidden": 35, "lengths": [3, 1], "reverse": True, "projection": 17}
    check_lstm(everything, "triton", **shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize("processors", [1, 4])
def test_more_tiles_than_programs(processors, use, device):
    use(STREAMED, processors)
    check_lstm("zoneout", "triton", hidden=17, lengths=[2] * 17 + [1] * 16, device=device)


def test_held_weights_in_several_chunks(use, device):
    use(HELD)
    check_lstm("stock_lstm", "triton", steps=2, hidden=33, projection=130, device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(dtype, device):
    check_lstm("slstm", "triton", steps=3, dtype=dtype, reverse=True, device=device)


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        (forgetful, {}),
        ("stock_lstm", {"bias": False, "hidden": 1, "batch": 1, "steps": 1}),
        ("episode_reset", {"bias": False, "projection": 3, "lengths": [3, 3, 1]}),
        ("variational_dropout", {"training": False}),
        ("choice_lstm", {"options": {"straight_through": True}}),
    ],
)
def test_edges(formula, settings, device):
    check_lstm(formula, "triton", **{"steps": 2, **settings}, device=device)


def test_a_swapped_layer_equals_the_stock_one(device):
    stock = nn.LSTM(3, 6, num_layers=2, bidirectional=True, proj_size=4).to(device, torch.float64)
    swapped = nn.LSTM(3, 6, num_layers=2, bidirectional=True, proj_size=4).to(device, torch.float64)
    swapped.load_state_dict(stock.state_dict())
    ls.swap_layers(swapped, "stock", backend="triton")
    x = pack_sequence([torch.randn(n, 3).to(device, torch.float64) for n in (1, 3, 2)], enforce_sorted=False)
    results = []
    for layer in (swapped, stock):
        y, (h, c) = layer(x)
        (y.data.sum() + h.square().sum() + c.sum()).backward()
        results.append([y.data, h, c, *(weight.grad for weight in layer.parameters())])
    for actual, expected in zip(*results, strict=True):
        assert_agrees(actual, expected, torch.float64)


def test_autocast_does_not_reach_the_products(device):
    with torch.autocast(device, torch.bfloat16):
        check_lstm(forgetful, "triton", steps=2, projection=5, device=device)


@interpreted
@pytest.mark.parametrize("tiling", [ALONE, HELD], ids=lambda tiling: tiling.name)
def test_one_launch_each_way_at_any_length(tiling, use, launches):
    use(tiling)
    check_lstm("stock_lstm", "triton", steps=5)
    assert [launch.name for launch in launches] == ["lstm_forward", "lstm_backward"]


@interpreted
@pytest.mark.parametrize("projection", [0, 5])
@pytest.mark.parametrize("lost", ["forward", "backward"])
def test_a_meeting_that_times_out_poisons_every_result(lost, projection, use, monkeypatch):
    from tests.backends.triton.together import programs_together

    # Programs that run one after another never meet. The cell hides the NaN of unwritten memory.
    @ls.lstm(gates=1, params={"shift": ls.Param()})
    def cell(gates, state, layer):
        c = torch.where(gates[0] == gates[0], gates[0], 0.0) + state[1] + layer.shift
        return c.tanh(), c

    use(HELD, together=False)
    monkeypatch.setattr(lstm, "PATIENCE", 3 if lost == "forward" else 20)
    layer = ls.swap_layers(nn.LSTM(2, 17, proj_size=projection), cell, backend="triton")
    with programs_together() if lost == "backward" else contextlib.nullcontext():
        y, (h, c) = layer(x := torch.randn(2, 2, 2, requires_grad=True))
    results = [y, h, c]
    if lost == "backward":
        assert all(result.isfinite().all() for result in results)
        results = torch.autograd.grad(y.sum() + c.sum(), [x, *layer.parameters()])
    assert all(result.isnan().all() for result in results)


def test_the_tf32_switch_chooses_another_kernel(device, monkeypatch):
    layer, x = (
        ls.swap_layers(nn.LSTM(2, 5).to(device), "stock", backend="triton"),
        torch.ones(1, 2).to(device),
    )
    chosen, choose = [], backend.kernel_for
    monkeypatch.setattr(backend, "kernel_for", lambda call: chosen.append(choose(call)) or chosen[-1])
    layer(x)
    torch.set_float32_matmul_precision("high")
    try:
        layer(x)
        layer(x.expand(3, 7, 2))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [kernel.precision for kernel in chosen] == ["tf32x3", "tf32", "tf32"]
    assert chosen[2] is chosen[1]  # neither the length nor the batch size matters


@pytest.mark.parametrize("hidden", [1, 16, 100, 128, 768, 2048, 5000])
@pytest.mark.parametrize("limits", [Limits(132, 232_448, 90), Limits(20, 101_376, 86)])
def test_every_size_has_a_single_launch_first_and_a_last_resort(hidden, limits):
    for item in (2, 4, 8):
        offered = tilings(Sizes(hidden, hidden, 4, item), False, limits)
        assert offered[0].mode != "stepwise" and offered[-1].mode == "stepwise"
        assert len({tiling.name for tiling in offered}) == len(offered)
        for tiling in offered:
            programs = {"alone": 1, "cooperative": limits.processors}.get(tiling.mode)
            assert not tiling.held or math.ceil(hidden / tiling.units) <= programs
