# ruff: noqa: F821, RUF005
# mypy: ignore-errors
# A depthwise convolution, forward and backward, in three dimensions of which the first two may be absent.
#
# A tile is [BLOCK, WIDTH]: strips by channels. A strip is STRIP adjacent outputs along the last axis, kept
# as a tuple, so that each input column is loaded once and serves every tap that covers it. Loads are vectors
# across the channels if those are innermost (LAST), and otherwise SPAN aligned columns, taken apart in
# registers. Only one group of taps, a row of the kernel or GROUP taps of it, is unrolled.
#
# In `forward` and `at_inputs` a thread takes the strips of BAND adjacent rows, in one tuple.
# All groups are then unrolled, so that the compiler merges the loads that the rows have in common.
#
# The backward needs no atomics. `at_outputs` computes the fields, which are all that the gradients need to
# know of an output position, and sums the parameters' terms; `at_inputs` gathers the gradient of x from them.
#
#   SIZE, STRIDE, BEFORE, DILATION    the window, along each of the three axes
#   OFFSETS[p]     the columns that pattern p wants, from the start of a strip
#   STARTS[p]      where its loads start, and PLACES[p] which loaded column each offset is (-1: none)
#                  Patterns: OWN and WIDE are a strip of outputs and of inputs, UNDER the inputs under a group
#                  of taps, OVER the outputs over it; then one for each of PICKS and one for each of PLACED
#   PICKS          the rows of the taps that the formula reads singly, such as the centre
#   PLACED         the rows of the taps that get a gradient of their own, from the first fields
#   REDUCTIONS, OPENS   SUM, AMAX or AMIN for each reduction, and the first reduction of each sweep
#   slots          for each output: the per-channel values, the picks, the gradient of y, then reductions
#   of_channel(given)                  the per-channel values, from the numbers and the operands
#   uniforms(slots, s), terms(uniform, tap, s)    what sweep s needs at all taps, and its reductions' terms
#   output(slots)                      y
#   outer(slots)                       the fields, and the terms of the totals that have no taps
#   tap_terms(channel, fields, tap)    the terms of the totals that have; `tap` is x and then the tables
#   spread(channel, fields, tap)       what one output gives to the gradient of x at one tap

import triton
import triton.language as tl

# <maths>

OWN = tl.constexpr(0)
WIDE = tl.constexpr(1)
UNDER = tl.constexpr(2)
OVER = tl.constexpr(3)
SIZES = ["N", "C", "D", "H", "W", "OD", "OH", "OW"]


@triton.jit(do_not_specialize=SIZES)
def forward(x, tables, numbers, operands, y, N, C, D, H, W, OD, OH, OW, INDEX: tl.constexpr):
    inputs, outputs = extent(C, D, H, W, 1, INDEX), extent(C, OD, OH, OW, MULTIPLIER, INDEX)
    c, tile = channels(outputs[0], INDEX)
    place, live = locate(tile, N, c, outputs, STRIP, BAND)
    slots = opening(x, inputs, place, live, per_channel(numbers, operands, c, outputs[0]), BAND)
    slots = sweeps(x, tables, inputs, place, live, slots, 0, FORWARD_SWEEPS)
    values = ()
    for r in tl.static_range(len(slots)):
        values += output(slots[r])
    write(y, outputs, place, live, values, BAND)


@triton.jit(do_not_specialize=[*SIZES, "parts"])
def at_outputs(
    x, tables, numbers, operands, grad, fields, partials, parts, N, C, D, H, W, OD, OH, OW,
    COMPUTE: tl.constexpr,  # compute the fields and the totals without taps; otherwise read the fields
    HELD: tl.constexpr,  # the groups whose totals one program holds: all, one or none
    INDEX: tl.constexpr,
):  # fmt: skip
    inputs, outputs = extent(C, D, H, W, 1, INDEX), extent(C, OD, OH, OW, MULTIPLIER, INDEX)
    c, part = channels(outputs[0], INDEX)
    first = tl.full((), 0, INDEX)
    if HELD == 1:
        first, part = part % GROUPS, part // GROUPS
    channel = per_channel(numbers, operands, c, outputs[0])
    plain, tapped = zeros(PLAIN_TOTALS if COMPUTE else 0), zeros(HELD * GROUP * TAP_TOTALS)
    for tile in range(part, tl.cdiv(N * outputs[1] * outputs[2] * tl.cdiv(outputs[3], STRIP), BLOCK), parts):
        place, live = locate(tile, N, c, outputs, STRIP, 1)
        real = inside(outputs, place[4], live, OWN)
        if COMPUTE:
            slots = opening(x, inputs, place, live, channel, 1)
            slots = extended(slots, read(grad, outputs, place, live, OWN))
            slots = sweeps(x, tables, inputs, place, live, slots, FORWARD_SWEEPS, ALL_SWEEPS)
            known = ()
            for r in tl.static_range(STRIP):
                values, taken = outer(slots[r])
                known += (values,)
                plain = added(plain, taken, real[r])
            for f in tl.static_range(len(fields)):
                if not IS_GRAD[f]:
                    write(fields[f], outputs, place, live & (first == 0), column(known, f), 1)
        else:
            known = read_fields(fields, outputs, place, live, OWN)
        updated = ()
        for g in tl.static_range(HELD):
            xs = under(x, inputs, place, live, first + g, 0)
            for j in tl.static_range(GROUP):
                running = ()
                for t in tl.static_range(TAP_TOTALS):
                    running += (tapped[(g * GROUP + j) * TAP_TOTALS + t],)
                row = table_row(tables, c, outputs[0], first + g, j)
                for r in tl.static_range(STRIP):
                    running = added(
                        running, tap_terms(channel, known[r], (xs[j * STRIP + r],) + row), real[r]
                    )
                updated += running
        tapped = updated

    # One row of `partials` for each part: [C] for each total without taps, then [C, K] for each other.
    count = outputs[0]
    partials += part.to(tl.int64) * count * (len(plain) + (TAPS * TAP_TOTALS if HELD > 0 else 0))
    for t in tl.static_range(len(plain)):
        tl.store(partials + t * count + c, reduce(plain[t], 0, SUM), (c < count) & (first == 0))
    for g in tl.static_range(HELD):
        for j in tl.static_range(GROUP):
            k, exists = tap_at(first + g, j)
            for t in tl.static_range(TAP_TOTALS):
                at = (len(plain) + t * TAPS) * count + c * TAPS + k
                total = reduce(tapped[(g * GROUP + j) * TAP_TOTALS + t], 0, SUM)
                tl.store(partials + at, total, (c < count) & exists)


@triton.jit(do_not_specialize=SIZES)
def at_inputs(x, tables, numbers, operands, fields, out, N, C, D, H, W, OD, OH, OW, INDEX: tl.constexpr):
    COLUMNS: tl.constexpr = STRIP * STRIDE[2]  # so that it is known here which taps reach which column
    inputs, outputs = extent(C, D, H, W, 1, INDEX), extent(C, OD, OH, OW, MULTIPLIER, INDEX)
    c, tile = channels(inputs[0], INDEX)
    place, live = locate(tile, N, c, inputs, COLUMNS, BAND)
    xs, sums = (), zeros(BAND * COLUMNS)
    for row in tl.static_range(BAND):
        own_place, exists = below(place, inputs, live, row)
        xs += read(x, inputs, own_place, exists, WIDE)
    for copy in range(MULTIPLIER):
        own = c * MULTIPLIER + copy if MULTIPLIER > 1 else c
        channel = per_channel(numbers, operands, own, outputs[0])
        for group in tl.range(0, GROUPS, loop_unroll_factor=UNROLL):
            kd, kh, kw = corner(group)
            known, real = (), ()
            for row in tl.static_range(BAND):
                above, reached = over(place, own, outputs, live, kd, kh, kw, row)
                known += (read_fields(fields, outputs, above, reached, OVER),)
                real += (inside(outputs, above[4], reached, OVER),)
            for j in tl.static_range(GROUP):
                weights, is_tap = table_row(tables, own, outputs[0], group, j), tap_at(group, j)[1]
                updated = ()
                for row in tl.static_range(BAND):
                    for r in tl.static_range(COLUMNS):
                        total = sums[row * COLUMNS + r]
                        if PLACES[OVER][j * COLUMNS + r] >= 0:
                            tap = (xs[row * COLUMNS + r],) + weights
                            term = spread(channel, known[row][j * COLUMNS + r], tap)[0]
                            total = tl.where(real[row][j * COLUMNS + r] & is_tap, total + term, total)
                        updated += (total,)
                sums = updated
        for i in tl.static_range(PLACED_COUNT):
            values = ()
            for row in tl.static_range(BAND):
                there, hit = over(place, own, outputs, live, PLACED[i][0], PLACED[i][1], 0, row)
                values += read(fields[i], outputs, there, hit, OVER + 1 + PICK_COUNT + i)
            sums = added(sums, values, tl.full((), 1, tl.int1))
    write(out, inputs, place, live, sums, BAND)


@triton.jit
def opening(x, inputs, place, live, channel, ROWS: tl.constexpr):
    slots = ()
    for _ in tl.static_range(ROWS * STRIP):
        slots += (channel,)
    for i in tl.static_range(PICK_COUNT):
        picked = ()
        for row in tl.static_range(ROWS):
            picked += padded(x, inputs, place, live, PICKS[i][0], PICKS[i][1], 0, row, OVER + 1 + i)
        slots = extended(slots, picked)
    return slots


@triton.jit
def sweeps(x, tables, inputs, place, live, slots, FIRST: tl.constexpr, END: tl.constexpr):
    for s in tl.static_range(FIRST, END):
        slots = sweep(x, tables, inputs, place, live, slots, s)
    return slots


@triton.jit
def sweep(x, tables, inputs, place, live, slots, SWEEP: tl.constexpr):
    uniform, running, start = (), (), ()
    for f in tl.static_range(tl.constexpr(OPENS[SWEEP]), tl.constexpr(OPENS[SWEEP + 1])):
        start += (tl.full((BLOCK, WIDTH), neutral(REDUCTIONS[f]), DTYPE),)
    for r in tl.static_range(len(slots)):
        uniform += (uniforms(slots[r], SWEEP),)
        running += (start,)
    for group in tl.range(0, GROUPS, loop_unroll_factor=UNROLL):
        xs = ()
        for row in tl.static_range(len(slots) // STRIP):
            xs += (under(x, inputs, place, live, group, row),)
        for j in tl.static_range(GROUP):
            weights, exists = (
                table_row(tables, place[1], inputs[0] * MULTIPLIER, group, j),
                tap_at(group, j)[1],
            )
            updated = ()
            for r in tl.static_range(len(slots)):
                taken = terms(uniform[r], (xs[r // STRIP][(j - r // STRIP) * STRIP + r],) + weights, SWEEP)
                reductions = ()
                for i in tl.static_range(len(taken)):
                    value = combine(running[r][i], taken[i], REDUCTIONS[OPENS[SWEEP] + i])
                    reductions += (tl.where(exists, value, running[r][i]),)
                updated += (reductions,)
            running = updated
    finished = ()
    for r in tl.static_range(len(slots)):
        finished += (slots[r] + running[r],)
    return finished
