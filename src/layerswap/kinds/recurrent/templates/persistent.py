# ruff: noqa: F821
# mypy: ignore-errors
# The whole recurrence of an LSTM in one launch: at each step a matrix product, then the cell in cell.py. The
# input's projection and the gradients of the weights are whole-sequence products outside.
#
# Program (i, j) takes every num_programs(0)-th tile of hidden units from the i-th, and every
# num_programs(1)-th tile of the batch from the j-th. Programs with the same j are a *group*; groups share
# nothing. A step has up to three *phases*, with a grid barrier across the group after each:
#
#   forward    U h and the cell; if PROJECTED, then the projection
#   backward   if PROJECTED, the gradient of the projected h; then the gradient of h and the cell
#
#   SPLIT                the cell needs whole rows and a tile is narrower, so it is a phase of its own
#   BLOCK_B, BLOCK_H     a tile's rows and units; WHOLE is a power of two that holds a row
#   CHUNK_*              how much of a summed axis one dot takes; SLICES warps each sum a share of it
#   HELD                 a program has one tile of units, and loads its weights once
#   COOPERATIVE          a group has several programs, which all run at once

import triton
import triton.language as tl

# <maths>

LOST = tl.constexpr(1 << 62)  # set in a group's counter by a program that has waited too long


@triton.jit(do_not_specialize=["arrived", "batch", "rows", "steps", "reverse", "packed"])
def recur(data, numbers, arrived, batch, rows, steps, reverse, packed, BACKWARD: tl.constexpr):
    tl.static_assert(len(data.states) == 1 + STATES)
    PHASES: tl.constexpr = 1 + SPLIT + PROJECTED
    PRODUCT: tl.constexpr = PROJECTED if BACKWARD else 0
    held = ()
    if HELD:
        units = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
        if not BACKWARD:
            held = _hold(data.weight, units, GATES, FED, CHUNK_FED)
        elif PROJECTED:
            held = _hold(data.weight, units, 1, FED, CHUNK_FED)
        else:
            held = _hold(data.weight, units, 1, GATES * HIDDEN, CHUNK_GATES)

    tick = 0
    while tick < steps * PHASES:
        step, phase = tick // PHASES, tick % PHASES
        if BACKWARD:
            step = steps - 1 - step
        here = _span(data.starts, step, batch, steps, reverse, packed)
        after = _span(data.starts, step + 1, batch, steps, reverse, packed)
        tile = tl.program_id(1) * BLOCK_B
        while tile < here.rows:
            b = tile + tl.arange(0, BLOCK_B)[:, None]
            if phase == PRODUCT:
                column = tl.program_id(0) * BLOCK_H
                while column < HIDDEN:
                    n = column + tl.arange(0, BLOCK_H)[None, :]
                    if SPLIT:
                        _pass_on(data, here, after, b, n, held, BACKWARD)
                    elif BACKWARD:
                        backward_cell(data, numbers, arrived, here, after, b, n, held)
                    else:
                        forward_cell(data, numbers, here, after, b, n, held)
                    column += tl.num_programs(0) * BLOCK_H
            elif phase == PRODUCT + SPLIT:
                if SPLIT:
                    _whole_rows(data, numbers, arrived, here, after, tile, BACKWARD)
            elif PROJECTED:
                _project(data, here, after, b, BACKWARD)
            tile += tl.num_programs(1) * BLOCK_B
        tick += 1
        tl.debug_barrier()
        if COOPERATIVE:  # noqa: SIM102
            if tick < steps * PHASES:
                _grid_barrier(data.counters, tick)
    if COOPERATIVE:
        _poison_if_lost(data, batch, rows, BACKWARD)


@triton.jit
def _span(starts, step, batch, steps, reverse, packed):
    # The rows of the step-th step taken, of which there are none after the last.
    time = tl.where(reverse != 0, steps - 1 - step, step).to(tl.int64)
    listed = (step < steps) & (packed != 0)
    start = tl.load(starts + time, listed, time * batch)
    end = tl.load(starts + time + 1, listed, (time + 1) * batch)
    return Span(start, tl.where(step < steps, end - start, 0).to(tl.int32))


@triton.jit
def into_cell(data, here, after, b, n, held, BACKWARD: tl.constexpr):
    # The product that the cell takes: U h for each gate, or the gradient that later steps give its h.
    if not BACKWARD:
        sums = _product(data.states[0], here, b, data.weight, n, held, GATES, HIDDEN, FED, CHUNK_FED)
    elif PROJECTED:
        sums = _product(data.dfed, here, b, data.weight, n, held, 1, HIDDEN, FED, CHUNK_FED)
    else:
        sums = _product(data.dhidden, after, b, data.weight, n, held, 1, HIDDEN, GATES * HIDDEN, CHUNK_GATES)
    # Triton lays the cell out as the last load or dot before it. A sum over slices lies whole in every warp,
    # so each would do all the maths; a load that no thread performs spreads the tile over the threads again.
    nothing = tl.load(at(data.gates, b, n, HIDDEN), b >= here.rows + BLOCK_B, 0.0)
    spread = ()
    for g in tl.static_range(len(sums)):
        spread += (sums[g] + nothing,)
    return spread


@triton.jit
def _pass_on(data, here, after, b, n, held, BACKWARD: tl.constexpr):
    sums = into_cell(data, here, after, b, n, held, BACKWARD)
    for g in tl.static_range(len(sums)):
        tl.store(
            at(data.passed, b, n, len(sums) * HIDDEN) + g * HIDDEN, sums[g], (b < here.rows) & (n < HIDDEN)
        )


@triton.jit
def _whole_rows(data, numbers, arrived, here, after, tile, BACKWARD: tl.constexpr):
    sample = tile + tl.program_id(0)
    while sample < tl.minimum(tile + BLOCK_B, here.rows):
        b, n = sample + tl.zeros((1, 1), tl.int32), tl.arange(0, WHOLE)[None, :]
        if BACKWARD:
            backward_cell(data, numbers, arrived, here, after, b, n, ())
        else:
            forward_cell(data, numbers, here, after, b, n, ())
        sample += tl.num_programs(0)


@triton.jit
def _project(data, here, after, b, BACKWARD: tl.constexpr):
    # Only for samples that go on: the launch code deals with each one's last step.
    column = tl.program_id(0) * BLOCK_H
    while column < FED:
        n = column + tl.arange(0, BLOCK_H)[None, :]
        valid = (b < here.rows) & (b < after.rows) & (n < FED)
        if BACKWARD:
            sums = _product(data.dhidden, after, b, data.outer, n, (), 1, FED, GATES * HIDDEN, CHUNK_GATES)
            tl.store(at(data.dfed, here.start + b, n, FED), sums[0], valid)
        else:
            sums = _product(
                data.finals[0], Span(0, here.rows), b, data.outer, n, (), 1, FED, HIDDEN, CHUNK_HIDDEN
            )
            tl.store(at(data.states[0], after.start + b, n, FED), sums[0], valid)
        column += tl.num_programs(0) * BLOCK_H


@triton.jit
def _product(
    left, span, b, weight, n, held,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    # Rows b of a span of left [rows, DEPTH], times rows n of each block of weight [COUNT, WIDTH, DEPTH].
    rows, live = at(left, span.start + b, 0, DEPTH), b < span.rows
    sums = ()
    for _ in tl.static_range(COUNT):
        sums += (tl.zeros((SLICES, BLOCK_B, BLOCK_H) if SLICES > 1 else (BLOCK_B, BLOCK_H), DTYPE),)
    if len(held) > 0:
        a = _left(rows, live, 0, DEPTH, CHUNK)
        for i in tl.static_range(len(held)):
            ahead = _left(rows, live, (i + 1) * CHUNK, DEPTH, CHUNK)  # on its way during the dots
            added = ()
            for g in tl.static_range(COUNT):
                added += (_dot(a, held[i][g], sums[g]),)
            a, sums = ahead, added
    else:
        for first in range(0, DEPTH, CHUNK):
            a = _left(rows, live, first, DEPTH, CHUNK)
            added = ()
            for g in tl.static_range(COUNT):  # five blocks at once would not fit the registers
                added += (
                    _dot(a, _right(weight + g * WIDTH * DEPTH, n, first, WIDTH, DEPTH, CHUNK), sums[g]),
                )
            sums = added
    totals = ()
    for g in tl.static_range(COUNT):
        totals += (_sum_slices(sums[g]) if SLICES > 1 else sums[g],)
    return totals


@triton.jit
def _sum_slices(slices):
    # tl.sum would shuffle, and wait at several barriers for each gate. This is one exchange, then registers.
    halves = tl.permute(slices, (1, 2, 0))
    for level in tl.static_range(1, HALVINGS + 1):
        even, odd = tl.split(tl.reshape(halves, (BLOCK_B, BLOCK_H, SLICES >> level, 2)))
        halves = even + odd
    return tl.reshape(halves, (BLOCK_B, BLOCK_H))


@triton.jit
def _dot(a, b, total):
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=DTYPE)


@triton.jit
def _hold(weight, n, COUNT: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    held = ()
    for first in tl.static_range(0, DEPTH, CHUNK):
        blocks = ()
        for g in tl.static_range(COUNT):
            blocks += (_right(weight + g * HIDDEN * DEPTH, n, first, HIDDEN, DEPTH, CHUNK),)
        held += (blocks,)
    return held


@triton.jit
def _left(rows, live, first, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    k = tl.expand_dims(_depths(CHUNK) + first, -2)
    return tl.load(rows + k, live & (k < DEPTH), 0.0, cache_modifier=".cg")


@triton.jit
def _right(block, n, first, WIDTH: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    k = tl.expand_dims(_depths(CHUNK) + first, -1)
    return tl.load(at(block, n, k, DEPTH), (n < WIDTH) & (k < DEPTH), 0.0)


@triton.jit
def _depths(CHUNK: tl.constexpr):
    # A 16 × 16 tile is one warp's work, so the warps share out the summed axis, as the batch of a 3-D dot.
    k = tl.arange(0, CHUNK // SLICES)
    if SLICES > 1:
        k = tl.arange(0, SLICES)[:, None] * (CHUNK // SLICES) + k[None, :]
    return k


@triton.jit
def _counter(counters):
    return counters + (1 + tl.program_id(1)) * SPACING


@triton.jit
def _grid_barrier(counters, arrivals):
    # Waits until the whole group has come this often, but not for ever. LOST ends all later waits too.
    counter, everyone = _counter(counters), arrivals.to(tl.int64) * tl.num_programs(0)
    seen = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    polls = 0
    while (seen < everyone) & (polls < MAX_SPINS):
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        polls += 1
    if seen < everyone:
        tl.atomic_or(counter, LOST, sem="relaxed", scope="gpu")
    tl.debug_barrier()


@triton.jit
def _poison_if_lost(data, batch, rows, BACKWARD: tl.constexpr):
    # The last program to leave does it, so that no other can write a number over the NaN.
    lost = tl.atomic_add(_counter(data.counters), 0, sem="relaxed", scope="gpu") >= LOST
    ticket = 1 + (lost.to(tl.int64) << 32)
    tickets = tl.atomic_add(data.counters, ticket, sem="acq_rel", scope="gpu") + ticket
    if (tickets.to(tl.int32) == tl.num_programs(0) * tl.num_programs(1)) & (tickets >> 32 > 0):
        tl.debug_barrier()
        if BACKWARD:
            _poison(data.dgates, rows, GATES * HIDDEN)
            _poison(data.dhidden, rows, GATES * HIDDEN)
            for i in tl.static_range(1 + STATES):
                _poison(data.carried[i], batch, HIDDEN)
            for i in tl.static_range(len(data.sums)):
                _poison(data.sums[i], batch, LEARNED[i] * HIDDEN)
            if PROJECTED:
                _poison(data.dfed, rows, FED)
        else:
            _poison(data.y, rows, HIDDEN)
            _poison(data.gates, rows, GATES * HIDDEN)
            for i in tl.static_range(1 + STATES):
                _poison(data.finals[i], batch, HIDDEN)


@triton.jit
def _poison(pointer, rows, WIDTH: tl.constexpr):
    done, count = tl.zeros((), tl.int64), rows.to(tl.int64) * WIDTH
    while done < count:
        index = done + tl.arange(0, 1024)
        tl.store(pointer + index, tl.full((1024,), float("nan"), DTYPE), index < count)
        done += 1024
