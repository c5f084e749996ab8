# ruff: noqa: F821
# mypy: ignore-errors
# One step of an LSTM's cell, between cuBLAS's products. Program (i, j) takes BLOCK_H units of sample i.

import triton
import triton.language as tl

# <maths>


@triton.jit(do_not_specialize=["arrived", "start", "rows", "next_start", "next_rows"])
def step(data, numbers, arrived, start, rows, next_start, next_rows, BACKWARD: tl.constexpr):
    b = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    n = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
    here, after = Span(start.to(tl.int64), rows), Span(next_start.to(tl.int64), next_rows)
    if BACKWARD:
        backward_cell(data, numbers, arrived, here, after, b, n, ())
    else:
        forward_cell(data, numbers, here, after, b, n, ())
