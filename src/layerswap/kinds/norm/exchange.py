"""What the ranks of a synchronised norm send one another. A geometry names its process group by a number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from layerswap.ir import Node
from layerswap.kinds.norm.geometry import ALONE
from layerswap.schedule import Sweep
from layerswap.schedule.centres import Centre

GROUPS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def number_of(group: Any) -> int:
    GROUPS[id(group)] = group
    return id(group)


def share(number: int) -> float:
    return 1.0 if number == ALONE else 1 / dist.get_world_size(GROUPS[number])


def all_reduce(table: Tensor, rows: slice, sweep: Sweep, count: int, number: int) -> None:
    """Join the table's `rows`, which `sweep` took over `count` elements of this rank, in one collective."""
    own, group = table[rows], GROUPS[number]
    if all(slot.op == "sum" for slot in sweep.slots):
        dist.all_reduce(own, group=group)
        return
    # A sum with zeros carries any value, NaN too, which the collective's maximum may drop.
    ranks = own.new_zeros(dist.get_world_size(group), len(own) + 1, *own.shape[1:])
    ranks[dist.get_rank(group), :-1], ranks[dist.get_rank(group), -1] = own, count
    dist.all_reduce(ranks, group=group)
    *values, counts = ranks.unbind(1)
    parts = dict(zip(sweep.slots, values, strict=True))
    for centre in sweep.centres:
        _share_centre(centre, parts, counts)
    torch.sum(ranks[:, :-1], 0, out=own)
    for at, slot in enumerate(sweep.slots):
        if slot.op in ("amax", "amin"):
            getattr(torch, slot.op)(parts[slot], 0, out=own[at])


def _share_centre(centre: Centre, parts: Mapping[Node, Tensor], counts: Tensor) -> None:
    """Make the ranks' `parts` add up to their mean centre, and to sums about it."""
    centres, deviations = parts[centre.node], parts[centre.deviations]
    shares = centres * (counts / counts.sum(0).clamp_(min=1))
    offsets = centres - shares.sum(0)
    moved = torch.addcmul(deviations, counts, offsets)
    for squares, scale in centre.squares.items():
        correction = (offsets * scale) * ((deviations + moved) * scale)
        parts[squares].add_(correction.clamp_(min=torch.finfo(correction.dtype).min))
    centres.copy_(shares)
    deviations.copy_(moved)
