# ruff: noqa: F821
# mypy: ignore-errors
# A step over time. A program holds one tile of one sample's state in registers, and waits for no other.
#
# The forward saves the state before each CHUNK steps. The backward recomputes a chunk's states into its own
# scratch memory, and then goes back through them. Where several tiles have a share of one gradient, each
# writes a copy, and `total` adds those up in a fixed order.
#
#   SIZES, BLOCKS, COUNTS   of each axis: its length, a tile's, and the number of tiles. The last RANK axes
#                           are the dimensions of a value
#   WIDTHS, STRIDES, PERS   of each of `tensors`. The groups ROWS to LAST start at STARTS
#   OWN_COPY, ARRIVING      whether each tile has a copy of it; whether it is a gradient that may be absent

from typing import NamedTuple

import triton
import triton.language as tl

# <maths>

PER_ROW, PER_SAMPLE, PER_CALL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
ROWS, FIXED, FIRST, SAVED, SCRATCH = (
    tl.constexpr(0),
    tl.constexpr(1),
    tl.constexpr(2),
    tl.constexpr(3),
    tl.constexpr(4),
)
OUTPUTS, SUMS, LAST = tl.constexpr(5), tl.constexpr(6), tl.constexpr(7)
RUN_TIME = ["steps", "batch", "reverse", "present"]


class Tile(NamedTuple):
    sample: tl.tensor
    batch: tl.tensor
    numbers: tuple  # which of the tiles along each axis it is
    places: tuple  # of its elements along each axis
    present: tl.tensor  # a bit for each gradient that has arrived


@triton.jit
def locate(batch, present):
    rest, numbers, places = tl.program_id(0), (), ()
    for A in tl.static_range(AXES - 1, -1, -1):
        number = rest % COUNTS[A]
        place = number * BLOCKS[A] + tl.zeros((1,) * RANK, tl.int32)
        if A >= AXES - RANK:
            place += tl.arange(0, BLOCKS[A]).reshape(
                (1,) * (A - AXES + RANK) + (BLOCKS[A],) + (1,) * (AXES - 1 - A)
            )
        rest, numbers, places = rest // COUNTS[A], (number,) + numbers, (place,) + places  # noqa: RUF005
    return Tile(rest.to(tl.int64), batch.to(tl.int64), numbers, places, present)


@triton.jit
def address(tensors, tile, time, times, F: tl.constexpr):
    # Also which elements exist, and whether it is the first of the tiles that have these.
    offset, valid, copy = (
        tl.zeros((1,) * RANK, tl.int32),
        tl.full((1,) * RANK, 1, tl.int1),
        tl.zeros((), tl.int32),
    )
    for A in tl.static_range(AXES):
        if STRIDES[F][A]:
            offset = offset + tile.places[A] * STRIDES[F][A]
            if SIZES[A] % BLOCKS[A]:
                valid = valid & (tile.places[A] < SIZES[A])
        elif COUNTS[A] > 1:
            copy = copy * COUNTS[A] + tile.numbers[A]
    vector = tile.sample + time * tile.batch if PERS[F] == PER_ROW else tile.sample
    if OWN_COPY[F]:
        vector += copy * tile.batch * (times if PERS[F] == PER_ROW else 1)
    elif PERS[F] == PER_CALL:
        vector *= 0
    return tensors[F] + vector * WIDTHS[F] + offset, valid, copy == 0


@triton.jit
def fetch(tensors, tile, time, times, GROUP: tl.constexpr):
    values = ()
    for F in tl.static_range(tl.constexpr(STARTS[GROUP]), tl.constexpr(STARTS[GROUP + 1])):
        pointers, valid, leads = address(tensors, tile, time, times, F)
        if ARRIVING[F]:  # each of its entries must count once
            valid = valid & (leads & (tile.present >> (ARRIVING[F] - 1) & 1 != 0))
        values += (tl.load(pointers, valid, other=0).to(DTYPE),)
    return values


@triton.jit
def put(tensors, tile, time, times, values, GROUP: tl.constexpr):
    for F in tl.static_range(tl.constexpr(STARTS[GROUP]), tl.constexpr(STARTS[GROUP + 1])):
        pointers, valid, leads = address(tensors, tile, time, times, F)
        tl.store(pointers, values[F - STARTS[GROUP]], valid if OWN_COPY[F] else valid & leads)


@triton.jit
def zeros(tensors, tile, GROUP: tl.constexpr):
    values = ()
    for F in tl.static_range(tl.constexpr(STARTS[GROUP]), tl.constexpr(STARTS[GROUP + 1])):
        values += (tl.zeros(address(tensors, tile, 0, 0, F)[0].shape, DTYPE),)
    return values


@triton.jit
def where_live(live, tile, time, new, old, ADDS: tl.constexpr):
    # Each of `new`, added to `old` or in its place, and in its shape.
    values = ()
    for I in tl.static_range(len(old)):  # noqa: E741
        value = old[I] + new[I] if ADDS else tl.broadcast(new[I], old[I])[0]
        if HAS_LENGTHS:
            value = tl.where(tl.load(live + time * tile.batch + tile.sample) != 0, value, old[I])
        values += (value,)
    return values


@triton.jit
def put_outputs(tensors, live, tile, time, steps, outputs):
    values = where_live(live, tile, time, outputs, zeros(tensors, tile, OUTPUTS), False)
    put(tensors, tile, time, steps, values, OUTPUTS)


@triton.jit
def along(x, tile, A: tl.constexpr, REDUCTION: tl.constexpr):
    if SIZES[A] % BLOCKS[A]:
        x = tl.where(tile.places[A] < SIZES[A], x, neutral(REDUCTION))
    return reduce(x, A - AXES + RANK, REDUCTION)


@triton.jit
def time_of(step, steps, reverse):
    # A step beyond either end is fetched ahead, and never used.
    step = tl.minimum(tl.maximum(step, 0), steps - 1)
    return tl.where(reverse != 0, steps - 1 - step, step)


@triton.jit(do_not_specialize=RUN_TIME)
def forward(tensors, live, steps, batch, reverse, present, SAVES: tl.constexpr):
    tile = locate(batch, present)
    fixed, state = fetch(tensors, tile, 0, 0, FIXED), fetch(tensors, tile, 0, 0, FIRST)
    rows = fetch(tensors, tile, time_of(0, steps, reverse), steps, ROWS)
    for first in range(0, steps, CHUNK):
        if SAVES:
            put(tensors, tile, first // CHUNK, 0, state, SAVED)
        for step in range(first, tl.minimum(first + CHUNK, steps)):
            time = time_of(step, steps, reverse)
            coming = fetch(tensors, tile, time_of(step + 1, steps, reverse), steps, ROWS)
            new, outputs = advance(tile, rows, fixed, state)
            put_outputs(tensors, live, tile, time, steps, outputs)
            rows, state = coming, where_live(live, tile, time, new, state, False)
    put(tensors, tile, 0, 0, state, LAST)


@triton.jit(do_not_specialize=RUN_TIME)
def backward(tensors, live, steps, batch, reverse, present):
    tile = locate(batch, present)
    fixed, carried = fetch(tensors, tile, 0, 0, FIXED), fetch(tensors, tile, 0, 0, FIRST)
    sums = zeros(tensors, tile, SUMS)
    for back in range(tl.cdiv(steps, CHUNK)):
        first = (tl.cdiv(steps, CHUNK) - 1 - back) * CHUNK
        count, state = tl.minimum(CHUNK, steps - first), fetch(tensors, tile, first // CHUNK, 0, SAVED)
        rows = fetch(tensors, tile, time_of(first, steps, reverse), steps, ROWS)
        for at in range(count - 1):
            put(tensors, tile, at, CHUNK, state, SCRATCH)
            coming = fetch(tensors, tile, time_of(first + at + 1, steps, reverse), steps, ROWS)
            new = recompute(tile, rows, fixed, state)
            rows, state = (
                coming,
                where_live(live, tile, time_of(first + at, steps, reverse), new, state, False),
            )
        tl.debug_barrier()  # a thread may load what another has stored
        for done in range(count):
            at = count - 1 - done
            time = time_of(first + at, steps, reverse)
            coming = fetch(tensors, tile, time_of(first + at - 1, steps, reverse), steps, ROWS)
            new, outputs, terms = retreat(tile, rows, fixed, state, carried)
            put_outputs(tensors, live, tile, time, steps, outputs)
            carried, sums = (
                where_live(live, tile, time, new, carried, False),
                where_live(live, tile, time, terms, sums, True),
            )
            rows = coming
            if at > 0:
                state = fetch(tensors, tile, at - 1, CHUNK, SCRATCH)
        tl.debug_barrier()
    put(tensors, tile, 0, 0, sums, SUMS)
    put(tensors, tile, 0, 0, carried, LAST)


@triton.jit(do_not_specialize=RUN_TIME[:2])
def total(copies, results, steps, batch):
    # The programs are dealt out to the gradients in turn, each taking TOTAL_BLOCK entries.
    block, batch = tl.program_id(0).to(tl.int64), batch.to(tl.int64)
    for G in tl.static_range(len(results)):
        size = WIDTHS[TOTALS[G]] * (
            batch * steps
            if PERS[TOTALS[G]] == PER_ROW
            else batch
            if PERS[TOTALS[G]] == PER_SAMPLE
            else batch * 0 + 1
        )
        if (block >= 0) & (block * TOTAL_BLOCK < size):
            entries = block * TOTAL_BLOCK + tl.arange(0, TOTAL_BLOCK)
            value = tl.zeros((TOTAL_BLOCK,), DTYPE)
            for copy in range(COPIES[G] * (batch if PERS[TOTALS[G]] == PER_CALL else 1)):
                value += tl.load(copies[G] + copy * size + entries, entries < size, other=0)
            tl.store(results[G] + entries, value, entries < size)
        block -= tl.cdiv(size, TOTAL_BLOCK)
