"""Draw the README's chart from cpu_speed.py --json: python benchmarks/chart.py times.json docs/speed.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROWS = [
    ("l1_norm", "32×128×28×28, contiguous"),
    ("funnel", "3×3, 16×96×56×56, contiguous"),
    ("choice_lstm", "T200 B8 H64"),
]
COLOURS = {"layerswap": "#1f6feb", "stock": "#57606a", "torch.compile": "#afb8c1", "eager": "#afb8c1"}


def main(source, target):
    rows = json.loads(Path(source).read_text(encoding="utf-8"))
    times = {(row["formula"], row["size"]): row["seconds"] for row in rows}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "layerswap", "font.size": 10})
    figure, panels = plt.subplots(1, len(ROWS), figsize=(9.5, 2.2), sharey=True, layout="constrained")
    for panel, row in zip(panels, ROWS, strict=True):
        ratios = [times[row][name] / times[row]["stock"] for name in COLOURS]
        panel.bar_label(
            panel.barh(list(COLOURS), ratios, color=list(COLOURS.values())), fmt="%.2f×", padding=3
        )
        panel.set(title="\n".join(row), xticks=[], xlim=(0, 1.25 * max(ratios)))
        panel.title.set_fontsize(10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Forward plus backward on 2 CPU cores, as a multiple of the stock layer's time", fontsize=10
    )
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
