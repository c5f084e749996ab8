"""What one step of a recurrence costs in the machine code for an H100. It times nothing.

python -m tests.mock_gpu benchmarks/cuda_steps.py
"""

import re

import torch

from layerswap.builtin import FORMULAS
from layerswap.checks.samples import Sample
from tests.backends.triton.variants import kernels, launches_of
from tests.engine.test_compiled import the_loop

ROWS = [
    ("choice_lstm", (1024, 16, 768), torch.float16),
    ("stock_gru", (1024, 16, 768), torch.float16),
    ("layer_norm_lstm", (1024, 16, 768), torch.float16),
    ("stock_lstm", (100, 64, 128), torch.float16),
]

if __name__ == "__main__":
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
