"""The shape of a norm's call, and how it moves its buffers."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from layerswap.ir import Ref
from layerswap.runtime.call import Call, Tensors

COUNT = "num_batches_tracked"
MOMENTUM = Ref("momentum")


class Update(IntEnum):
    NONE = 0
    EXPONENTIAL = 1
    CUMULATIVE = 2  # `momentum=None`


class Geometry(NamedTuple):
    chunk_size: int  # samples that the formula sees at once; 0 for all
    update: int = Update.NONE
    counted: int = 0  # what the caller has added to the count of batches already

    def chunk(self, x: Tensor) -> int:
        return min(self.chunk_size or x.shape[0], x.shape[0])

    def chunks(self, x: Tensor) -> int:
        return (x.shape[0] - 1) // self.chunk_size + 1 if self.chunk_size else 1


def commit(call: Call, outputs: Tensors) -> None:
    """Move each buffer as the stock layer would if it were called on each chunk in turn."""
    geometry, count = call.geometry, call.tensors.get(COUNT)
    tracked = {name: values.detach() for name, values in outputs.items() if name != "y"}
    chunks = next(iter(tracked.values())).shape[0] if tracked and geometry.update else 1
    if count is not None:
        count.add_(chunks - geometry.counted)
    for name, values in tracked.items() if geometry.update else ():
        buffer, momentum = call.tensors[name], call.numbers[MOMENTUM]
        if geometry.update == Update.CUMULATIVE:
            buffer.add_((values - buffer).sum(0) / call.tensors[COUNT])
        elif not geometry.chunk_size and buffer.dtype == values.dtype:
            buffer.mul_(1 - momentum).add_(values[0], alpha=momentum)
        else:
            age = torch.arange(chunks - 1, -1, -1, dtype=values.dtype, device=values.device)
            share = (momentum * (1 - momentum) ** age).view(-1, *[1] * buffer.dim())
            buffer.copy_((values * share).sum(0).add(buffer, alpha=(1 - momentum) ** chunks))
