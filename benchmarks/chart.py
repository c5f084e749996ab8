"""Time layerswap beside its alternatives, and draw the README's chart.

python benchmarks/chart.py docs/speed.svg
"""

import sys
from functools import partial
from statistics import median

import cpu_speed
import matplotlib.pyplot as plt
import matrix_states
import recurrent_speed
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import layerswap as ls
from layerswap.backends.timing import turns
from layerswap.checks.steps import step_of

WAYS = ("layerswap", "eager", "torch.compile", "torch.scan")
LAYERS = ("32×128×28×28", "3×3, 16×96×56×56")
DRAWN = (
    "l1_norm, 32×128×28×28, contiguous",
    "funnel, 3×3, 16×96×56×56, contiguous",
    "LSTM step, T200 B8 H64",
    "GRU step, T100 B32 H256",
    "Selective scan, T256 B4 D512 N16",
    "Gated delta rule, T256, 16 heads of 64×64",
)
COLOURS = {"layerswap": "#1f6feb", "stock": "#57606a"}


def measured():
    for row in (*cpu_speed.norm_rows(), *cpu_speed.conv_rows()):
        if row.size.startswith(LAYERS):
            yield f"{row.formula}, {row.size}", cpu_speed.measure(row, seconds=1, quick=False)
    for size, x, hidden in recurrent_speed.inputs():
        for stock, step in ((nn.LSTM, recurrent_speed.lstm_step), (nn.GRU, recurrent_speed.gru_step)):
            torch.compiler.reset()
            runs = recurrent_speed.rivals(stock(hidden, hidden), step, x)
            yield f"{stock.__name__} step, {size}", turns(runs, seconds=6)
    for title, name, sizes, stock in (
        (DRAWN[-2], "mamba", {"b": 4, "d": 512, "n": 16}, selective_scan),
        (DRAWN[-1], "gated_delta", matrix_states.HEADS, matrix_states.chunked),
    ):
        torch.compiler.reset()
        step, *operands = matrix_states.made(name, t=256, **sizes)
        ways = {
            "stock": partial(stock, step),
            "layerswap": partial(ls.unroll, step, strict=True),
            "eager": partial(matrix_states.loop, step),
            "torch.compile": partial(matrix_states.loop, torch.compile(step, dynamic=False)),
        }
        runs = {
            way: step_of(partial(run, *operands), tree_leaves(operands), True) for way, run in ways.items()
        }
        yield title, turns(runs, seconds=8)


def selective_scan(step, xs, state, a, skip):
    """transformers' own, which starts from a state of zeros."""
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    u, dt, into, out = (x.permute(1, 2, 0) for x in xs)
    return mamba_selective_scan(u, dt, a, into, out, skip)


def draw(rows, target):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "layerswap", "font.size": 10})
    figure, panels = plt.subplots(2, 3, figsize=(10, 4.4), layout="constrained")
    for panel, title in zip(panels.flat, DRAWN, strict=True):
        ratios = dict(sorted(rows[title].items(), key=lambda item: item[1]))
        labels = ["Python loop" if way == "eager" and title not in DRAWN[:2] else way for way in ratios]
        bars = panel.barh(
            labels, list(ratios.values()), color=[COLOURS.get(way, "#afb8c1") for way in ratios]
        )
        panel.bar_label(bars, fmt=lambda value: f"{value:.{2 + (value < 0.02)}f}×", padding=3)
        panel.set(xticks=[], xlim=(0, 1.3 * max(ratios.values())), ylim=(len(WAYS) + 0.6, -0.6))
        panel.set_title(title.replace(", ", "\n", 1), fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    caption = "Forward plus backward on 2 CPU cores, as a multiple of the stock layer's time"
    figure.supxlabel(caption, fontsize=10)
    figure.savefig(target, metadata={"Date": None})


def main(target):
    print(f"| Work | Stock, ms | {' | '.join(WAYS)} |\n|---|{'---:|' * (1 + len(WAYS))}")
    rows = {}
    for title, times in measured():
        rows[title] = ratios = {
            way: median(own / stock for own, stock in zip(times[way], times["stock"], strict=True))
            for way in ("stock", *WAYS)
            if way in times
        }
        cells = [f"{ratios[way]:.{2 + (ratios[way] < 0.02)}f}" if way in ratios else "" for way in WAYS]
        print(f"| {title} | {1e3 * median(times['stock']):.3g} | {' | '.join(cells)} |", flush=True)
    draw(rows, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
