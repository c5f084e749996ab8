"""Which ways of running a recurrence suit it on a device."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from layerswap.backends.triton.launch import Variant, limits
from layerswap.kinds.recurrent.directions import is_paired
from layerswap.kinds.recurrent.engine.kind import recurrence_of
from layerswap.kinds.recurrent.engine.persistent import Persistent, item_size, loops_of
from layerswap.kinds.recurrent.engine.stepwise import Stepwise
from layerswap.kinds.recurrent.engine.tf32 import uses_tf32
from layerswap.kinds.recurrent.engine.tiling import Tiling, tilings
from layerswap.runtime.call import Call

_LARGE_BATCH = 256  # from here on a step's product can outlast its launches


def _is_large(call: Call) -> bool:
    recurrence = recurrence_of(call)
    return (
        bool(recurrence.scheduled(False, True).weights_in_loop)
        and recurrence.extent(call).batch >= _LARGE_BATCH
    )


def variant_key(call: Call) -> Hashable:
    return recurrence_of(call).key, uses_tf32(call), _is_large(call)


def variants(call: Call) -> list[Variant]:
    loops = loops_of(recurrence_of(call))
    if not any(loops):
        return [Stepwise(call)]
    device, may_wait = limits(call.x), os.environ.get("LAYERSWAP_COOPERATIVE") != "0"
    offered = [one for one in tilings(loops, item_size(call), device) if may_wait or not one.cooperative]

    def persistent(some: Sequence[Tiling]) -> Iterator[Variant]:
        for tiling in some:
            if shares := is_paired(call) and tiling.fits_twice(loops, device):
                yield Persistent(call, replace(tiling, paired=True))
            yield Persistent(call, tiling, last_resort=shares)

    if _is_large(call):  # its widest tiles come last
        return [*persistent(offered[-1:]), Stepwise(call), *persistent(offered[:-1])]
    has_products = recurrence_of(call).scheduled(False, True).weights_in_loop
    return [*persistent(offered), Stepwise(call, last_resort=len(offered) > 1 or not has_products)]
