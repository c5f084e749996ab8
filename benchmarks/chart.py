"""Time layerswap beside its alternatives, and draw the README's chart.

python benchmarks/chart.py docs/speed.svg
"""

import sys
from statistics import median

import cpu_speed
import matplotlib.pyplot as plt
import recurrent_speed
import torch
from torch import nn

from layerswap.backends.timing import turns

WAYS = ("layerswap", "eager", "torch.compile", "torch.scan")
LAYERS = ("32×128×28×28", "3×3, 16×96×56×56")
DRAWN = (
    "l1_norm, 32×128×28×28, contiguous",
    "funnel, 3×3, 16×96×56×56, contiguous",
    "LSTM step, T200 B8 H64",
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


def draw(rows, target):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "layerswap", "font.size": 10})
    figure, panels = plt.subplots(1, len(DRAWN), figsize=(10, 2.3), layout="constrained")
    for panel, title in zip(panels, DRAWN, strict=True):
        ratios = dict(sorted(rows[title].items(), key=lambda item: item[1]))
        labels = ["Python loop" if way == "eager" and "torch.scan" in ratios else way for way in ratios]
        bars = panel.barh(
            labels, list(ratios.values()), color=[COLOURS.get(way, "#afb8c1") for way in ratios]
        )
        panel.bar_label(bars, fmt="%.2f×", padding=3)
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
        cells = [f"{ratios[way]:.2f}" if way in ratios else "" for way in WAYS]
        print(f"| {title} | {1e3 * median(times['stock']):.3g} | {' | '.join(cells)} |", flush=True)
    draw(rows, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
