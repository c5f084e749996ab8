"""Moving a norm's buffers in plain PyTorch, where its kernel does not."""

from __future__ import annotations

import torch

from layerswap.kinds.norm.geometry import COUNT, MOMENTUM, Update
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall


def commit(call: FormulaCall, outputs: Tensors) -> None:
    """Move each buffer as the stock layer would if it were called on each chunk in turn."""
    geometry, count = call.geometry, call.tensors.get(COUNT)
    tracked = {name: values.detach() for name, values in outputs.items() if name != "y"}
    chunks = next(iter(tracked.values())).shape[0] if tracked and geometry.update else 1
    if count is not None:
        count.add_(chunks - geometry.counted)
    # No `alpha=`: Inductor's cache would keep the first momentum that it saw there, even in a later process.
    for name, values in tracked.items() if geometry.update else ():
        buffer, momentum = call.tensors[name], call.numbers[MOMENTUM]
        if geometry.update == Update.CUMULATIVE:
            buffer.add_((values - buffer).sum(0) / call.tensors[COUNT])
        elif geometry.update == Update.OF_MEAN:
            buffer.copy_(values.mean(0).mul_(momentum).add_(buffer.to(values.dtype) * (1 - momentum)))
        elif not geometry.chunk_size and buffer.dtype == values.dtype:
            buffer.mul_(1 - momentum).add_(values[0] * momentum)
        else:
            age = torch.arange(chunks - 1, -1, -1, dtype=values.dtype, device=values.device)
            share = (momentum * (1 - momentum) ** age).view(-1, *[1] * buffer.dim())
            buffer.copy_((values * share).sum(0) + buffer.to(values.dtype) * (1 - momentum) ** chunks)
