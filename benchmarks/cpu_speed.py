"""Time swapped layers on the CPU, as multiples of the stock layer: the tables of docs/performance.md.

python benchmarks/cpu_speed.py                   everything: about ten minutes
python benchmarks/cpu_speed.py l1_norm --quick   the rows that mention l1_norm, against the stock layer alone
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import plain
import steady  # noqa: F401
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.builtin import FORMULAS

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
# "unchanged" is the stock maths on our kernels, and "layerswap" the row's formula.
COLUMNS = ("unchanged", "layerswap", "eager", "torch.compile", "floor")


@dataclass
class Row:
    table: str
    formula: str
    size: str
    build: Callable  # gives the stock module and its input
    trains: bool = True
    rivals: bool = True


def image(layer, shape, layout):
    return layer().to(memory_format=layout), torch.randn(shape).contiguous(memory_format=layout)


def norm_rows():
    shapes = [(32, 64, 56, 56), (32, 128, 28, 28), (64, 256, 8, 8), (31, 67, 53, 55), (61, 250, 7, 9)]
    for name, layout in LAYOUTS.items():
        for shape in shapes:
            build = partial(image, partial(nn.BatchNorm2d, shape[1]), shape, layout)
            yield Row("norm", "l1_norm", f"{'×'.join(map(str, shape))}, {name}", build)


def conv_rows():
    cases = [(shape, kernel, 1) for kernel in (3, 7) for shape in ((16, 96, 56, 56), (15, 90, 53, 59))]
    for shape, stride in (((16, 576, 14, 14), 1), ((16, 960, 7, 7), 1), ((16, 96, 56, 56), 2)):
        cases += [(shape, kernel, stride) for kernel in (3, 5)]
    for name, layout in LAYOUTS.items():
        for shape, kernel, stride in cases:
            layer = partial(nn.Conv2d, shape[1], shape[1], kernel, stride, kernel // 2, groups=shape[1])
            size = f"{kernel}×{kernel}{' stride 2' * (stride == 2)}, {'×'.join(map(str, shape))}, {name}"
            yield Row("depthwise", "funnel", size, partial(image, layer, shape, layout))

    def causal():
        return nn.Conv1d(768, 768, 4, padding=3, groups=768), torch.randn(8, 768, 1024)

    yield Row("depthwise", "causal_conv_silu", "width 4, 8×768×1024", causal)


def sequence(steps, batch, hidden, packed=False):
    x = torch.randn(steps, batch, hidden)
    if packed:
        x = pack_padded_sequence(x, torch.randint(10, steps + 1, (batch,)), enforce_sorted=False)
    return nn.LSTM(hidden, hidden), x


def lstm_rows():
    sizes = [(200, 8, 64), (100, 32, 256), (35, 20, 640), (101, 31, 250)]
    for size in sizes:
        for formula in ("stock_lstm", "peephole", "zoneout", "choice_lstm", "layer_norm_lstm"):
            yield Row("lstm", formula, "T{} B{} H{}".format(*size), partial(sequence, *size))
    for steps, _, hidden in sizes:
        size, build = f"T{steps} B1 H{hidden}, inference", partial(sequence, steps, 1, hidden)
        yield Row("lstm", "stock_lstm", size, build, trains=False, rivals=False)
    packed = partial(sequence, 200, 32, 256, packed=True)
    yield Row("lstm", "stock_lstm", "B32 H256, packed, lengths 10 to 200", packed, rivals=False)


def step(forward, module, x, trains):
    """A forward, and a backward to the input and all parameters."""

    def output():
        y = forward(x)
        y = y[0] if isinstance(y, tuple) else y
        return y.data if isinstance(y, PackedSequence) else y

    if not trains:
        module.eval()
        return torch.no_grad()(output)
    leaves = [(x.data if isinstance(x, PackedSequence) else x).requires_grad_(), *module.parameters()]
    grad = torch.randn_like(output())
    return lambda: torch.autograd.grad(output(), leaves, grad, allow_unused=True)


def memory_floor(x, y):
    """One pass that reads and writes, and one that reads twice and writes."""
    return lambda: (torch.neg(y), torch.add(x, x) if y.shape != x.shape else torch.add(x, y))


def gemm_floor(layer, x):
    """The six matrix products alone."""
    w, u, rows = layer.weight_ih_l0.detach(), layer.weight_hh_l0.detach(), x.flatten(0, 1)
    gates = rows @ w.t()
    pairs = [(rows, w.t()), (rows, u.t()), (gates, w), (gates, u), (gates.t(), rows), (gates.t(), rows)]
    return lambda: [torch.mm(*pair).shape for pair in pairs]


def measure(row, seconds, quick):
    torch.manual_seed(0)
    stock, x = row.build()
    ours = ls.swap_layers(copy.deepcopy(stock), FORMULAS.get(row.formula, row.formula), backend="cpp")
    runs = {"stock": step(stock, stock, x, row.trains), "layerswap": step(ours, ours, x, row.trains)}
    if row.table in ("norm", "depthwise"):
        unchanged = ls.swap_layers(copy.deepcopy(stock), "stock", backend="cpp")
        runs["unchanged"] = step(unchanged, unchanged, x, row.trains)
    if row.rivals and not quick:
        torch.compiler.reset()
        maths = getattr(plain, row.formula)
        for name, fn in (("eager", maths), ("torch.compile", torch.compile(maths, dynamic=False))):
            runs[name] = step(plain.whole_layer(fn, ours), ours, x, True)
        data = x.detach()
        runs["floor"] = (
            gemm_floor(ours, data) if row.table == "lstm" else memory_floor(data, ours(data).detach())
        )
    return turns(runs, seconds=seconds * len(runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="keep the rows that mention all of these")
    parser.add_argument("--quick", action="store_true", help="leave out eager, torch.compile and the floor")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each row")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*can get no gradient")
    table = None
    for row in (*norm_rows(), *conv_rows(), *lstm_rows()):
        if not all(word in f"{row.table} {row.formula} {row.size}" for word in args.words):
            continue
        times = measure(row, args.seconds, args.quick)
        if row.table != table:
            table, columns = row.table, [name for name in COLUMNS if name in times]
            print(f"\n| Formula | Size | Stock, ms | {' | '.join(columns)} |")
            print("|---|---|" + "---:|" * (1 + len(columns)))
        cells = [ratio(times[name], times["stock"]) if name in times else "" for name in columns]
        line = [f"`{row.formula}`", row.size, f"{median(times['stock']) * 1e3:.3g}", *cells]
        print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
