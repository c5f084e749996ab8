# ruff: noqa: F821
# mypy: ignore-errors
# The sweeps between two of cuBLAS's products: those of one step, or of all rows at once outside the loop.
# Program (i, j) takes BLOCK_B rows, and tile j of each job that has so many.

import triton
import triton.language as tl

# <maths>


@triton.jit(
    do_not_specialize=["present", "batch", "start", "rows", "next_start", "next_rows", "last_rows", "slot"]
)
def step(data, numbers, present, batch, start, rows, next_start, next_rows, last_rows, slot):
    b, tile = tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B)[:, None], tl.program_id(1)
    here = Span(start.to(tl.int64), rows, slot * batch)
    after = Span(next_start.to(tl.int64), next_rows, (slot + 1) % 3 * batch)
    last = Span(0, last_rows, (slot + 2) % 3 * batch)
    for JOB in tl.static_range(JOBS):
        if tile < TILES[JOB]:
            job(data, numbers, present, batch, (here, after, last), b, tile, (), (), JOB)
