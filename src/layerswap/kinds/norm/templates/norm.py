# ruff: noqa: F821
# mypy: ignore-errors
# Every norm, forward and backward, over x[N, C, S].
#
# A channel's positions are counted through the samples, and cut into chunks and then into parts. A program
# takes one part of TAKES channels, in tiles of [BLOCK, WIDTH]. Where a chunk is one part, one launch runs all
# sweeps; if it is one tile too, that is HELD in registers. Otherwise each launch runs one sweep and leaves a
# partial reduction for each part, which the next combines in a fixed order. If a formula reduces each sample
# of a chunk, a part is a sample: its partial is the result.
#
# Sweeps and reductions are numbered through the forward and on through the backward.
#
#   REDUCTIONS[f]  SUM, AMAX or AMIN
#   EACH[f]        whether the reduction has a value for each sample
#   GROUPED[f]     whether it goes on over the channels of a group
#   OPENS[s]       the first reduction of sweep s
#   CENTRES[s]     how many of those are centres, as in schedule/centres.py. Each part picks its own.
#   CENTRE[f], DEVIATIONS[f]    for a centre and the sums about it: that centre, and Σ(x - centre); else -1
#   SCALE[f]       that of a sum of squares about a centre, or 0
#   SAVED          the number of reductions in the forward
#   SINGLE         whether each chunk is one sample; BY_SAMPLE, whether each part is
#   INPUTS[i], OUTPUTS[b][i]    DENSE, SIDE or SHARED, as `Stream` in maths.py; X is the place of x
#   OPERANDS[i]    the entry that per-channel operand i reads, the entries of each channel, and whether each
#                  sample has its own
#   RESULT_AT[b][i], RESULT_ENTRIES[b][i], TRACKED[b][i]    the same for result i of pass b, and whether it
#                  is a tracked buffer
#   slots          the numbers of rows and positions, the run-time numbers, the per-channel operands, then the
#                  reductions so far
#   uniforms(slots, s)              what sweep s needs that is the same at each position
#   terms(uniform, elements, s)     what its reductions take in, and what it stores
#   results(slots, backward)        the tracked statistics, or the gradients of the parameters

import triton
import triton.language as tl

DENSE = tl.constexpr(0)
SIDE = tl.constexpr(1)
ONLY_COMBINE = tl.constexpr(1)
ONLY_SWEEP = tl.constexpr(2)

# <maths>


@triton.jit(
    do_not_specialize=["samples", "length", "channels", "chunk", "span", "parts", "members", "repeats", "job"]
)
def norm(
    streams,  # the gradient of y comes last, and only in the backward
    outs,  # for each store its tensor or None. One that is not DENSE is [slabs, N, S], for `total`.
    numbers,
    operands,  # [C, entries] or [N, C] each
    totals,  # for the forward and the backward: [reductions, chunks, C]
    partials,  # the same: [reductions, chunks * parts, C]
    columns,  # [chunks, C, entries] or None for each result, in the launch that writes them
    momentum,  # if the tracked results are the buffers themselves, which that launch moves; or None
    share,  # a factor for the results, or None
    count,  # of batches, which it adds one to; or None
    samples,
    length,  # S, in units of ALONG
    channels,  # C, in units of ACROSS
    chunk,  # samples in a chunk
    span,  # positions in a part, in units of ALONG
    parts,
    members,  # channels in a group
    repeats,  # blocks of channels in a slab, which one program takes in turn
    job,  # many parts are combined in a launch of their own, which is this binary with another job
    FIRST: tl.constexpr,  # this launch runs the sweeps from FIRST up to END
    END: tl.constexpr,
    PENDING: tl.constexpr,  # the first reduction that is still in parts
    OUTS: tl.constexpr,  # Triton 3.6 cannot take the length of a tuple that holds None
    COLUMNS: tl.constexpr,
    WHOLE: tl.constexpr,
    HELD: tl.constexpr,
    SUMS: tl.constexpr,  # HELD, with stores that are summed over the channels
    BACKWARD: tl.constexpr,
    LAST: tl.constexpr,  # 1 if channels are innermost, 2 if they are in x alone
    ALONG: tl.constexpr,  # the units tell the compiler which vector accesses are aligned
    ACROSS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    TAKES: tl.constexpr,
    INDEX: tl.constexpr,
):
    tl.static_assert(TAKES <= WIDTH and (WHOLE or not HELD) and (HELD or not SUMS))
    S, C = length.to(INDEX) * ALONG, channels.to(INDEX) * ACROSS
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(C, TAKES)
    slabs = tl.cdiv(blocks, repeats) if SUMS else blocks
    MAY_SKIP: tl.constexpr = FIRST < END and OPENS[FIRST] > PENDING
    sweeps = job != ONLY_COMBINE if MAY_SKIP else tl.full((), 1, tl.int1)
    if FIRST == END:
        group, part = program // slabs, tl.full((), 0, INDEX)
    else:
        programs = tl.where(sweeps, parts, 1)
        group, part = program // slabs // programs, program // slabs % programs
    slab, row, step = program % slabs, group * parts + part, span.to(INDEX) * ALONG
    N = tl.minimum(chunk, samples - group * chunk)
    if part * step >= N * S:
        return
    begin = group * chunk * S + part * step
    end = tl.minimum(begin + step * sweeps.to(INDEX), (group * chunk + N) * S)
    chunks = tl.cdiv(samples, chunk).to(INDEX)
    rows = samples.to(INDEX) if BY_SAMPLE else chunks * parts
    sample = row if BY_SAMPLE else group
    sizes = (S, C, group, slab * samples * S)

    sums = ()
    for _ in tl.static_range(OUTS if SUMS else 0):
        sums += (tl.zeros((BLOCK, WIDTH), DTYPE),)
    for turn in range(tl.minimum(repeats, blocks - slab * repeats) if SUMS else 1):
        first = (slab * repeats + turn if SUMS else slab) * TAKES
        c = (first + tl.arange(0, WIDTH))[None, :]
        mine = c < (C if TAKES == WIDTH else tl.minimum(C, first + TAKES))
        leads = mine & (part == 0)

        slots = ((N * members).to(DTYPE), S.to(DTYPE))
        for i in tl.static_range(len(numbers)):
            slots += (number(numbers[i]),)
        for i in tl.static_range(len(operands)):
            slots += (operand(operands, sample, c, C, mine, i),)
        for f in tl.static_range(tl.constexpr(OPENS[FIRST])):
            if EACH[f]:
                slots += (tl.load(entry(partials, rows, row, c, C, f), mine),)
            elif f < PENDING:
                slots += (tl.load(entry(totals, chunks, group, c, C, f), mine),)
            else:
                total_at = entry(totals, chunks, group, c, C, f)
                if job == ONLY_SWEEP:
                    value = tl.load(total_at, mine)
                else:
                    centre = slots[len(slots) - f + CENTRE[f]] if CENTRE[f] >= 0 and CENTRE[f] < f else None
                    value = combined(
                        partials, rows, group * parts, N * S, step, members, centre, c, C, f, WIDTH
                    )
                    tl.store(total_at, value, leads)
                slots += (value,)

        held = ()
        if HELD:
            held = elements_at(streams, (begin + tl.arange(0, BLOCK))[:, None], end, c, mine, sizes, LAST)
        for s in tl.static_range(FIRST, END):
            if CENTRES[s] > 0:
                reduced = centred_sweep(
                    streams, outs, slots, members, begin, end, c, mine, sizes,
                    s, OUTS, WHOLE, LAST, BLOCK, WIDTH,
                )  # fmt: skip
            else:
                reduced, sums = sweep(
                    streams, held, outs, sums, uniforms(slots, s), members, begin, end, c, mine, sizes,
                    s, OUTS, WHOLE, HELD, BACKWARD, LAST, BLOCK, WIDTH,
                )  # fmt: skip
            slots += reduced
            for f in tl.static_range(tl.constexpr(OPENS[s]), tl.constexpr(OPENS[s + 1])):
                if WHOLE:
                    tl.store(entry(totals, chunks, group, c, C, f), reduced[f - OPENS[s]], mine)
                else:
                    tl.store(entry(partials, rows, row, c, C, f), reduced[f - OPENS[s]], mine)

        if COLUMNS > 0:
            values = results(slots, BACKWARD)
            for i in tl.static_range(COLUMNS):
                if columns[i] is not None:
                    at = columns[i] + (group * C + c) * RESULT_ENTRIES[BACKWARD][i] + RESULT_AT[BACKWARD][i]
                    put(at, values[i], leads & sweeps, momentum, share, TRACKED[BACKWARD][i])

    for i in tl.static_range(len(sums)):
        if outs[i] is not None and OUTPUTS[BACKWARD][i] != DENSE:
            store_sum(outs[i], sums[i], (begin + tl.arange(0, BLOCK))[:, None], end, sizes)
    if count is not None:  # noqa: SIM102
        if (program == 0) & sweeps:
            tl.atomic_add(count, 1, sem="relaxed")


@triton.jit
def operand(operands, sample, c, C, mine, I: tl.constexpr):  # noqa: E741
    at = sample * C + c if OPERANDS[I][2] else c * OPERANDS[I][1] + OPERANDS[I][0]
    return tl.load(operands[I] + at, mine).to(DTYPE)


@triton.jit
def put(at, value, mask, momentum, share, MOVES: tl.constexpr):
    if momentum is not None and MOVES:
        value = tl.load(at, mask).to(DTYPE) * (1 - number(momentum)) + value * number(momentum)
        tl.debug_barrier()  # several threads may read each
    if share is not None:
        value = value * number(share)
    tl.store(at, value, mask)


@triton.jit
def dense_at(p, c, sizes, LAST: tl.constexpr):
    S, C, sample, _ = sizes
    return p * C + c if LAST else p + ((sample if SINGLE else p // S) * (C - 1) + c) * S


@triton.jit
def elements_at(streams, p, end, c, mine, sizes, LAST: tl.constexpr):
    S, _, sample, _ = sizes
    elements = ()
    for i in tl.static_range(len(streams)):
        if INPUTS[i] == DENSE:
            at = dense_at(p, c, sizes, LAST == 1 or (LAST == 2 and i == X))
            elements += (tl.load(streams[i] + at, (p < end) & mine).to(DTYPE),)
        else:
            elements += (
                tl.load(streams[i] + (p if INPUTS[i] == SIDE else p - sample * S), p < end).to(DTYPE),
            )
    return elements


@triton.jit
def store_sum(out, values, p, end, sizes):
    tl.store(out + sizes[3] + p, tl.sum(values, 1, keep_dims=True), p < end)


@triton.jit
def sweep(
    streams, held, outs, sums, uniform, members, begin, end, c, mine, sizes, SWEEP: tl.constexpr,
    OUTS: tl.constexpr, WHOLE: tl.constexpr, HELD: tl.constexpr, BACKWARD: tl.constexpr, LAST: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    OPEN: tl.constexpr = OPENS[SWEEP] + CENTRES[SWEEP]
    running = ()
    for f in tl.static_range(OPEN, tl.constexpr(OPENS[SWEEP + 1])):
        running += (tl.full((BLOCK, WIDTH), neutral(REDUCTIONS[f]), DTYPE),)
    tiles = 1 if HELD else tl.cdiv(end - begin, BLOCK)
    for tile in range(tiles):
        # Every other sweep runs backwards, and so starts on what the last one left in the cache.
        p = (begin + (tiles - 1 - tile if SWEEP % 2 else tile) * BLOCK + tl.arange(0, BLOCK))[:, None]
        live = (p < end) & mine
        elements = held if HELD else elements_at(streams, p, end, c, mine, sizes, LAST)
        taken, stored = terms(uniform, elements, SWEEP)
        updated = ()
        for i in tl.static_range(len(taken)):
            updated += (tl.where(live, combine(running[i], taken[i], REDUCTIONS[OPEN + i]), running[i]),)
        running = updated
        for i in tl.static_range(len(stored) if OUTS > 0 else 0):
            if outs[i] is not None and OUTPUTS[BACKWARD][i] == DENSE:
                tl.store(outs[i] + dense_at(p, c, sizes, LAST == 1), stored[i], live)
            elif outs[i] is not None and not HELD:
                store_sum(outs[i], tl.where(live, stored[i], 0), p, end, sizes)
        if len(sums) > 0 and len(stored) > 0:
            added = ()
            for i in tl.static_range(len(sums)):
                added += (sums[i] + tl.where(live, stored[i], 0),)  # the compiler drops those never stored
            sums = added
    reduced = ()
    for i in tl.static_range(len(running)):
        value = reduce(running[i], 0, REDUCTIONS[OPEN + i])
        reduced += (over_group(value, members, OPEN + i, WIDTH) if WHOLE else value,)
    return reduced, sums


@triton.jit
def centred_sweep(
    streams, outs, slots, members, begin, end, c, mine, sizes, SWEEP: tl.constexpr, OUTS: tl.constexpr,
    WHOLE: tl.constexpr, LAST: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    # Round 0 sweeps one tile about zero, and round 1 all tiles about that tile's mean. Only if that lay too
    # far from the mean of all does round 2 sweep again. Returns the centres, and then the reductions.
    OPEN: tl.constexpr = OPENS[SWEEP]
    found, centres = (), ()
    for f in tl.static_range(OPEN, tl.constexpr(OPENS[SWEEP + 1])):
        found += (tl.zeros((1, WIDTH), DTYPE),)
        if CENTRE[f] == f:
            centres += (tl.zeros((1, WIDTH), DTYPE),)
    turn = tl.full((), 0, tl.int32)
    while turn < 3:
        stop = tl.where(turn == 0, tl.minimum(begin + BLOCK, end), end)
        reduced, _ = sweep(
            streams, (), outs, (), uniforms(slots + centres, SWEEP), members, begin, stop, c, mine, sizes,
            SWEEP, OUTS, WHOLE, False, 0, LAST, BLOCK, WIDTH,
        )  # fmt: skip
        found = centres + reduced
        means, off = (), tl.zeros((1, WIDTH), tl.float32)
        for f in tl.static_range(OPEN, tl.constexpr(OPENS[SWEEP + 1])):
            if CENTRE[f] >= 0:
                deviations = found[DEVIATIONS[f] - OPEN]
                count = tl.maximum(stop - begin, 1).to(DTYPE) * (members if WHOLE and GROUPED[f] else 1)
                if CENTRE[f] == f:
                    mean = found[f - OPEN] + deviations / count
                    means += (tl.where(tl.abs(mean) < float("inf"), mean, found[f - OPEN]),)
                elif SCALE[f] != 0:
                    scaled, squares = deviations * tl.full((), SCALE[f], DTYPE), found[f - OPEN]
                    off = tl.where(scaled * (scaled / count) > squares * MOST_CANCELLED, 1, off)
                    if SCALE[f] == 1:
                        off = tl.where(squares == float("inf"), 1, off)
        centres = means
        turn = tl.where((turn == 0) | (tl.max(off) > 0), turn + 1, 3)
    return found


@triton.jit
def over_group(value, members, F: tl.constexpr, WIDTH: tl.constexpr):
    if GROUPED[F]:
        own = tl.arange(0, WIDTH) // members
        alike = tl.where(own[:, None] == own[None, :], tl.trans(value), neutral(REDUCTIONS[F]))
        value = reduce(alike, 0, REDUCTIONS[F])
    return value


@triton.jit
def combined(
    partials, rows, first, length, step, members, centre, c, C, F: tl.constexpr, WIDTH: tl.constexpr
):
    # Each part has `step` of `length` positions. The parts' centres are averaged, and their sums moved there.
    ROWS: tl.constexpr = 256 if WIDTH <= 8 else 2048 // WIDTH
    running = tl.full((ROWS, WIDTH), neutral(REDUCTIONS[F]), DTYPE)
    count, each = tl.cdiv(length, step), members if GROUPED[F] else 1
    for start in range(0, count * each, ROWS):
        k = (start + tl.arange(0, ROWS))[:, None]
        row, channel = first + k // each, c // each * each + k % each if GROUPED[F] else c
        live = (k < count * each) & (c < C)
        value = tl.load(entry(partials, rows, row, channel, C, F), live, neutral(REDUCTIONS[F]))
        size = tl.minimum(step, length - k // each * step).to(DTYPE)
        if CENTRE[F] == F:
            value *= size / (length.to(DTYPE) * each)
        elif CENTRE[F] >= 0:
            own = tl.load(entry(partials, rows, row, channel, C, CENTRE[F]), live)
            offset = tl.where(live, own - centre, 0)
            if DEVIATIONS[F] == F:
                value += size * offset
            else:
                deviations = tl.load(entry(partials, rows, row, channel, C, DEVIATIONS[F]), live, 0)
                scale = tl.full((), SCALE[F], DTYPE)
                correction = (offset * scale) * ((2 * deviations + size * offset) * scale)
                value += maximum(correction, tl.full((), LOWEST, DTYPE))
        running = combine(running, value, REDUCTIONS[F])
    return reduce(running, 0, REDUCTIONS[F])


@triton.jit
def entry(tables, rows, row, c, C, F: tl.constexpr):
    if F < SAVED:
        pointer = tables[0] + (F * rows + row) * C + c
    else:
        pointer = tables[1] + ((F - SAVED) * rows + row) * C + c
    return pointer


@triton.jit(do_not_specialize=["height", "width"])
def total(parts, outs, height, width, COLUMNS: tl.constexpr):
    # Sums each of `parts`, [height, width], over its rows in a fixed order.
    ROWS: tl.constexpr = 2048 // COLUMNS
    column = (tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    for i in tl.static_range(len(parts)):
        running = tl.zeros((ROWS, COLUMNS), DTYPE)
        for start in range(0, height, ROWS):
            row = (start + tl.arange(0, ROWS).to(tl.int64))[:, None]
            running += tl.load(parts[i] + row * width + column, (row < height) & (column < width), 0)
        tl.store(outs[i] + column, tl.sum(running, 0, keep_dims=True), column < width)
