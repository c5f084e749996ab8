import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import layerswap as ls
from layerswap.builtin import choice_lstm, funnel, l1_norm, stock_batch_norm, zoneout
from tests.checks.faults import one_value, plant

pytestmark = pytest.mark.filterwarnings("ignore:.*can get no gradient")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 6, 3, padding=1, groups=6)
        self.norm = nn.BatchNorm2d(6)
        self.lstm = nn.LSTM(6, 9, batch_first=True)
        self.state = None

    def forward(self, x):
        x = self.norm(self.conv(x.relu_())).relu_()
        y, self.state = self.lstm(nn.functional.dropout(x.mean(2).mT, 0.2, self.training))
        return y


@pytest.fixture
def model():
    return ls.swap_layers(Net(), [funnel, l1_norm, choice_lstm])


@pytest.fixture
def x():
    return torch.randn(4, 6, 7, 9)


def test_right_kernels_pass_with_a_row_for_each_layer(model, x):
    result = ls.verify(model, x)
    assert result.ok
    assert [(row.name, row.status, row.backend, row.calls) for row in result] == [
        (name, "ok", "cpp", 1) for name in ("conv", "norm", "lstm")
    ]
    assert all(0 < row.outputs < 1e-5 and 0 < row.gradients < 1e-5 for row in result)
    assert [row.buffers is not None for row in result] == [False, True, False]
    assert str(result).endswith("Passed: 3 ok.")


def test_the_model_the_input_and_the_generator_are_left_as_they_were(model, x):
    model.norm.eval()
    state, given, generator = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        assert ls.verify(model, {"x": x}, modes=("train", "eval")).ok
    torch.testing.assert_close((model.state_dict(), x), (state, given), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (model.training, model.norm.training, model.state) == (True, False, None)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert [(row.calls, row.backend) for row in ls.report(model)] == [(0, None)] * 3


@pytest.mark.parametrize(
    ("stage", "name", "layers", "note"),
    [
        ("forward", "y", "conv norm lstm", "wrong y"),
        ("inference", "y", "conv norm lstm", "wrong y"),
        ("forward", "c", "lstm", "wrong c"),
        ("forward", "running_var", "norm", "wrong running_var"),
        ("backward", "x", "conv norm lstm", "wrong gradient of x"),
        ("backward", "weight", "conv norm", "wrong gradient of weight"),
        ("backward", "weight_hh", "lstm", "wrong gradient of weight_hh"),
        ("backward", "h", "lstm", "wrong gradient of h"),
    ],
)
def test_one_value_that_is_off_by_a_thousandth_is_caught(model, x, monkeypatch, stage, name, layers, note):
    plant(monkeypatch, stage, name, one_value(1e-3))
    result = ls.verify(model, x)
    assert not result.ok
    assert {row.name: row.note for row in result if not row.ok} == dict.fromkeys(layers.split(), note)
    assert "MISMATCH: " + note in str(result)


def test_nan_from_a_kernel_is_caught_and_nan_from_the_formula_is_noted(x, monkeypatch):
    layer, holed = ls.swap_layers(nn.BatchNorm2d(6), l1_norm), x.clone()
    holed[0, 0, 0, 0] = math.nan
    (row,) = ls.verify(layer, holed)
    assert row.ok and "the formula itself gives NaN" in row.note
    plant(monkeypatch, "backward", "x", one_value(math.nan))
    (row,) = ls.verify(layer, x)
    assert (row.status, row.gradients) == ("mismatch", math.inf)


@pytest.mark.parametrize("fault", [None, "forward", "backward"])
def test_sixteen_bits_pass_and_their_faults_do_not(x, monkeypatch, fault):
    # Where a cell jumps, as choice_lstm does, the rounding of its h could explain such a fault.
    model = ls.swap_layers(Net(), [funnel, l1_norm, "peephole" if fault else choice_lstm])
    if fault:
        plant(monkeypatch, fault, "y" if fault == "forward" else "x", one_value(0.06))
    with torch.autocast("cpu", torch.bfloat16):
        result = ls.verify(model, x)
    assert [row.ok for row in result] == [not fault] * 3
    assert all(row.outputs > 1e-4 for row in result)  # so they did run in 16 bits


def test_values_that_rounding_puts_across_a_jump_pass_but_hide_no_fault(monkeypatch):
    layer, x = ls.swap_layers(nn.LSTM(6, 9), choice_lstm), torch.randn(3, 5, 6)
    with torch.no_grad():  # one unit's k is just above 0, but its sigmoid is exactly 0.5 in float32
        for parameter in layer.parameters():
            parameter[36] = 0
        layer.weight_ih_l0[36, :2] = torch.tensor([1, -1])
        x[..., :2] = torch.tensor([1, 1])
        layer.bias_ih_l0[36] = 1e-9
    (row,) = ls.verify(layer, x)
    assert row.ok and "rounding alone moves up to" in row.note
    plant(monkeypatch, "forward", "y", lambda y: y * 1.05)
    assert not ls.verify(layer, x).ok


def test_badly_conditioned_data_passes():
    layer = ls.swap_layers(nn.BatchNorm2d(6), l1_norm)
    assert ls.verify(layer, torch.randn(16, 6, 20, 20) + 1e4).ok


def test_noise_is_shared_and_packed_input_is_checked_in_both_directions():
    layer = ls.swap_layers(nn.LSTM(5, 7, bidirectional=True), zoneout)
    (row,) = ls.verify(layer, pack_sequence([torch.randn(length, 5) for length in (4, 2, 1)]))
    assert (row.status, row.calls) == ("ok", 2) and row.outputs < 1e-5


def test_the_distance_from_the_stock_maths(x):
    stock = nn.BatchNorm2d(6)
    layer = ls.swap_layers(nn.BatchNorm2d(6), l1_norm)
    expected = (layer(x) - stock(x)).norm() / stock(x).norm()
    assert ls.verify(layer, x)[0].from_stock == pytest.approx(expected.item(), rel=1e-3)
    assert all(row.from_stock < 1e-5 for row in ls.verify(ls.swap_layers(Net(), "stock"), x))

    stock, steps = nn.LSTM(6, 9), torch.randn(5, 2, 6)
    layer = ls.swap_layers(copy.deepcopy(stock), choice_lstm)
    expected = (layer(steps)[0] - stock(steps)[0]).norm() / stock(steps)[0].norm()
    assert ls.verify(layer, steps)[0].from_stock == pytest.approx(expected.item(), rel=1e-3)
    coupled = ls.swap_layers(stock, "coupled_lstm", backend="eager")
    assert [(row.status, row.ok, row.from_stock) for row in ls.verify(coupled, steps)] == [
        ("eager", True, None)
    ]


def test_layers_that_never_ran_or_were_lost_fail(x):
    model = Net()
    model.spare = nn.BatchNorm2d(6)
    ls.swap_layers(model, stock_batch_norm)
    with pytest.warns(ls.LayerSwapWarning):
        model.norm = nn.BatchNorm2d(6)
    result = ls.verify(model, x)
    assert not result.ok
    assert {row.name: row.status for row in result} == {"spare": "never ran", "norm": "lost"}


def test_a_compiled_model_is_checked_too(x):
    compiled = torch.compile(ls.swap_layers(nn.Sequential(nn.BatchNorm2d(6)), l1_norm), backend="eager")
    assert [row.status for row in ls.verify(compiled, x)] == ["ok"]


def test_unusable_arguments(model, x):
    with pytest.raises(ls.LayerSwapError, match="swap_layers before"):
        ls.verify(Net(), x)
    with pytest.raises(ls.LayerSwapError, match="'train' and 'eval'"):
        ls.verify(model, x, modes=["test"])


@pytest.mark.parametrize("seed", range(5))
def test_no_seed_of_the_users_gives_the_gradients_that_verify_draws(seed):
    """A norm's input gradient vanishes if the arriving one is the input itself, which leaves no check."""
    layer = ls.swap_layers(nn.BatchNorm2d(8), stock_batch_norm)
    torch.manual_seed(seed)
    (row,) = ls.verify(layer, torch.randn(4, 8, 5, 5))
    assert (row.status, row.note) == ("ok", None) and row.gradients < 2e-6


def test_a_tensor_that_is_mostly_excused_as_rounding_is_inconclusive():
    layer = ls.swap_layers(nn.BatchNorm2d(8), stock_batch_norm)
    # The spread is a few roundings of the mean, so any perturbation moves every result.
    result = ls.verify(layer, torch.randn(4, 8, 5, 5) + 1e6)
    assert [(row.status, row.ok) for row in result] == [("inconclusive", True)]  # no fault was found
    assert "INCONCLUSIVE: rounding alone moves" in str(result)
    assert str(result).endswith("INCONCLUSIVE: 1 inconclusive.")
