"""Recurrences on the CPU, forward plus backward, in turns with what each is compared with.

python benchmarks/recurrent_speed.py [table ...]     the tables are layers, elementwise and bfloat16
"""

import copy
import statistics
import sys

import steady  # noqa: F401
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.checks.steps import step_of

SIZES = [(200, 8, 64), (100, 32, 256)]
SECONDS = 2


def lstm_step(x, state, w_ih, w_hh, b_ih, b_hh):
    i, f, g, o = (F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_step(x, state, w_ih, w_hh, b_ih, b_hh):
    (xr, xz, xn), (hr, hz, hn) = (
        F.linear(x, w_ih, b_ih).chunk(3, 1),
        F.linear(state[0], w_hh, b_hh).chunk(3, 1),
    )
    return (torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), state[0], (xz + hz).sigmoid()),)


def looped(step, xs, state, *weights):
    ys = []
    for x in xs:
        state = step(x, state, *weights)
        ys.append(state[0])
    return torch.stack(ys)


def scanned(step, xs, state, *weights):
    def body(state, x):
        state = step(x, state, *weights)
        return tuple(one.clone() for one in state), state[0].clone()  # scan allows no aliases

    return scan(body, state, xs)[1]


def row(title, runs, baseline):
    """The baseline's time, and each other's over it."""
    times = turns(runs, seconds=SECONDS * len(runs) / 2)
    others = "; ".join(f"{name} {ratio(times[name], times[baseline])}" for name in runs if name != baseline)
    print(
        f"| {title} | {baseline}: {1e3 * statistics.median(times[baseline]):.2f} ms | {others} |", flush=True
    )


def layer_runs(stock, formulas, x):
    layers = {type(stock).__name__: stock}
    layers |= {name: ls.swap_layers(copy.deepcopy(stock), name, strict=True) for name in formulas}
    return {
        name: step_of(lambda layer=layer: layer(x)[0], [x, *layer.parameters()], True)
        for name, layer in layers.items()
    }


def step_runs(stock, step, x, ways):
    weights, state = (
        list(stock.parameters()),
        [torch.zeros_like(x[0]) for _ in range(1 + (step is lstm_step))],
    )
    return {
        name: step_of(lambda way=way: way(step, x, tuple(state), *weights), [x, *weights], True)
        for name, way in ways.items()
    }


def unrolled(step, xs, state, *weights):
    return ls.unroll(step, xs, state, *weights, strict=True)[0]


def inputs():
    return [(f"T{t} B{b} H{h}", torch.randn(t, b, h, requires_grad=True), h) for t, b, h in SIZES]


def layers():
    for title, x, hidden in inputs():
        lstm = nn.LSTM(hidden, hidden)
        row(title, layer_runs(lstm, ["stock_lstm", "peephole", "layer_norm_lstm"], x), "LSTM")
        runs = layer_runs(lstm, ["stock_lstm"], x) | step_runs(lstm, lstm_step, x, {"unroll": unrolled})
        row(title, {name: runs[name] for name in ("stock_lstm", "unroll")}, "stock_lstm")
        row(title, layer_runs(nn.GRU(hidden, hidden), ["stock_gru", "layer_norm_gru"], x), "GRU")
        row(title, layer_runs(nn.RNN(hidden, hidden), ["stock_rnn"], x), "RNN")


def rivals(stock, step, x):
    """The same maths in the stock layer, and as a batched step that is run in four ways."""
    compiled = torch.compile(step, dynamic=False)
    ways = {
        "layerswap": unrolled,
        "eager": looped,
        "torch.compile": lambda _, *rest: looped(compiled, *rest),
        "torch.scan": torch.compile(scanned, fullgraph=True, dynamic=False),
    }
    (own,) = layer_runs(stock, [], x).values()
    return {"stock": own} | step_runs(stock, step, x, ways)


def elementwise():
    """A copy reads and writes each of the step's inputs, outputs and gradients once: a, x, y and theirs."""
    for shape in ((100, 32, 256), (1000, 16, 1024)):
        a, x = (torch.rand(shape, requires_grad=True) for _ in range(2))
        h, operands = torch.zeros(shape[1:]), [torch.rand(shape) for _ in range(6)]

        def forward(a=a, x=x, h=h):
            return ls.unroll(lambda ax, h: ax[0] * h + ax[1], (a, x), h, strict=True)[0]

        runs = {
            "copy": lambda operands=operands: [one.clone() for one in operands],
            "unroll": step_of(forward, [a, x], True),
        }
        row("a h + x, T{} B{} H{}".format(*shape), runs, "copy")


def bfloat16():
    for title, x, hidden in inputs():
        for stock, formula in ((nn.LSTM, "stock_lstm"), (nn.GRU, "stock_gru")):
            runs = {
                str(dtype): layer_runs(
                    stock(hidden, hidden).to(dtype), [formula], x.detach().to(dtype).requires_grad_()
                )[formula]
                for dtype in (torch.float32, torch.bfloat16)
            }
            row(f"{formula}, {title}", runs, "torch.float32")


TABLES = {"layers": layers, "elementwise": elementwise, "bfloat16": bfloat16}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
