# ruff: noqa: F821
# mypy: ignore-errors
# A convolution's work on its weights alone, with one program for each channel. Before the convolution it
# computes the tables and operands that the formula derives from the weights. After the backward's sums over
# positions, the totals, it computes the parameters' gradients from those.
#
#   TAPS, BLOCK    the taps of a channel, and how many of them a tile holds
#   BY_TAP         whether the stores are [K, C], as channels-last kernels read them, and not [C, K]
#   READS[i]       the entry that parameter i reads, and the entries of each channel
#   WRITES[i]      the same for result i
#   PLAIN_TOTALS, TAP_TOTALS    how many totals have one value for each channel, and one for each tap
#   REDUCTIONS, OPENS, SWEEPS   as in depthwise.py
#   slots          the run-time numbers, the parameters, the plain totals, then the reductions so far
#   uniforms(slots, s)           what sweep s needs that is the same at each tap
#   terms(uniform, tap, s)       its reductions' terms and what it stores, from the weight, the index and the
#                                totals at one tap
#   results(slots)               the values that have no taps

import triton
import triton.language as tl

# <maths>


@triton.jit(do_not_specialize=["plain_parts", "plain_pitch", "tap_parts", "tap_pitch"])
def on_weights(
    weight, parameters, numbers, stores, outs,
    plain, plain_parts, plain_pitch,  # what `at_outputs` left: a row of `pitch` values for each part
    tapped, tap_parts, tap_pitch,  # the same; the totals with taps end its rows
):  # fmt: skip
    c, C = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    zero = tl.zeros((1, 1), tl.int64)
    slots = ()
    for i in tl.static_range(len(numbers)):
        slots += (number(numbers[i]),)
    for i in tl.static_range(len(parameters)):
        slots += (tl.load(parameters[i] + c * READS[i][1] + READS[i][0] + zero).to(DTYPE),)
    for t in tl.static_range(PLAIN_TOTALS):
        slots += (summed(plain + t * C + c + zero, zero == 0, plain_parts, plain_pitch),)

    for s in tl.static_range(SWEEPS):
        slots += sweep(weight, stores, tapped, tap_parts, tap_pitch, uniforms(slots, s), c, C, s)
    values = results(slots)
    for i in tl.static_range(len(outs)):
        tl.store(outs[i] + c * WRITES[i][1] + WRITES[i][0] + zero, values[i])


@triton.jit
def sweep(weight, stores, tapped, parts, pitch, uniform, c, C, SWEEP: tl.constexpr):
    running = ()
    for f in tl.static_range(tl.constexpr(OPENS[SWEEP]), tl.constexpr(OPENS[SWEEP + 1])):
        running += (tl.full((1, BLOCK), neutral(REDUCTIONS[f]), DTYPE),)
    for first in range(0, TAPS, BLOCK):
        k = first + tl.arange(0, BLOCK)[None, :]
        tap = (tl.load(weight + c * TAPS + k, k < TAPS).to(DTYPE), k.to(DTYPE))
        for t in tl.static_range(TAP_TOTALS):
            start = pitch - ((TAP_TOTALS - t) * C - c) * TAPS
            tap += (summed(tapped + start + k, k < TAPS, parts, pitch),)
        taken, stored = terms(uniform, tap, SWEEP)
        updated = ()
        for i in tl.static_range(len(taken)):
            value = combine(running[i], taken[i], REDUCTIONS[OPENS[SWEEP] + i])
            updated += (tl.where(k < TAPS, value, running[i]),)
        running = updated
        for i in tl.static_range(len(stored)):
            tl.store(stores[i] + (k * C + c if BY_TAP else c * TAPS + k), stored[i], k < TAPS)
    reduced = ()
    for i in tl.static_range(len(running)):
        reduced += (reduce(running[i], 1, REDUCTIONS[OPENS[SWEEP] + i]),)
    return reduced


@triton.jit
def summed(columns, mask, parts, pitch):
    # Over all parts, in a fixed order.
    ROWS: tl.constexpr = 1024 // BLOCK
    running = tl.zeros((ROWS, columns.shape[1]), DTYPE)
    for first in range(0, parts, ROWS):
        part = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        running += tl.load(columns + part * pitch, mask & (part < parts), 0.0)
    return tl.sum(running, 0, keep_dims=True)
