# ruff: noqa: F821, RUF005
# mypy: ignore-errors
# The whole loop of a recurrence in one launch. A step is a few *phases*, each of one or more jobs; see
# tiles.py.
#
# Program (i, j) takes every num_programs(0)-th tile of a job from the i-th, and every num_programs(1)-th tile
# of the batch from the j-th. Programs with the same j are a *group*; groups share nothing. A group's grid
# barrier comes in two halves: a phase *arrives* once it has stored what others need, and the next *waits*
# only when it has asked for what it needs of no other.
#
# With `twin`, the pointers of the layer's other direction, a second grid of programs (i, j, 1) runs that.
#
#   BLOCK_B, BLOCK_H   a tile's rows and columns
#   STARTS, ENDS       for each job, whether it is the first of its phase, and the last
#   WHOLE              whether it takes whole rows, which the programs of a group then share out
#   AHEAD              some jobs work on the next step too, so the loop starts a step early
#   SLICES             so many warps each sum a share of a dot's summed axis
#   HELD               the weights stay in shared memory. IN_FLIGHT of a summed axis is then loaded at once.
#   TENSOR_CORES       whether dots run on them, and not as multiply-adds
#   COOPERATIVE        a group has several programs that wait for each other, and so must all run at once

from collections import namedtuple

import triton
import triton.language as tl

# <maths>

TIMED_OUT = tl.constexpr("layerswap: a grid barrier timed out; set LAYERSWAP_COOPERATIVE=0 to do without")
Barrier = namedtuple("Barrier", "counters arrivals waits arrives")


@triton.jit(do_not_specialize=["present", "batch", "steps", "reverse", "packed"])
def recur(data, twin, numbers, starts, counters, present, batch, steps, reverse, packed):
    if len(twin) > 0:
        data = _either(tl.program_id(2) == 0, data, twin)
        counters += tl.program_id(2) * tl.num_programs(1) * SPACING
        reverse ^= tl.program_id(2)
    held = hold(data, tl.program_id(0))
    arrivals = tl.zeros((), tl.int32)  # a tensor in Triton's interpreter too
    step = arrivals - AHEAD
    after = _span(starts, step, batch, steps, reverse, packed)
    last = _span(starts, step + 1, batch, steps, reverse, packed)
    while step < steps:
        here, after, last = after, last, _span(starts, step + 2, batch, steps, reverse, packed)
        for JOB in tl.static_range(JOBS):
            _all_tiles(data, numbers, present, batch, (here, after, last), held, counters, arrivals, JOB)
            arrivals += ENDS[JOB]
        step += 1


@triton.jit
def _either(first, data, twin):
    chosen = ()
    for i in tl.static_range(len(data)):
        chosen += (tl.where(first, data[i], twin[i]),)
    return chosen


@triton.jit
def _span(starts, step, batch, steps, reverse, packed):
    # The rows of the step-th step taken, of which there are none before the first or after the last.
    time = tl.where(reverse != 0, steps - 1 - step, step).to(tl.int64)
    taken = (step >= 0) & (step < steps)
    start = tl.load(starts + time, taken & (packed != 0), time * batch)
    end = tl.load(starts + time + 1, taken & (packed != 0), (time + 1) * batch)
    return Span(start, tl.where(taken, end - start, 0).to(tl.int32), (step + 3) % 3 * batch)


@triton.jit
def _all_tiles(data, numbers, present, batch, spans, held, counters, arrivals, JOB: tl.constexpr):
    # A program with no tile runs one that is all masked, to take part in the barrier.
    SHARED_ROWS: tl.constexpr = WHOLE[JOB] and COOPERATIVE
    COUNT: tl.constexpr = BLOCK_B if SHARED_ROWS else TILES[JOB]
    rows = tl.maximum(spans[0].rows, spans[1].rows) if AHEAD else spans[0].rows
    top, tile = tl.program_id(1) * BLOCK_B, tl.program_id(0)
    first, more = tile >= 0, tile >= 0
    while more:
        wraps = tile + tl.num_programs(0) >= COUNT
        next_top = tl.where(wraps, top + tl.num_programs(1) * BLOCK_B, top)
        more = next_top < rows
        if SHARED_ROWS:
            b = tl.where(tile < COUNT, top + tile, batch) + tl.zeros((1, 1), tl.int32)
        else:
            b = top + tl.arange(0, BLOCK_B)[:, None]
        barrier = Barrier(
            counters, arrivals, first & (STARTS[JOB] != 0), (next_top >= rows) & (ENDS[JOB] != 0)
        )
        job(data, numbers, present, batch, spans, b, tile, held, barrier, JOB)
        top, tile = next_top, tl.where(wraps, tl.program_id(0), tile + tl.num_programs(0))
        first = tile < 0


@triton.jit
def product(rows, live, columns, inside, held, DOWN: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    # The vectors that start at `rows` [BLOCK_B, 1], times each block of weights whose `columns` start there.
    COUNT: tl.constexpr = len(columns)
    WIDTH: tl.constexpr = inside.shape[1]
    sums = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((SLICES, BLOCK_B, WIDTH) if SLICES > 1 else (BLOCK_B, WIDTH), DTYPE),)
    if len(held) > 0:
        # Each load waits for L2, so as many as the registers hold are on their way together.
        lefts = ()
        for i in tl.static_range(min(len(held), max(2, IN_FLIGHT // CHUNK))):
            lefts += (_left(rows, live, i * CHUNK, DEPTH, CHUNK),)
        for i in tl.static_range(len(held)):
            added = ()
            for g in tl.static_range(COUNT):
                added += (_dot(lefts[i], held[i][g], sums[g]),)
            sums = added
            if len(lefts) < len(held):
                lefts += (_left(rows, live, len(lefts) * CHUNK, DEPTH, CHUNK),)
    else:
        for first in range(0, DEPTH, CHUNK):
            a = _left(rows, live, first, DEPTH, CHUNK)
            # Five blocks at once would not fit the registers. Without tensor cores they are short, and do.
            blocks, added = (), ()
            for g in tl.static_range(0 if TENSOR_CORES else COUNT):
                blocks += (_right(columns[g], inside, first, DOWN, DEPTH, CHUNK),)
            for g in tl.static_range(COUNT):
                if TENSOR_CORES:
                    blocks += (_right(columns[g], inside, first, DOWN, DEPTH, CHUNK),)
                added += (_dot(a, blocks[g], sums[g]),)
            sums = added
    if SLICES > 1:
        sums = _sum_slices(sums)
    return sums


@triton.jit
def spread(sums, pointers, never):
    # Triton lays the maths out as the last load or dot before it. A sum over slices lies whole in every warp,
    # so each would do all the maths; a load that no thread performs spreads the tile over the threads again.
    nothing = tl.load(pointers, never, 0.0)
    found = ()
    for g in tl.static_range(len(sums)):
        found += (sums[g] + nothing,)
    return found


@triton.jit
def _sum_slices(gates):
    # tl.sum would shuffle, and wait at several barriers for each gate. This is one exchange through shared
    # memory for JOINED gates, and then a sum in registers.
    totals = ()
    for g in tl.static_range(0, len(gates), JOINED):
        if min(JOINED, len(gates) - g) == 1:
            totals += (_summed(tl.permute(gates[g], (1, 2, 0)), ()),)
        elif min(JOINED, len(gates) - g) == 2:
            totals += tl.split(_summed(tl.permute(tl.join(gates[g], gates[g + 1]), (1, 2, 3, 0)), (2,)))
        else:
            last = gates[min(g + 3, len(gates) - 1)]
            four = tl.join(tl.join(gates[g], gates[g + 2]), tl.join(gates[g + 1], last))
            even, odd = tl.split(_summed(tl.permute(four, (1, 2, 3, 4, 0)), (2, 2)))
            first, third = tl.split(even)
            second, fourth = tl.split(odd)
            totals += (first, second, third, fourth) if len(gates) - g > 3 else (first, second, third)
    return totals


@triton.jit
def _summed(halves, GATES: tl.constexpr):
    # Over the last axis of [BLOCK_B, BLOCK_H, *GATES, SLICES].
    for level in tl.static_range(1, HALVINGS + 1):
        even, odd = tl.split(tl.reshape(halves, (BLOCK_B, BLOCK_H) + GATES + (SLICES >> level, 2)))
        halves = even + odd
    return tl.reshape(halves, (BLOCK_B, BLOCK_H) + GATES)


@triton.jit
def _dot(a, b, total):
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=DTYPE)


@triton.jit
def hold_weights(columns, inside, DOWN: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    held = ()
    for first in tl.static_range(0, DEPTH, CHUNK):
        blocks = ()
        for g in tl.static_range(len(columns)):
            blocks += (_right(columns[g], inside, first, DOWN, DEPTH, CHUNK),)
        held += (blocks,)
    return held


@triton.jit
def _left(rows, live, first, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    k = tl.expand_dims(_depths(CHUNK) + first, -2)
    return _rounded(tl.load(rows + k, live & (k < DEPTH), 0.0, cache_modifier=".cg"))


@triton.jit
def _right(columns, inside, first, DOWN: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    k = tl.expand_dims(_depths(CHUNK) + first, -1)
    weights = tl.load(columns + k * DOWN, inside & (k < DEPTH), 0.0)
    return _rounded(weights) if HELD else weights  # the launch code has rounded those that stream


@triton.jit
def _rounded(x):
    # Tensor cores cut off the bits that TF32 lacks, which would shrink the state a little at every step.
    # Triton moves a pure operation past shared memory. That suits a pipelined loop, but not held weights.
    if PRECISION == "tf32":
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, not HELD, 1)
    return x


@triton.jit
def _depths(CHUNK: tl.constexpr):
    # A 16 × 16 tile is one warp's work, so the warps share out the summed axis, as the batch of a 3-D dot.
    k = tl.arange(0, CHUNK // SLICES)
    if SLICES > 1:
        k = tl.arange(0, SLICES)[:, None] * (CHUNK // SLICES) + k[None, :]
    return k


@triton.jit
def _counter(counters):
    return counters + tl.program_id(1) * SPACING


@triton.jit
def arrive(barrier):
    if barrier.arrives:
        tl.debug_barrier()
        if COOPERATIVE:
            tl.atomic_add(_counter(barrier.counters), 1, sem="release", scope="gpu")


@triton.jit
def wait(barrier):
    # Until the whole group has arrived this often, but not for ever.
    if COOPERATIVE:  # noqa: SIM102
        if barrier.waits:
            counter, everyone = _counter(barrier.counters), barrier.arrivals.to(tl.int64) * tl.num_programs(0)
            seen, polls = tl.zeros((), tl.int64), 0
            while (seen < everyone) & (polls < MAX_SPINS):
                seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
                polls += 1
            # The host never waits for a kernel, so only this can raise before anything reads the results.
            tl.device_assert(seen >= everyone, TIMED_OUT)
            tl.debug_barrier()
