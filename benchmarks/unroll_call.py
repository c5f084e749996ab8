"""What a warm call of `ls.unroll` costs the host: two steps of a tiny cell, so little else is left."""

from functools import partial
from statistics import median

import steady  # noqa: F401
import torch
import torchrecurrent
from torch import nn

import layerswap as ls
from layerswap.backends.timing import turns

if __name__ == "__main__":
    cells = {"`nn.GRUCell`": nn.GRUCell(8, 8), "torchrecurrent's `MGUCell`": torchrecurrent.MGUCell(8, 8)}
    xs, h = torch.randn(2, 2, 8), torch.zeros(2, 8)
    times = turns(
        {name: partial(ls.unroll, cell, xs, h, strict=True) for name, cell in cells.items()}, seconds=2
    )
    print("| Step | µs a call |\n|---|---:|")
    for name, seconds in times.items():
        print(f"| {name} | {1e6 * median(seconds):.0f} |")
