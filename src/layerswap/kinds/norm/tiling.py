"""How a norm's call is shared among Triton programs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv, next_power_of_2

from layerswap.backends.triton.launch import index_type, limits
from layerswap.kinds.norm.geometry import Sizes, sizes_of
from layerswap.kinds.norm.triton_source import source_of
from layerswap.programs.formulas import FormulaCall

_SMALL = 1 << 19  # bytes that one program sweeps in about the time of a launch
_SECTOR = 32  # bytes: the least that is worth reading at one place
_LINE = 32  # positions: parts start on a cache line
_SHORT = 1024  # positions: fewer of one channel are too little for a program
_MEMBERS = 64  # channels of a group that one program can join
_HELD = (1 << 16, 1 << 15)  # bytes of a tile that fit the registers in each pass, beside five others
_WARPS = 8
_VECTORS = 2  # 128-bit loads of each thread in one tile


class Tiling(NamedTuple):
    """It decides all that selects a binary, so that a small check runs what a large call will."""

    whole: bool  # a chunk is one part
    programs: int = 0  # for each SM
    held: bool = False  # if the row fits
    combines_apart: bool = False  # there are so many parts that they get a launch of their own
    index: Any = tl.int32  # the type of offsets


class Cut(NamedTuple):
    arguments: dict[str, Any]  # the template's
    slabs: int  # of channels
    parts: int
    warps: int
    span: int  # positions in a part


def cut(call: FormulaCall, sizes: Sizes, tiling: Tiling, backward: bool) -> Cut:
    x, source, length = call.x, source_of(call), sizes.chunk * sizes.positions
    sums = backward and bool(source.sums)
    held = held_tile(call, sizes, backward) if tiling.held else None
    takes = held[1] if held else _channels(call, sizes, tiling.whole, sums)
    width, vector = next_power_of_2(takes), 16 // x.element_size()
    # The backward reads two tensors and keeps more sums, which leaves registers for fewer elements.
    block = held[0] if held else _VECTORS * (min(vector, 4) if backward else vector) * 32 * _WARPS // width
    blocks, repeats = cdiv(sizes.channels, takes), 1
    if held and sums:  # each program leaves a row of sums, so there should be few
        repeats = cdiv(blocks, cdiv(4 * limits(x).sms, sizes.chunks))
    if tiling.whole:
        span = length
    elif source.maths.per_sample:
        span = sizes.positions
    else:
        programs = tiling.programs * limits(x).sms // (blocks * sizes.chunks)
        span = cdiv(length, max(2, min(programs, length // block)) * _LINE) * _LINE
    parts, (along, across) = cdiv(length, span), units(call, sizes)
    arguments = {
        **{
            "samples": sizes.samples,
            "length": sizes.positions // along,
            "channels": sizes.channels // across,
        },
        **{
            "chunk": sizes.chunk,
            "span": span // along,
            "parts": parts,
            "members": sizes.group,
            "repeats": repeats,
        },
        **{"WHOLE": tiling.whole, "HELD": bool(held), "SUMS": bool(held) and sums},
        **{"LAST": 2 if sizes.transposed else int(sizes.channels_last), "ALONG": along, "ACROSS": across},
        **{"BLOCK": block, "WIDTH": width, "TAKES": takes, "INDEX": tiling.index},
    }
    warps = min(max(block * width // 512, 4), 16) if held else _WARPS
    return Cut(arguments, cdiv(blocks, repeats), parts, warps, span)


def tilings(call: FormulaCall) -> list[Tiling]:
    """Best first. Those that split differ only in run-time numbers, and so share their binaries."""
    sizes = sizes_of(call)
    entries = 2 * sizes.samples * sizes.channels * len(source_of(call).reductions)
    index, splits = index_type(call.x.numel(), entries), []
    for programs in (4, 2, 12):
        shared = cut(call, sizes, split := Tiling(False, programs, index=index), False)
        splits.append(split._replace(combines_apart=shared.parts * sizes.group * 4 > shared.span))
    if not suits_one_launch(call):
        return splits
    whole = Tiling(True, index=index)
    return [whole._replace(held=True), whole] if held_tile(call, sizes, False) else [whole, splits[0]]


def _channels(call: FormulaCall, sizes: Sizes, whole: bool, sums: bool) -> int:
    sector = _SECTOR // call.x.element_size()
    if sizes.channels_last or sizes.transposed:
        least = sector if whole else 32
    else:
        least = 8 if sums or source_of(call).maths.per_sample or is_short(call, sizes) else 1
    return cdiv(least, sizes.group) * sizes.group if whole else least


def is_short(call: FormulaCall, sizes: Sizes) -> bool:
    return call.geometry.chunk_size == 1 and not call.program.formula.chunk_size and sizes.positions < _SHORT


def held_tile(call: FormulaCall, sizes: Sizes, backward: bool) -> tuple[int, int] | None:
    """The tile that holds whole rows, if they fit. Only a layer's own width is ever compiled in."""
    block = max(next_power_of_2(sizes.positions), 16)
    width = max(2048 // block, _SECTOR // call.x.element_size() if sizes.transposed else 1)
    streams = len(source_of(call).elements) + backward * len(source_of(call).sums)
    room = _HELD[backward] // call.program.dtype.itemsize * 6 // max(streams, 6)
    return (block, width) if call.geometry.features and block * width <= room else None


def units(call: FormulaCall, sizes: Sizes) -> tuple[int, int]:
    """The elements in an aligned vector along the positions and across the channels."""
    vector = 16 // call.x.element_size()
    along = 1 if sizes.channels_last else math.gcd(sizes.positions, vector)
    return along, math.gcd(sizes.channels, vector) if sizes.channels_last or sizes.transposed else 1


def suits_one_launch(call: FormulaCall) -> bool:
    """Whether the programs of `whole` would each have little to do, and fill the chip if they need to."""
    x, sizes, maths = call.x, sizes_of(call), source_of(call).maths
    if maths.synchronised or maths.per_sample or sizes.group > _MEMBERS:
        return False
    if held_tile(call, sizes, True):
        return True
    share = sizes.chunk * sizes.positions * _channels(call, sizes, True, False) * x.element_size()
    fills = x.nbytes <= 4 * _SMALL or 2 * x.nbytes >= share * limits(x).sms
    return bool(maths.passes[False].reductions) and share <= _SMALL and fills
