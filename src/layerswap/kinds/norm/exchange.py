"""What the ranks of a synchronised norm send one another. A geometry names its process group by a number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from layerswap.kinds.norm.geometry import ALONE

GROUPS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def number_of(group: Any) -> int:
    GROUPS[id(group)] = group
    return id(group)


def share(number: int) -> float:
    return 1.0 if number == ALONE else 1 / dist.get_world_size(GROUPS[number])


def all_reduce(table: Tensor, rows: slice, ops: Sequence[str], number: int) -> None:
    """Join each of the table's `rows` by its own reduction, in one collective."""
    own, group = table[rows], GROUPS[number]
    if set(ops) == {"sum"}:
        dist.all_reduce(own, group=group)
        return
    # A sum with zeros carries any value, NaN too, which the collective's maximum may drop.
    ranks = own.new_zeros(dist.get_world_size(group), *own.shape)
    ranks[dist.get_rank(group)] = own
    dist.all_reduce(ranks, group=group)
    for at, op in enumerate(ops):
        getattr(torch, op)(ranks[:, at], 0, out=own[at])
