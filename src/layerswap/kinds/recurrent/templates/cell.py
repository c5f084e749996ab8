# ruff: noqa: F821
# mypy: ignore-errors
# One step of a cell on a tile of samples `b` [rows, 1] and hidden units `n` [1, units]. `data` is the launch
# code's `Data`; `here` is the `Span` of this step's rows, and `after` that of the step taken next.
#
#   HIDDEN, FED, GATES   units, the size of the h that is fed back, and gates
#   STATES               states besides h
#   UNITS, LEARNED       for each parameter, its rows of HIDDEN units; the same for those that get a gradient
#   REDUCTIONS           sums and extremes over the hidden units, which the forward saves
#   SEPARATE             the cell sees W x, U h and the bias, and not their sum
#   SPLIT                its product is waiting in `data.passed`; otherwise `into_cell` computes it
#   SINGLE               there is one step, so the backward carries nothing
#   forward_maths(terms, given, numbers, inside)    y, the new states and the reductions
#   backward_maths(..., reductions, arriving)       the gradients of the terms, states and parameters, and h

from collections import namedtuple

import triton
import triton.language as tl

Span = namedtuple("Span", "start rows")
Given = namedtuple("Given", "states bias units others")


@triton.jit
def forward_cell(data, numbers, here, after, b, n, held):
    row, valid = here.start + b, (b < here.rows) & (n < HIDDEN)
    # The cell's operands arrive during the product, unless too few warps share the registers for both.
    if CROWDED:
        from_hidden = into_cell(data, here, after, b, n, held, False)
    given = read_given(data, row, b, n, b < here.rows)
    from_input = blocks(data.gates, row, n, valid, GATES)
    if SPLIT:
        from_hidden = blocks(data.passed, b, n, valid, GATES)
    elif not CROWDED:
        from_hidden = into_cell(data, here, after, b, n, held, False)
    if SEPARATE:
        terms = from_input + from_hidden
    else:
        terms = ()
        for g in tl.static_range(GATES):
            term = from_input[g] + from_hidden[g]
            if len(given.bias) > 0:
                term += given.bias[g]
            terms += (term,)

    y, states, reductions = forward_maths(terms, given, as_tiles(numbers), n < HIDDEN)

    tl.debug_barrier()  # the gates are about to be overwritten, and several threads may read each
    # A new state goes straight to the row that the next step reads, where the backward finds it too.
    goes_on, ends = valid & (b < after.rows), valid & (b >= after.rows)
    for i in tl.static_range(1 + STATES):
        if i == 0 and PROJECTED:
            tl.store(at(data.finals[i], b, n, HIDDEN), states[i], valid)
        else:
            tl.store(at(data.states[i], after.start + b, n, HIDDEN), states[i], goes_on)
            tl.store(at(data.finals[i], b, n, HIDDEN), states[i], ends)
    for g in tl.static_range(GATES):
        if SEPARATE:
            tl.store(at(data.from_hidden, row, n, GATES * HIDDEN) + g * HIDDEN, from_hidden[g], valid)
        else:
            tl.store(at(data.gates, row, n, GATES * HIDDEN) + g * HIDDEN, terms[g], valid)
    tl.store(at(data.y, row, n, HIDDEN), y, valid)
    for i in tl.static_range(REDUCTIONS):
        tl.store(at(data.reductions, row, i, REDUCTIONS), reductions[i], b < here.rows)


@triton.jit
def backward_cell(data, numbers, arrived, here, after, b, n, held):
    # Bit i of `arrived` tells whether output i has a gradient. Each sample carries the gradients of its
    # states, and its sums for the parameters.
    row, valid = here.start + b, (b < here.rows) & (n < HIDDEN)
    given = read_given(data, row, b, n, b < here.rows)
    terms = blocks(data.gates, row, n, valid, GATES)
    if SEPARATE:
        terms += blocks(data.from_hidden, row, n, valid, GATES)
    reductions = ()
    for i in tl.static_range(REDUCTIONS):
        reductions += (read(at(data.reductions, row, i, REDUCTIONS), b < here.rows),)
    arriving = (read(at(data.arriving[0], row, n, HIDDEN), valid & (arrived & 1 != 0)),)
    for i in tl.static_range(1 + STATES):
        if SINGLE:
            grad = read(at(data.arriving[1 + i], b, n, HIDDEN), valid & (arrived & 2 << i != 0))
        else:
            grad = read(at(data.carried[i], b, n, HIDDEN), valid)
        arriving += (grad,)
    if SINGLE:
        later = tl.full((), 0, DTYPE)
    elif SPLIT:
        later = read(at(data.passed, b, n, HIDDEN), valid if PROJECTED else valid & (b < after.rows))
    else:
        later = into_cell(data, here, after, b, n, held, True)[0]
    arriving = (arriving[0], arriving[1] + later) + arriving[2:]  # noqa: RUF005

    dterms, dstates, dunits, h = backward_maths(
        terms, given, as_tiles(numbers), n < HIDDEN, reductions, arriving
    )

    for g in tl.static_range(GATES):
        tl.store(at(data.dgates, row, n, GATES * HIDDEN) + g * HIDDEN, dterms[g], valid)
        if SEPARATE:
            tl.store(at(data.dhidden, row, n, GATES * HIDDEN) + g * HIDDEN, dterms[GATES + g], valid)
    if PROJECTED:
        tl.store(at(data.unprojected, row, n, HIDDEN), h, valid)
    places, sums = (), ()
    for p in tl.static_range(len(data.sums)):
        for i in tl.static_range(tl.constexpr(LEARNED[p])):
            place = at(data.sums[p], b, n, LEARNED[p] * HIDDEN) + i * HIDDEN
            sums += (dunits[len(sums)] if SINGLE else dunits[len(sums)] + read(place, valid),)
            places += (place,)
    tl.debug_barrier()  # as in the forward
    for i in tl.static_range(1 + STATES):
        tl.store(at(data.carried[i], b, n, HIDDEN), dstates[i], valid)
    for i in tl.static_range(len(sums)):
        tl.store(places[i], sums[i], valid)


@triton.jit
def read_given(data, row, b, n, live):
    # What the cell reads in both directions, besides the gates. The compiler drops what the maths ignores.
    valid = live & (n < HIDDEN)
    states = (read(at(data.states[0], row, n, FED), valid & (n < FED)),)
    for i in tl.static_range(1, 1 + STATES):
        states += (read(at(data.states[i], row, n, HIDDEN), valid),)
    bias, units, others = (), (), ()
    for g in tl.static_range(GATES if len(data.biases) > 0 else 0):
        total = per_unit(data.biases[0], g, n)
        bias += (total + per_unit(data.biases[-1], g, n) if len(data.biases) > 1 else total,)
    for p in tl.static_range(len(data.units)):
        for i in tl.static_range(tl.constexpr(UNITS[p])):
            units += (per_unit(data.units[p], i, n),)
    for i in tl.static_range(len(data.per_step)):
        others += (read(at(data.per_step[i], row, n, HIDDEN), valid),)
    for i in tl.static_range(len(data.per_sequence)):
        others += (read(at(data.per_sequence[i], b, n, HIDDEN), valid),)
    for i in tl.static_range(len(data.per_row)):
        others += (read(data.per_row[i] + row, live),)
    return Given(states, bias, units, others)


@triton.jit
def at(pointer, row, n, WIDTH: tl.constexpr):
    return pointer + row.to(tl.int64) * WIDTH + n


@triton.jit
def read(pointers, mask):
    # Past L1, since another program may have written it.
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg").to(DTYPE)


@triton.jit
def per_unit(parameter, index, n):
    return tl.load(parameter + n + index * HIDDEN, n < HIDDEN, 0.0).to(DTYPE)


@triton.jit
def blocks(pointer, row, n, valid, COUNT: tl.constexpr):
    found = ()
    for i in tl.static_range(COUNT):
        found += (read(at(pointer, row, n, COUNT * HIDDEN) + i * HIDDEN, valid),)
    return found


@triton.jit
def as_tiles(numbers):
    tiles = ()
    for i in tl.static_range(len(numbers)):
        tiles += (tl.full((1, 1), number(numbers[i]), DTYPE),)
    return tiles
