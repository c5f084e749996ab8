"""The batch axis of a traced tensor: the one whose size is symbolic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerswap.trace.arrays import Unsupported

BATCH_AS_NUMBER = "it uses the batch size as a number, or works along the batch axis"
MIXES = "it mixes the samples of a batch; keep each sample to itself"
TRIAL_BATCH = 11


def varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(
        size.node.expr.free_symbols
    )


def batch_multiple(size: Any) -> int:
    """`k` for a size of `k` times the batch, and 0 for a fixed one."""
    if not varies(size):
        return 0
    times, rest = size.node.expr.as_coeff_Mul()
    if not (isinstance(size, torch.SymInt) and rest.is_Symbol and times.is_Integer and times > 0):
        raise Unsupported(BATCH_AS_NUMBER)
    return int(times)


def shape_of(fake: Any, batch: int = 1) -> tuple[int, ...]:
    return tuple(batch * batch_multiple(size) or int(size) for size in fake.shape)


def batch_axis(fake: Any) -> int | None:
    dims = [dim for dim, size in enumerate(getattr(fake, "shape", ())) if batch_multiple(size)]
    if len(dims) > 1:
        raise Unsupported(MIXES)
    return dims[0] if dims else None


def samples_of(fake: Any) -> Tensor:
    """Which sample each element belongs to in a trial batch, or -1."""
    shape, dim = shape_of(fake, TRIAL_BATCH), batch_axis(fake)
    if dim is None:
        return torch.full(shape, -1, dtype=torch.int8, device="cpu")
    own = torch.arange(TRIAL_BATCH, dtype=torch.int8, device="cpu").repeat_interleave(
        shape[dim] // TRIAL_BATCH
    )
    return own.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape).contiguous()
