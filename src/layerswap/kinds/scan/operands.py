"""The tensors of a scan, in the one layout to which each published function is brought.

Time and batch come first, then the *unit* axes, over which the formula is mapped, then what it sees.

|            | Unit axes                | `x`    | Other rows                        | State    | Constants |
|------------|--------------------------|--------|-----------------------------------|----------|-----------|
| ssm        | group, head, channel     | number | `dt`; `B`, `C`: `[N]`             | `[N]`    | `A`       |
| delta_rule | group, head              | `[V]`  | `beta`, `decay`; `q`, `k`: `[K]`  | `[K, V]` |           |

An operand that some units share has the size 1 along their axis.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from layerswap.programs.call import Tensors

STATE = "state"
STARTS = "starts"  # a row: 1 where a packed sequence begins, and so the state is zero
CONSTANTS = ("A",)
OPTION = "option."  # before the name of a float option, which is an operand too
# From the operands, `x` first, to the outputs of all steps and the last state.
Scan = Callable[[Tensors], tuple[Tensor, Tensor]]


class NotTakenOver(Exception):
    """The call asks for something that no formula can do."""


def real_dtype(x: Tensor) -> torch.dtype:
    """That of the maths and of the state."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def rows_of(tensor: Tensor, time: int, dtype: torch.dtype) -> Tensor:
    """With the axis `time` first, in one copy at most."""
    return tensor.movedim(time, 0).to(dtype, memory_format=torch.contiguous_format).contiguous()


def starts_of(sequences: Tensor, like: Tensor, units: int) -> Tensor:
    """`sequences` is `[B, T]`, and numbers the sequence that each step belongs to."""
    before = torch.cat([sequences[:, :1], sequences[:, :-1]], 1)
    return rows_of(sequences != before, 1, like.dtype)[(..., *[None] * units)]
