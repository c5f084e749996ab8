"""What one step of a recurrence costs in the machine code for an H100. It times nothing.

python -m tests.mock_gpu benchmarks/cuda_steps.py
"""

import itertools
import re

import torch

from layerswap.builtin import FORMULAS
from layerswap.checks.samples import Sample
from tests.backends.triton.variants import kernels, launches_of
from tests.engine.test_compiled import the_loop
from tests.engine.test_tiled import launches_of as tiled_launches

ROWS = [
    ("choice_lstm", (1024, 16, 768), torch.float16),
    ("stock_gru", (1024, 16, 768), torch.float16),
    ("layer_norm_lstm", (1024, 16, 768), torch.float16),
    ("stock_lstm", (100, 64, 128), torch.float16),
]


def cells():
    print(
        "| Cell | Pass | SMs | Grid barriers | Block barriers | Instructions |\n|---|---|---:|---:|---:|---:|"
    )
    for name, shape, dtype in ROWS:
        sample = Sample(FORMULAS[name], shape, dtype)
        for title, launch in zip(("forward", "backward"), kernels(launches_of(sample)), strict=True):
            loop = the_loop(launch)
            grid, block = (
                sum(bool(re.search(word, line)) for line in loop) for word in (r"MEMBAR\S*GPU", "BAR.SYNC")
            )
            sms = launch.grid[0] * launch.grid[1]
            print(f"| `{name}`, {sample} | {title} | {sms} | {grid} | {block} | {len(loop)} |")


def innermost_loops(launch):
    """The instructions of each, in order. A backward has one that recomputes and one that goes back."""
    found = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", launch.machine_code)
    lines = [(int(at, 16), text) for at, text in found]
    jumps = [(int(to[1], 16), at) for at, text in lines if (to := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))]
    loops = [(start, end) for start, end in jumps if start < end]
    inner = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    return [text for start, end in inner for at, text in lines if start <= at <= end]


def matrix_states(steps=256):
    print("\n| Step | Batch | Pass | Launches | Programs | Block barriers | Instructions | kB a step |")
    print("|---|---:|---|---:|---:|---:|---:|---:|")
    for name, batch in itertools.product(("mamba", "gated_delta", "rwkv7"), (1, 16)):
        for title, launches in zip(("forward", "backward"), tiled_launches(name, steps, batch), strict=True):
            loop, moved = innermost_loops(main := kernels(launches)[0]), sum(one.bytes for one in launches)
            counts = (len(launches), main.grid[0], sum("BAR.SYNC" in line for line in loop), len(loop))
            cells = " | ".join(map(str, (batch, title, *counts, round(moved / steps / batch / 1e3))))
            print(f"| `{name}` | {cells} |")


if __name__ == "__main__":
    cells()
    matrix_states()
