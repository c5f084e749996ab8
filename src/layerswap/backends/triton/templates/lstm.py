# ruff: noqa: F821
# mypy: ignore-errors
# The recurrence of an LSTM: at each step a matrix product, then the cell. The input's projection and the
# gradients of the weights are whole-sequence products outside.
#
# Program (i, j) takes every num_programs(0)-th tile of hidden units from the i-th, and every
# num_programs(1)-th tile of the batch from the j-th. Programs with the same j are a *group*; groups share
# nothing. A step has up to three *phases*, and a group meets between phases:
#
#   forward    U h and the cell; if PROJECTED, then the projection
#   backward   if PROJECTED, the gradient of the projected h; then the gradient of h and the cell
#
#   HIDDEN, FED, GATES   units, the size of the h that is fed back, and gates
#   STATES               states besides h
#   UNITS, LEARNED       rows of the table of parameters, and how many of them get a gradient here
#   FOLDS                sums and extremes over the hidden units, which the forward saves
#   APART, BIASED        whether the cell sees W x and U h apart; if not, whether the table starts with a bias
#   SPLIT                the cell needs whole rows and a tile is narrower, so it is a phase of its own
#   BLOCK_B, BLOCK_H     a tile's rows and units; WHOLE is a power of two that holds a row
#   CHUNK_*              how much of a summed axis one dot takes; SLICES warps each sum a share of it
#   HELD                 a program has one tile of units, and loads its weights once
#   COOPERATIVE          all programs run at once and meet at a counter. Otherwise a group is one program,
#                        or each launch is one phase.

import triton
import triton.language as tl

# <maths>

LOST = tl.constexpr(1 << 62)  # set in a group's counter by a program that has waited too long


@triton.jit(do_not_specialize=["batch", "rows", "steps", "reverse", "packed", "first", "last"])
def lstm_forward(data, scalars, batch, rows, steps, reverse, packed, first, last):
    _recur(data, scalars, (batch, rows, steps, reverse, packed), first, last, False)


@triton.jit(do_not_specialize=["batch", "rows", "steps", "reverse", "packed", "first", "last"])
def lstm_backward(data, scalars, batch, rows, steps, reverse, packed, first, last):
    _recur(data, scalars, (batch, rows, steps, reverse, packed), first, last, True)


@triton.jit
def _recur(data, scalars, sizes, first, last, BACKWARD: tl.constexpr):
    # Runs the phases from `first` up to `last`, counted over all steps.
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

    tick = first
    while tick < last:
        step, phase = tick // PHASES, tick % PHASES
        if BACKWARD:
            step = sizes[2] - 1 - step
        here, after = _span(data, sizes, step), _span(data, sizes, step + 1)
        tile = tl.program_id(1) * BLOCK_B
        while tile < here[1]:
            b = tile + tl.arange(0, BLOCK_B)[:, None]
            if phase == PRODUCT:
                column = tl.program_id(0) * BLOCK_H
                while column < HIDDEN:
                    n = column + tl.arange(0, BLOCK_H)[None, :]
                    if SPLIT:
                        _pass_on(data, sizes, here, after, b, n, held, BACKWARD)
                    elif BACKWARD:
                        _backward_cell(data, scalars, sizes, here, after, b, n, held)
                    else:
                        _forward_cell(data, scalars, sizes, here, after, b, n, held)
                    column += tl.num_programs(0) * BLOCK_H
            elif phase == PRODUCT + SPLIT:
                if SPLIT:
                    _whole_rows(data, scalars, sizes, here, after, tile, BACKWARD)
            elif PROJECTED:
                _project(data, here, after, b, BACKWARD)
            tile += tl.num_programs(1) * BLOCK_B
        tick += 1
        tl.debug_barrier()
        if COOPERATIVE:  # noqa: SIM102
            if tick < last:
                _meet(data.counters, tick)
    if COOPERATIVE:
        _poison_if_lost(data, sizes, BACKWARD)


@triton.jit
def _span(data, sizes, step):
    # The first row of the step-th step taken, and its number of rows, which is 0 after the last.
    batch, _, steps, reverse, packed = sizes
    time = tl.where(reverse != 0, steps - 1 - step, step).to(tl.int64)
    listed = (step < steps) & (packed != 0)
    start = tl.load(data.starts + time, listed, time * batch)
    end = tl.load(data.starts + time + 1, listed, (time + 1) * batch)
    return start, tl.where(step < steps, end - start, 0).to(tl.int32)


@triton.jit
def _at(pointer, row, n, WIDTH: tl.constexpr):
    return pointer + row.to(tl.int64) * WIDTH + n


@triton.jit
def _read(pointers, mask):
    # Past L1, since another program may have written it.
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg").to(DTYPE)


@triton.jit
def _forward_cell(data, scalars, sizes, here, after, b, n, held):
    row, valid = here[0] + b, (b < here[1]) & (n < HIDDEN)
    # The cell's operands arrive during the product, unless too few warps share the registers for both.
    CROWDED: tl.constexpr = SLICES == 4 and not SPLIT
    if CROWDED:
        from_hidden = _into_cell(data, here, after, b, n, held, False)
    given = _given(data, sizes, row, b, n, b < here[1])
    from_input = _blocks(data.gates, row, n, valid, GATES)
    if SPLIT:
        from_hidden = _blocks(data.passed, b, n, valid, GATES)
    elif not CROWDED:
        from_hidden = _into_cell(data, here, after, b, n, held, False)
    if APART:
        terms = from_input + from_hidden
    else:
        terms = ()
        for g in tl.static_range(GATES):
            term = from_input[g] + from_hidden[g]
            if BIASED:
                term += given[1][g]
            terms += (term,)

    y, states, folds = forward_maths(terms, given, _numbers(scalars), n < HIDDEN)

    tl.debug_barrier()  # the gates are about to be overwritten, and several threads may read each
    for g in tl.static_range(GATES):
        if APART:
            tl.store(_at(data.from_hidden, row, n, GATES * HIDDEN) + g * HIDDEN, from_hidden[g], valid)
        else:
            tl.store(_at(data.gates, row, n, GATES * HIDDEN) + g * HIDDEN, terms[g], valid)
    tl.store(_at(data.y, row, n, HIDDEN), y, valid)
    for i in tl.static_range(FOLDS):
        tl.store(_at(data.folds, row, i, FOLDS), folds[i], b < here[1])
    # A new state goes straight to the row that the next step reads, where the backward finds it too.
    goes_on, ends = valid & (b < after[1]), valid & (b >= after[1])
    if PROJECTED:
        tl.store(_at(data.finals[0], b, n, HIDDEN), states[0], valid)
    else:
        tl.store(_at(data.fed, after[0] + b, n, HIDDEN), states[0], goes_on)
        tl.store(_at(data.finals[0], b, n, HIDDEN), states[0], ends)
    for i in tl.static_range(STATES):
        plane = sizes[1].to(tl.int64) * i
        tl.store(_at(data.states, plane + after[0] + b, n, HIDDEN), states[1 + i], goes_on)
        tl.store(_at(data.finals[1 + i], b, n, HIDDEN), states[1 + i], ends)


@triton.jit
def _backward_cell(data, scalars, sizes, here, after, b, n, held):
    # Each sample carries the gradients of its states, then its running sums for the parameters.
    CARRIED: tl.constexpr = 1 + STATES + LEARNED
    row, valid = here[0] + b, (b < here[1]) & (n < HIDDEN)
    given = _given(data, sizes, row, b, n, b < here[1])
    terms = _blocks(data.gates, row, n, valid, GATES)
    if APART:
        terms += _blocks(data.from_hidden, row, n, valid, GATES)
    folds = ()
    for i in tl.static_range(FOLDS):
        folds += (_read(_at(data.folds, row, i, FOLDS), b < here[1]),)
    carried = _blocks(data.carried, b, n, valid, 1 + STATES, CARRIED)
    dy = _read(_at(data.dy, row, n, HIDDEN), valid)
    if SPLIT:  # noqa: SIM108
        dh = _blocks(data.passed, b, n, valid, 1)
    else:
        dh = _into_cell(data, here, after, b, n, held, True)
    arriving = (dy, dh[0] + carried[0])
    for i in tl.static_range(STATES):
        arriving += (carried[1 + i],)

    dterms, dcarried, h = backward_maths(terms, given, _numbers(scalars), n < HIDDEN, folds, arriving)

    for g in tl.static_range(GATES):
        tl.store(_at(data.dgates, row, n, GATES * HIDDEN) + g * HIDDEN, dterms[g], valid)
        if APART:
            tl.store(_at(data.dhidden, row, n, GATES * HIDDEN) + g * HIDDEN, dterms[GATES + g], valid)
    if PROJECTED:
        tl.store(_at(data.unprojected, row, n, HIDDEN), h, valid)
    leaving = ()
    for i in tl.static_range(CARRIED):
        value = dcarried[i]
        if i > STATES:
            value += _read(_at(data.carried, b, n, CARRIED * HIDDEN) + i * HIDDEN, valid)
        leaving += (value,)
    tl.debug_barrier()  # as in the forward
    for i in tl.static_range(CARRIED):
        tl.store(_at(data.carried, b, n, CARRIED * HIDDEN) + i * HIDDEN, leaving[i], valid)


@triton.jit
def _given(data, sizes, row, b, n, live):
    # What the cell reads in both directions, besides the gates. The compiler drops what the maths ignores.
    valid = live & (n < HIDDEN)
    states = (_read(_at(data.fed, row, n, FED), valid & (n < FED)),)
    for i in tl.static_range(STATES):
        states += (_read(_at(data.states, sizes[1].to(tl.int64) * i + row, n, HIDDEN), valid),)
    units = ()
    for i in tl.static_range(UNITS):
        units += (tl.load(data.units + n + i * HIDDEN, n < HIDDEN, 0.0).to(DTYPE),)
    others = ()
    for i in tl.static_range(len(data.per_step)):
        others += (_read(_at(data.per_step[i], row, n, HIDDEN), valid),)
    for i in tl.static_range(len(data.per_sequence)):
        others += (_read(_at(data.per_sequence[i], b, n, HIDDEN), valid),)
    for i in tl.static_range(len(data.per_row)):
        others += (_read(data.per_row[i] + row, live),)
    return states, units, others


@triton.jit
def _blocks(pointer, row, n, valid, COUNT: tl.constexpr, ACROSS: tl.constexpr = 0):
    # The first COUNT blocks of HIDDEN units in rows of ACROSS blocks, or of COUNT.
    blocks = ()
    for i in tl.static_range(COUNT):
        blocks += (_read(_at(pointer, row, n, (ACROSS if ACROSS else COUNT) * HIDDEN) + i * HIDDEN, valid),)
    return blocks


@triton.jit
def _numbers(scalars):
    numbers = ()
    for i in tl.static_range(len(scalars)):
        numbers += (tl.full((1, 1), number(scalars[i]), DTYPE),)
    return numbers


@triton.jit
def _into_cell(data, here, after, b, n, held, BACKWARD: tl.constexpr):
    # The product that the cell takes: U h for each gate, or the gradient that later steps give its h.
    if not BACKWARD:
        sums = _product(data.fed, here, b, data.weight, n, held, GATES, HIDDEN, FED, CHUNK_FED)
    elif PROJECTED:
        sums = _product(data.dfed, here, b, data.weight, n, held, 1, HIDDEN, FED, CHUNK_FED)
    else:
        sums = _product(data.dhidden, after, b, data.weight, n, held, 1, HIDDEN, GATES * HIDDEN, CHUNK_GATES)
    # Triton lays the cell out as the last load or dot before it. A sum over slices lies whole in every warp,
    # so each would do all the maths; a load that no thread performs spreads the tile over the threads again.
    nothing = tl.load(_at(data.gates, b, n, HIDDEN), b >= here[1] + BLOCK_B, 0.0)
    spread = ()
    for g in tl.static_range(len(sums)):
        spread += (sums[g] + nothing,)
    return spread


@triton.jit
def _pass_on(data, sizes, here, after, b, n, held, BACKWARD: tl.constexpr):
    sums = _into_cell(data, here, after, b, n, held, BACKWARD)
    for g in tl.static_range(len(sums)):
        tl.store(
            _at(data.passed, b, n, len(sums) * HIDDEN) + g * HIDDEN, sums[g], (b < here[1]) & (n < HIDDEN)
        )


@triton.jit
def _whole_rows(data, scalars, sizes, here, after, tile, BACKWARD: tl.constexpr):
    sample = tile + tl.program_id(0)
    while sample < tl.minimum(tile + BLOCK_B, here[1]):
        b, n = sample + tl.zeros((1, 1), tl.int32), tl.arange(0, WHOLE)[None, :]
        if BACKWARD:
            _backward_cell(data, scalars, sizes, here, after, b, n, ())
        else:
            _forward_cell(data, scalars, sizes, here, after, b, n, ())
        sample += tl.num_programs(0)


@triton.jit
def _project(data, here, after, b, BACKWARD: tl.constexpr):
    # Only for samples that go on: the launch code deals with each one's last step.
    column = tl.program_id(0) * BLOCK_H
    while column < FED:
        n = column + tl.arange(0, BLOCK_H)[None, :]
        valid = (b < here[1]) & (b < after[1]) & (n < FED)
        if BACKWARD:
            sums = _product(data.dhidden, after, b, data.outer, n, (), 1, FED, GATES * HIDDEN, CHUNK_GATES)
            tl.store(_at(data.dfed, here[0] + b, n, FED), sums[0], valid)
        else:
            sums = _product(data.finals[0], (0, here[1]), b, data.outer, n, (), 1, FED, HIDDEN, CHUNK_HIDDEN)
            tl.store(_at(data.fed, after[0] + b, n, FED), sums[0], valid)
        column += tl.num_programs(0) * BLOCK_H


@triton.jit
def _product(
    left, span, b, weight, n, held,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    # Rows b of a span of left [rows, DEPTH], times rows n of each block of weight [COUNT, WIDTH, DEPTH].
    rows, live = _at(left, span[0] + b, 0, DEPTH), b < span[1]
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
        for at in range(0, DEPTH, CHUNK):
            a = _left(rows, live, at, DEPTH, CHUNK)
            added = ()
            for g in tl.static_range(COUNT):  # five blocks at once would not fit the registers
                added += (_dot(a, _right(weight + g * WIDTH * DEPTH, n, at, WIDTH, DEPTH, CHUNK), sums[g]),)
            sums = added
    totals = ()
    for g in tl.static_range(COUNT):
        totals += (tl.sum(sums[g], 0) if SLICES > 1 else sums[g],)
    return totals


@triton.jit
def _dot(a, b, total):
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=DTYPE)


@triton.jit
def _hold(weight, n, COUNT: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    held = ()
    for at in tl.static_range(0, DEPTH, CHUNK):
        blocks = ()
        for g in tl.static_range(COUNT):
            blocks += (_right(weight + g * HIDDEN * DEPTH, n, at, HIDDEN, DEPTH, CHUNK),)
        held += (blocks,)
    return held


@triton.jit
def _left(rows, live, at, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    k = tl.expand_dims(_depths(CHUNK) + at, -2)
    return tl.load(rows + k, live & (k < DEPTH), 0.0, cache_modifier=".cg")


@triton.jit
def _right(block, n, at, WIDTH: tl.constexpr, DEPTH: tl.constexpr, CHUNK: tl.constexpr):
    k = tl.expand_dims(_depths(CHUNK) + at, -1)
    return tl.load(_at(block, n, k, DEPTH), (n < WIDTH) & (k < DEPTH), 0.0)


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
def _meet(counters, meetings):
    # Waits until the whole group has come this often, but not for ever. LOST ends all later waits too.
    counter, everyone = _counter(counters), meetings.to(tl.int64) * tl.num_programs(0)
    seen = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
    polls = 0
    while (seen < everyone) & (polls < PATIENCE):
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        polls += 1
    if seen < everyone:
        tl.atomic_or(counter, LOST, sem="relaxed", scope="gpu")
    tl.debug_barrier()


@triton.jit
def _poison_if_lost(data, sizes, BACKWARD: tl.constexpr):
    # The last program to leave does it, so that no other can write a number over the NaN.
    lost = tl.atomic_add(_counter(data.counters), 0, sem="relaxed", scope="gpu") >= LOST
    ticket = 1 + (lost.to(tl.int64) << 32)
    tickets = tl.atomic_add(data.counters, ticket, sem="acq_rel", scope="gpu") + ticket
    if (tickets.to(tl.int32) == tl.num_programs(0) * tl.num_programs(1)) & (tickets >> 32 > 0):
        tl.debug_barrier()
        if BACKWARD:
            _poison(data.dgates, sizes[1], GATES * HIDDEN)
            _poison(data.dhidden, sizes[1], GATES * HIDDEN)
            _poison(data.carried, sizes[0], (1 + STATES + LEARNED) * HIDDEN)
            if PROJECTED:
                _poison(data.dfed, sizes[1], FED)
        else:
            _poison(data.y, sizes[1], HIDDEN)
            _poison(data.gates, sizes[1], GATES * HIDDEN)
            for i in tl.static_range(1 + STATES):
                _poison(data.finals[i], sizes[0], HIDDEN)


@triton.jit
def _poison(pointer, rows, WIDTH: tl.constexpr):
    done, count = tl.zeros((), tl.int64), rows.to(tl.int64) * WIDTH
    while done < count:
        at = done + tl.arange(0, 1024)
        tl.store(pointer + at, tl.full((1024,), float("nan"), DTYPE), at < count)
        done += 1024
