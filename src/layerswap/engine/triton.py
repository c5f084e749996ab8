"""Which ways of running a recurrence suit it on a device."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from layerswap.backends.triton.launch import Variant, limits
from layerswap.engine.blas import uses_tf32
from layerswap.engine.directions import is_paired
from layerswap.engine.persistent import Persistent, item_size, loops_of
from layerswap.engine.recurrence import recurrence_of
from layerswap.engine.stepwise import Stepwise
from layerswap.engine.tiling import Tiling, tilings
from layerswap.programs.call import Call

_LARGE_BATCH = 256  # from here on a step's product can outlast its launches
_TALL_TILE = 64  # samples


def _batch_class(call: Call) -> int:
    """The batch size, as far as it decides which variants are worth trying."""
    recurrence = recurrence_of(call)
    batch = recurrence.extent(call).batch if recurrence.scheduled(False, True).weights_in_loop else 0
    return max(size for size in (0, _TALL_TILE, _LARGE_BATCH) if size <= batch)


def variant_key(call: Call) -> Hashable:
    return recurrence_of(call).key, uses_tf32(call), _batch_class(call)


def variants(call: Call) -> list[Variant]:
    loops = loops_of(recurrence_of(call))
    if not any(loops):
        return [Stepwise(call)]
    device, may_wait = limits(call.x), os.environ.get("LAYERSWAP_COOPERATIVE") != "0"
    offered = [one for one in tilings(loops, item_size(call), device) if may_wait or not one.cooperative]

    def persistent(some: Sequence[Tiling]) -> Iterator[Variant]:
        for tiling in some:
            mostly_empty = tiling.cooperative and tiling.rows >= _TALL_TILE > _batch_class(call)
            if shares := is_paired(call) and tiling.fits_twice(loops, device):
                yield Persistent(call, replace(tiling, paired=True), last_resort=mostly_empty)
            yield Persistent(call, tiling, last_resort=shares or mostly_empty)

    if _batch_class(call) == _LARGE_BATCH:  # its widest tiles come last
        return [*persistent(offered[-1:]), Stepwise(call), *persistent(offered[:-1])]
    # Only cuBLAS can use a T4's tensor cores, which may outweigh its launches in a wide layer.
    is_rival = not device.has_tensor_cores and recurrence_of(call).scheduled(False, True).weights_in_loop
    return [*persistent(offered), Stepwise(call, last_resort=not is_rival)]
