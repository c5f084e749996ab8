import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import layerswap as ls
from layerswap.builtin import FORMULAS
from tests.backends.agreement import CELLS, check_lstm


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.sample(3)
def test_every_built_in(name):
    check_lstm(name, "cpp")
    check_lstm(name, "cpp", steps=1)
    check_lstm(name, "cpp", single_step=True)
    check_lstm(name, "cpp", single_step=True, batch=40, hidden=150, used=["h"])
    check_lstm(name, "cpp", used=["c" if FORMULAS[name].kind == "lstm" else "y"])
    check_lstm(
        name, "cpp", hidden=33, lengths=[30, 30, 21, 9, 9, 2, 1], reverse=True
    )  # threads split samples
    check_lstm(name, "cpp", hidden=150, features=17, lengths=[5, 4, 4, 2, 1])  # threads split weights


@pytest.mark.parametrize("name", ["zoneout", "recurrent_dropout", "variational_dropout"])
def test_noisy_cells_in_eval(name):
    check_lstm(name, "cpp", training=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(dtype):
    check_lstm("peephole", "cpp", steps=6, hidden=21, features=18, dtype=dtype)
    check_lstm("zoneout", "cpp", single_step=True, dtype=dtype)


@pytest.mark.parametrize(("steps", "batch", "hidden"), [(3, 1, 1), (2, 14, 64), (9, 1, 300), (25, 13, 70)])
def test_sizes(steps, batch, hidden):
    check_lstm("stock_lstm", "cpp", steps=steps, batch=batch, hidden=hidden, features=hidden + 1)


@pytest.mark.parametrize("name", ["stock_lstm", "layer_norm_lstm"])
def test_projection(name):
    check_lstm(name, "cpp", projection=7, bias=False, steps=1)
    check_lstm(name, "cpp", projection=7, bias=False, lengths=[9, 6, 2], reverse=True)
    check_lstm(name, "cpp", projection=90, hidden=200, bias=False, steps=6)


def test_batch_sizes_that_do_not_fit_never_reach_the_kernel():
    layer = ls.swap_layers(nn.LSTM(3, 4), "stock", backend="cpp")
    with pytest.raises((ls.LayerSwapError, RuntimeError), match="batch_sizes"):
        layer(PackedSequence(torch.randn(4, 3), torch.tensor([3, 2, 2])))


def test_the_backward_finds_the_largest_unit_of_a_16_bit_h():
    @ls.lstm(gates=("g",))
    def largest(gates, state, layer):
        return torch.tanh(gates[0] + state[0].amax()), state[1]

    torch.manual_seed(0)
    check_lstm(largest, "cpp", hidden=9, dtype=torch.float16)
