"""Where each step and each sample of a cell's call lie among its rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from layerswap.backends.call import Call


class Rows(NamedTuple):
    steps: int
    starts: Tensor | None  # for packed input: each step's first row, then the number of rows
    first: slice | Tensor  # each sample's row in the first step that it takes
    last: slice | Tensor


def rows_of(call: Call) -> Rows:
    x, batch = call.tensors["x"], call.tensors["c"].shape[0]
    earliest, count = slice(0, batch), x.shape[0]
    latest: slice | Tensor
    if "batch_sizes" in call.tensors:
        sizes = call.tensors["batch_sizes"]
        steps, samples = len(sizes), torch.arange(batch, device="cpu")
        starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        lengths = torch.searchsorted(-sizes, -samples)
        table = _sent(torch.cat([starts, starts[lengths - 1] + samples]), x.device)
        listed, latest = table.split([steps + 1, batch])
    else:
        steps, listed, latest = count // batch, None, slice(count - batch, count)
    return Rows(steps, listed, latest, earliest) if call.reverse else Rows(steps, listed, earliest, latest)


def _sent(table: Tensor, device: torch.device) -> Tensor:
    """`table` on `device`, without making the host wait."""
    # PyTorch never reuses pinned memory that a captured CUDA graph copies from.
    return (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True)
