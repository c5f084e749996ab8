# ruff: noqa: F821
# mypy: ignore-errors
# A norm, forward and backward.
#
# A channel's positions are counted through the samples, and cut into chunks and then into parts. A program
# takes one part of WIDTH channels, in tiles of [BLOCK, WIDTH]. Where a chunk is one part, one launch runs all
# sweeps. Otherwise each launch runs one sweep and leaves a partial reduction for each part, which the next
# combines in a fixed order. If a formula reduces each sample, a part is a sample: its partial is the result.
#
# Sweeps and reductions are numbered through the forward and on through the backward.
#
#   REDUCTIONS[f]  SUM, AMAX or AMIN
#   EACH[f]        whether the reduction has a value for each sample
#   OPENS[s]       the first reduction of sweep s
#   SAVED          the number of reductions in the forward
#   OPERANDS[i]    the entry that per-channel operand i reads, and the entries of each channel
#   RESULT_AT[b][i], RESULT_ENTRIES[b][i], TRACKED[b][i]    the same for result i of pass b, and whether it
#                  is a tracked buffer
#   slots          the sizes of N and S, the numbers, the per-channel operands, then the reductions so far
#   uniforms(slots, s)              what sweep s needs that is the same at each position
#   terms(uniform, elements, s)     what its reductions take in, and what it stores
#   results(slots, backward)        the tracked statistics, or the gradients of the parameters

import triton
import triton.language as tl

# <maths>


@triton.jit(do_not_specialize=["samples", "length", "channels", "chunk", "span", "parts"])
def norm(
    dense,  # x, and in the backward the gradient of y
    sides,  # side inputs, [N, S]
    out,  # y, the gradient of x, or None
    numbers,
    operands,  # [C, entries] each
    totals,  # for the forward and the backward: [chunks, reductions, C]
    partials,  # the same: [chunks * parts, reductions, C]
    columns,  # [chunks, C, entries] or None for each result, in the launch that writes them
    momentum,  # if the tracked results are the buffers themselves, which that launch moves; or None
    count,  # of batches, which it adds one to; or None
    samples,
    length,  # S, in units of ALONG
    channels,  # C, in units of ACROSS
    chunk,  # samples in a chunk
    span,  # positions in a part, in units of ALONG
    parts,
    FIRST: tl.constexpr,  # this launch runs the sweeps from FIRST up to END
    END: tl.constexpr,
    PENDING: tl.constexpr,  # the first reduction that is still in parts
    COLUMNS: tl.constexpr,  # Triton 3.6 cannot take the length of a tuple that holds None
    WHOLE: tl.constexpr,
    BACKWARD: tl.constexpr,
    LAST: tl.constexpr,  # channels are innermost
    ALONG: tl.constexpr,  # the units tell the compiler which vector accesses are aligned
    ACROSS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    INDEX: tl.constexpr,
):
    tl.static_assert(len(dense) == 1 + BACKWARD)
    S, C = length.to(INDEX) * ALONG, channels.to(INDEX) * ACROSS
    program, blocks = tl.program_id(0).to(INDEX), tl.cdiv(C, WIDTH)
    c = (program % blocks * WIDTH + tl.arange(0, WIDTH))[None, :]
    if FIRST == END:
        group, part = program // blocks, tl.full((), 0, INDEX)
    else:
        group, part = program // blocks // parts, program // blocks % parts
    row, step = group * parts + part, span.to(INDEX) * ALONG
    N = tl.minimum(chunk, samples - group * chunk)
    if part * step >= N * S:
        return
    begin = group * chunk * S + part * step
    end = tl.minimum(begin + step, (group * chunk + N) * S)
    leads = (c < C) & (part == 0)

    slots = (N.to(DTYPE), S.to(DTYPE))
    for i in tl.static_range(len(numbers)):
        slots += (number(numbers[i]),)
    for i in tl.static_range(len(operands)):
        slots += (tl.load(operands[i] + c * OPERANDS[i][1] + OPERANDS[i][0], c < C).to(DTYPE),)
    for f in tl.static_range(tl.constexpr(OPENS[FIRST])):
        if EACH[f]:
            value = tl.load(entry(partials, row, c, C, f), c < C)
        elif f < PENDING:
            value = tl.load(entry(totals, group, c, C, f), c < C)
        else:
            value = combined(partials, group * parts, tl.cdiv(N * S, step), c, C, f, WIDTH)
            tl.store(entry(totals, group, c, C, f), value, leads)
        slots += (value,)

    for s in tl.static_range(FIRST, END):
        reduced = sweep(dense, sides, out, uniforms(slots, s), begin, end, c, S, C, s, LAST, BLOCK, WIDTH)
        for f in tl.static_range(tl.constexpr(OPENS[s]), tl.constexpr(OPENS[s + 1])):
            tl.store(entry(totals if WHOLE else partials, row, c, C, f), reduced[f - OPENS[s]], c < C)
        slots += reduced

    if COLUMNS > 0:
        values = results(slots, BACKWARD)
        for i in tl.static_range(COLUMNS):
            if columns[i] is not None:
                at = columns[i] + (group * C + c) * RESULT_ENTRIES[BACKWARD][i] + RESULT_AT[BACKWARD][i]
                put(at, values[i], leads, momentum, TRACKED[BACKWARD][i])
    if count is not None:  # noqa: SIM102
        if program == 0:
            tl.atomic_add(count, 1, sem="relaxed")


@triton.jit
def put(at, value, mask, momentum, MOVES: tl.constexpr):
    if momentum is not None and MOVES:
        value = tl.load(at, mask).to(DTYPE) * (1 - number(momentum)) + value * number(momentum)
        tl.debug_barrier()  # several threads may read each
    tl.store(at, value, mask)


@triton.jit
def sweep(
    dense, sides, out, uniform, begin, end, c, S, C,
    SWEEP: tl.constexpr, LAST: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    running = ()
    for f in tl.static_range(tl.constexpr(OPENS[SWEEP]), tl.constexpr(OPENS[SWEEP + 1])):
        running += (tl.full((BLOCK, WIDTH), neutral(REDUCTIONS[f]), DTYPE),)
    tiles = tl.cdiv(end - begin, BLOCK)
    for tile in range(tiles):
        # Every other sweep runs backwards, and so starts on what the last one left in the cache.
        p = (begin + (tiles - 1 - tile if SWEEP % 2 else tile) * BLOCK + tl.arange(0, BLOCK))[:, None]
        at = p * C + c if LAST else p + (p // S * (C - 1) + c) * S
        live = (p < end) & (c < C)
        elements = ()
        for i in tl.static_range(len(sides)):
            elements += (tl.load(sides[i] + p, p < end).to(DTYPE),)
        for i in tl.static_range(len(dense)):
            elements += (tl.load(dense[i] + at, live).to(DTYPE),)
        taken, stored = terms(uniform, elements, SWEEP)
        updated = ()
        for i in tl.static_range(len(taken)):
            updated += (
                tl.where(live, combine(running[i], taken[i], REDUCTIONS[OPENS[SWEEP] + i]), running[i]),
            )
        running = updated
        if out is not None and len(stored) > 0:
            tl.store(out + at, stored[0], live)
    reduced = ()
    for i in tl.static_range(len(running)):
        reduced += (reduce(running[i], 0, REDUCTIONS[OPENS[SWEEP] + i]),)
    return reduced


@triton.jit
def combined(partials, first, count, c, C, F: tl.constexpr, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = 256 if WIDTH <= 8 else 2048 // WIDTH
    running = tl.full((ROWS, WIDTH), neutral(REDUCTIONS[F]), DTYPE)
    for start in range(0, count, ROWS):
        part = (start + tl.arange(0, ROWS))[:, None]
        value = tl.load(
            entry(partials, first + part, c, C, F), (part < count) & (c < C), neutral(REDUCTIONS[F])
        )
        running = combine(running, value, REDUCTIONS[F])
    return reduce(running, 0, REDUCTIONS[F])


@triton.jit
def entry(tables, row, c, C, F: tl.constexpr):
    if F < SAVED:
        pointer = tables[0] + (row * SAVED + F) * C + c
    else:
        pointer = tables[1] + (row * (OPENS[-1] - SAVED) + F - SAVED) * C + c
    return pointer
