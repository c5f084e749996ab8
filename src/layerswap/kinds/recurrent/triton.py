"""Which ways of running an LSTM suit a layer on a device."""

from __future__ import annotations

import os
from collections.abc import Hashable

from layerswap.backends.triton.launch import Variant, limits
from layerswap.kinds.recurrent.persistent import Persistent, sizes_of
from layerswap.kinds.recurrent.stepwise import Stepwise
from layerswap.kinds.recurrent.tf32 import uses_tf32
from layerswap.kinds.recurrent.tiling import tilings
from layerswap.kinds.recurrent.triton_source import cell_of
from layerswap.runtime.call import Call

_LARGE_BATCH = 256  # from here on a step's product can outlast its launches


def _is_large(call: Call) -> bool:
    return not call.geometry.single_step and len(call.tensors["c"]) >= _LARGE_BATCH


def variant_key(call: Call) -> Hashable:
    return tuple(call.tensors["weight_hh"].shape), call.geometry.single_step, uses_tf32(call), _is_large(call)


def variants(call: Call) -> list[Variant]:
    if call.geometry.single_step:
        return [Stepwise(call)]
    offered = tilings(sizes_of(call), cell_of(call.program).needs_rows, limits(call.x))
    may_wait = os.environ.get("LAYERSWAP_COOPERATIVE") != "0"
    persistent: list[Variant] = [Persistent(call, one) for one in offered if may_wait or not one.cooperative]
    if _is_large(call):  # its widest tiles come last
        return [*persistent[-1:], Stepwise(call), *persistent[:-1]]
    return [*persistent, Stepwise(call, last_resort=len(persistent) > 1)]
