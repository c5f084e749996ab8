import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls


def counted(layer, *inputs):
    """Forward, then backward. oneDNN's LSTM would hide the stock layer's products from the counter."""
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as counter:
        outputs = [y for y in tree_leaves(layer(*inputs)) if y is not None and y.requires_grad]
        forward = counter.get_total_flops()
        sum(y.sum() for y in outputs).backward()
    return forward, counter.get_total_flops() - forward


def packed(x):
    return (pack_padded_sequence(x, [5, 3, 2]),)


def with_state(x):
    return x, tuple(torch.randn(2, *x.shape[:-1], 8, requires_grad=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("learns", ["input", "weights", "both"])
@pytest.mark.parametrize(
    ("stock", "rules", "shape", "arguments"),
    [
        (nn.BatchNorm1d(4), "l1_norm", (3, 4), None),
        (nn.Conv1d(4, 4, 3, padding=2, dilation=2, groups=4), "stock", (4, 9), None),
        (nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=4), "dilation", (2, 4, 7, 8), None),
        (nn.LSTMCell(4, 8), "stock", (5, 4), None),
        (nn.LSTMCell(4, 8), "stock", (5, 4), with_state),
        (nn.LSTM(4, 8, 2, bidirectional=True, proj_size=3), "stock", (5, 3, 4), None),
        (nn.LSTM(4, 8, bidirectional=True), "stock", (5, 3, 4), packed),
    ],
)
def test_a_swapped_layer_counts_as_the_stock_one(stock, rules, shape, arguments, learns):
    stock = copy.deepcopy(stock).requires_grad_(learns != "input")
    swapped = ls.swap_layers(copy.deepcopy(stock), rules, backend="eager")
    x = torch.randn(shape, requires_grad=learns != "weights")
    wanted, found = (counted(layer, *(arguments(x) if arguments else [x])) for layer in (stock, swapped))
    assert found == wanted
    assert all(wanted) or isinstance(stock, nn.BatchNorm1d)


def test_the_counter_may_be_imported_later_and_is_not_imported_for_it():
    code = (
        "import sys, torch, layerswap.builtin\n"
        "assert 'torch.utils.flop_counter' not in sys.modules\n"
        "from torch.utils.flop_counter import FlopCounterMode\n"
        "assert torch.ops.layerswap.uncaptured_backward in FlopCounterMode().flop_registry"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
