import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import layerswap as ls
from layerswap.backends import triton as backend
from layerswap.backends.triton.launch import Limits, limits
from layerswap.checks.recording import first_call
from layerswap.engine import persistent
from layerswap.engine.stepwise import Stepwise
from layerswap.engine.tiling import Tiling, tilings
from tests.backends.agreement import CELLS, assert_agrees, check_lstm
from tests.backends.triton.variants import each_variant, kernels, sampled
from tests.mock_gpu import device

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("without_tf32")]

# Those that `tilings` can offer, with the smallest chunks so that small layers take several.
TILINGS = {
    "alone": Tiling("alone", 16, 64, held=True, stage=0),
    "held": Tiling("cooperative", 16, 16, held=True, stage=0),
    "streamed": Tiling("cooperative", 16, 16, stage=0),
    "four warps": Tiling("cooperative", 16, 16, warps=4, stage=0),
    "held, little room": Tiling("cooperative", 16, 16, held=True, stage=0, spare=16 * 1024),
    "wide": Tiling("cooperative", 64, 32, stage=0),
    "stepwise": None,
}


@pytest.fixture
def use(monkeypatch):
    """Makes one tiling serve every call."""

    def use(name, sms=3):
        tiling = TILINGS[name]
        monkeypatch.setattr(
            backend,
            "kernel_for",
            lambda call: persistent.Persistent(call, tiling) if tiling else Stepwise(call),
        )
        monkeypatch.setattr(persistent, "limits", lambda x: limits(x)._replace(sms=sms))

    return use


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


@pytest.mark.parametrize("name", sampled(CELLS, ["layer_norm_lstm"]))
def test_every_built_in_cell(name):
    check_lstm(name, "triton", steps=3, device="cuda")
    check_lstm(name, "triton", single_step=True, device="cuda")


@pytest.mark.parametrize("single_step", [False, True])
@pytest.mark.parametrize("used", [["y"], ["h"], ["c", "n"]], ids=str)
@pytest.mark.sample(6)
def test_outputs_that_get_no_gradient(used, single_step):
    check_lstm(everything, "triton", used=used, single_step=single_step, dtype=torch.float64, device="cuda")


@pytest.mark.full
@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", CELLS)
def test_every_built_in_cell_on_every_tiling(name, tiling, use):
    use(tiling)
    check_lstm(name, "triton", hidden=35, lengths=[3, 2, 1], reverse=True, device="cuda")


@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling(tiling, use):
    use(tiling)
    check_lstm("peephole", "triton", hidden=35, lengths=[3, 2, 1], device="cuda")


@pytest.mark.parametrize("tiling", sampled(["alone", "held", "stepwise"], ["held", "stepwise"]))
@pytest.mark.sample(2)
def test_the_whole_language_packed_reversed_and_projected(tiling, use):
    use(tiling)
    shape = {"hidden": 35, "lengths": [3, 1], "reverse": True, "projection": 17}
    check_lstm(everything, "triton", **shape, dtype=torch.float64, device="cuda")


@pytest.mark.parametrize("sms", [1, 4])
def test_more_tiles_than_programs(sms, use):
    use("streamed", sms)
    check_lstm("zoneout", "triton", hidden=17, lengths=[2] * 17 + [1] * 16, device="cuda")


def test_held_weights_in_several_chunks(use):
    use("held", sms=9)
    check_lstm("stock_lstm", "triton", steps=2, hidden=33, projection=130, device="cuda")


@pytest.mark.parametrize("dtype", sampled([torch.float16, torch.bfloat16, torch.float64], [torch.bfloat16]))
def test_dtypes(dtype):
    check_lstm("slstm", "triton", steps=3, dtype=dtype, reverse=True, device="cuda")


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
@pytest.mark.sample(2)
def test_edges(formula, settings):
    check_lstm(formula, "triton", **{"steps": 2, **settings}, device="cuda")


def test_a_swapped_layer_equals_the_stock_one():
    stock = nn.LSTM(3, 6, num_layers=2, bidirectional=True, proj_size=4).to("cuda", torch.float64)
    swapped = nn.LSTM(3, 6, num_layers=2, bidirectional=True, proj_size=4).to("cuda", torch.float64)
    swapped.load_state_dict(stock.state_dict())
    ls.swap_layers(swapped, "stock", backend="triton")
    x = pack_sequence([torch.randn(n, 3).to("cuda", torch.float64) for n in (1, 3, 2)], enforce_sorted=False)
    results = []
    for layer in (swapped, stock):
        y, (h, c) = layer(x)
        (y.data.sum() + h.square().sum() + c.sum()).backward()
        results.append([y.data, h, c, *(weight.grad for weight in layer.parameters())])
    for actual, expected in zip(*results, strict=True):
        assert_agrees(actual, expected, torch.float64)


def test_autocast_does_not_reach_the_products():
    with torch.autocast("cuda", torch.bfloat16):
        check_lstm(forgetful, "triton", steps=2, projection=5, device="cuda")


@pytest.mark.mock
@pytest.mark.parametrize("lost", ["forward", "backward"])
def test_a_grid_barrier_that_times_out_raises_before_any_result_is_read(lost, use, monkeypatch):
    from tests.mock_gpu import gpu

    use("held")
    monkeypatch.setattr(persistent, "MAX_SPINS", 2000)
    layer = ls.swap_layers(nn.LSTM(2, 17).cuda(), "coupled_lstm", backend="triton")
    x = torch.randn(2, 2, 2, device="cuda", requires_grad=True)
    y = layer(x)[0]
    assert y.isfinite().all()
    # Programs that run one after another never pass it.
    with (
        gpu.setting(serialised=True, asserted=False),
        pytest.raises(RuntimeError, match="device-side assert"),
    ):
        (layer(x)[0] if lost == "forward" else torch.autograd.grad(y, x, y)[0]).cpu()


@pytest.mark.mock
@pytest.mark.parametrize(("dtype", "hidden"), [(torch.float16, 35), (torch.float32, 140)], ids=str)
@pytest.mark.sample(2)
def test_every_variant_without_tensor_cores(dtype, hidden):
    how = {"hidden": hidden, "lengths": [3, 2, 1], "dtype": dtype, "device": device("T4")}
    assert each_variant(check_lstm, "peephole", "triton", **how) == [
        "cooperative-16x16",
        "cooperative-32x32",
        "stepwise",
    ]


@pytest.mark.mock
@pytest.mark.parametrize("refused", ["forward", "backward"])
def test_a_refused_cooperative_launch_gives_way_to_a_variant_that_fits(refused):
    from tests.mock_gpu import gpu

    stock, x = nn.LSTM(3, 130).double(), torch.randn(2, 70, 3, dtype=torch.float64)
    layer = ls.swap_layers(nn.LSTM(3, 130).double(), ls.lstm(ls.builtin.stock_lstm.fn), strict=True)
    layer.load_state_dict(stock.state_dict())
    layer.cuda()(x[:, :2].cuda())  # the first-use check's grid is smaller than this batch's
    with gpu.setting(resident=4 if refused == "forward" else 1000), gpu.watched() as launches:
        y = layer(x.cuda())[0]
        with gpu.setting(resident=4):
            y.sum().backward()
    stock(x)[0].sum().backward()
    assert kernels(launches)[-1].name == "step" and ls.report(layer)[0].backend == "triton"
    for ours, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        assert_agrees(ours.grad, theirs.grad, torch.float64)


@pytest.mark.parametrize("hidden", [1, 16, 100, 128, 768, 2048, 5000])
@pytest.mark.parametrize("gpu", [Limits(132, 232_448, 90), Limits(20, 101_376, 86), Limits(40, 65_536, 75)])
def test_every_size_has_a_single_launch(hidden, gpu):
    with torch.device("meta"):
        call = first_call(ls.swap_layers(nn.LSTM(4, hidden), "stock"), torch.empty(2, 3, 4))
    for item in (2, 4, 8):
        offered = tilings(persistent.loops_of(call.program.kind.recurrence(call)), item, gpu)
        assert len({tiling.name for tiling in offered}) == len(offered) > 0
        for tiling in offered:
            assert not tiling.held or math.ceil(hidden / tiling.units) <= (
                gpu.sms if tiling.cooperative else 1
            )
