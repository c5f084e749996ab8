"""Time swapped layers on the CPU, as multiples of the stock layer: the tables of docs/performance.md.

python benchmarks/cpu_speed.py                   everything: about ten minutes
python benchmarks/cpu_speed.py l1_norm --quick   the rows that mention l1_norm, against the stock layer alone
"""

import argparse
import copy
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import plain
import steady  # noqa: F401
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.builtin import FORMULAS
from layerswap.checks.plain import whole_layer

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
OURS = ("unchanged", "layerswap")  # the stock maths on our kernels, and the row's formula
COLUMNS = (*OURS, "eager", "torch.compile", "floor")


@dataclass
class Row:
    table: str
    formula: str
    size: str
    target: float
    build: Callable  # gives the stock module and its input
    trains: bool = True
    rivals: bool = True


def image(layer, shape, layout):
    return layer().to(memory_format=layout), torch.randn(shape).contiguous(memory_format=layout)


def norm_rows():
    shapes = [(32, 64, 56, 56), (32, 128, 28, 28), (64, 256, 8, 8), (31, 67, 53, 55), (61, 250, 7, 9)]
    for (name, layout), target in zip(LAYOUTS.items(), (0.6, 0.85), strict=True):
        for shape in shapes:
            build = partial(image, partial(nn.BatchNorm2d, shape[1]), shape, layout)
            yield Row("norm", "l1_norm", f"{'×'.join(map(str, shape))}, {name}", target, build)


def conv_rows():
    cases = [((16, 96, 56, 56), 3, 1, (0.55, 0.75)), ((15, 90, 53, 59), 3, 1, (0.55, 0.75))]
    cases += [((16, 96, 56, 56), 7, 1, (0.12, 0.35)), ((15, 90, 53, 59), 7, 1, (0.12, 0.35))]
    for shape, stride in (((16, 576, 14, 14), 1), ((16, 960, 7, 7), 1), ((16, 96, 56, 56), 2)):
        cases += [(shape, kernel, stride, (0.8, 0.9)) for kernel in (3, 5)]
    for at, (name, layout) in enumerate(LAYOUTS.items()):
        for shape, kernel, stride, targets in cases:
            layer = partial(nn.Conv2d, shape[1], shape[1], kernel, stride, kernel // 2, groups=shape[1])
            size = f"{kernel}×{kernel}{' stride 2' * (stride == 2)}, {'×'.join(map(str, shape))}, {name}"
            yield Row("depthwise", "funnel", size, targets[at], partial(image, layer, shape, layout))

    def causal():
        return nn.Conv1d(768, 768, 4, padding=3, groups=768), torch.randn(8, 768, 1024)

    yield Row("depthwise", "causal_conv_silu", "width 4, 8×768×1024", 0.5, causal)


def sequence(steps, batch, hidden, packed=False):
    x = torch.randn(steps, batch, hidden)
    if packed:
        x = pack_padded_sequence(x, torch.randint(10, steps + 1, (batch,)), enforce_sorted=False)
    return nn.LSTM(hidden, hidden), x


def lstm_rows():
    sizes = {(200, 8, 64): (0.6, 0.8), (100, 32, 256): (0.8, 1.0), (35, 20, 640): (0.95, 1.2)}
    odd = {(197, 7, 61): (0.6, 0.8), (101, 31, 250): (0.8, 1.0), (37, 19, 650): (0.95, 1.2)}
    formulas = {"stock_lstm": 0, "peephole": 0, "zoneout": 0, "choice_lstm": 1, "layer_norm_lstm": 1}
    for size, targets in (sizes | odd).items():
        for formula, at in formulas.items():
            if size in sizes or formula in ("stock_lstm", "choice_lstm"):
                yield Row("lstm", formula, "T{} B{} H{}".format(*size), targets[at], partial(sequence, *size))
    for steps, _, hidden in sizes:
        size, build = f"T{steps} B1 H{hidden}, inference", partial(sequence, steps, 1, hidden)
        yield Row("lstm", "stock_lstm", size, 1.0, build, trains=False, rivals=False)
    packed = partial(sequence, 200, 32, 256, packed=True)
    yield Row("lstm", "stock_lstm", "B32 H256, packed, lengths 10 to 200", 0.6, packed, rivals=False)


def model_rows():
    from torchvision.models import mobilenet_v2

    for name, layout in LAYOUTS.items():
        for batch, work, target in ((8, "training", 0.8), (1, "inference", 0.9)):
            build = partial(image, mobilenet_v2, (batch, 3, 224, 224), layout)
            yield Row(
                "model",
                "stock",
                f"MobileNetV2, batch {batch}, {work}, {name}",
                target,
                build,
                batch > 1,
                False,
            )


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
            runs[name] = step(whole_layer(fn, ours), ours, x, True)
        data = x.detach()
        runs["floor"] = (
            gemm_floor(ours, data) if row.table == "lstm" else memory_floor(data, ours(data).detach())
        )
    return turns(runs, seconds=seconds * len(runs))


def cell(times, name, target):
    if name not in times:
        return ""
    middle, spread = ratio(times[name], times["stock"]).split()
    return f"{f'**{middle}**' if name in OURS and float(middle) > target else middle} {spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="keep the rows that mention all of these")
    parser.add_argument("--quick", action="store_true", help="leave out eager, torch.compile and the floor")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender in each row")
    parser.add_argument("--json", type=Path, help="also write the times here")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*can get no gradient")
    results, table = [], None
    for row in (*norm_rows(), *conv_rows(), *lstm_rows(), *model_rows()):
        if not all(word in f"{row.table} {row.formula} {row.size}" for word in args.words):
            continue
        times = measure(row, args.seconds, args.quick)
        if row.table != table:
            table, columns = row.table, [name for name in COLUMNS if name in times]
            print(f"\n| Formula | Size | Stock, ms | Target | {' | '.join(columns)} |")
            print("|---|---|" + "---:|" * (2 + len(columns)))
        cells = [cell(times, name, row.target) for name in columns]
        line = [f"`{row.formula}`", row.size, f"{median(times['stock']) * 1e3:.3g}", str(row.target), *cells]
        print(f"| {' | '.join(line)} |", flush=True)
        results.append(
            {"formula": row.formula, "size": row.size, "seconds": {k: median(v) for k, v in times.items()}}
        )
        if args.json:
            args.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
