# ruff: noqa: F821
# mypy: ignore-errors
# What the generated jobs are made of. `job(..., b, tile, ..., JOB)` runs one on the samples `b` [rows, 1] and
# on one tile of BLOCK_H columns, or on whole rows. It has TILES[JOB] tiles.
#
#   data, numbers   the pointers and run-time numbers, in the order that the jobs first name them
#   present         a bit for each buffer that may be absent
#   spans           the `Span` of this step, and of the two taken next

from collections import namedtuple

import triton
import triton.language as tl

# The first row, the number of rows, and the first row of the step's slot in the carries and the step's
# scratch. There are three slots, since a job may write for two steps on while another program still reads for
# this one.
Span = namedtuple("Span", "start rows slot")


@triton.jit
def at(pointer, row, n, WIDTH: tl.constexpr):
    return pointer + row.to(tl.int64) * WIDTH + n


@triton.jit
def read(pointers, mask):
    # Past L1, since another program may have written it.
    return tl.load(pointers, mask, 0.0, cache_modifier=".cg").to(DTYPE)


@triton.jit
def rounded(value, pointer):
    return value.to(pointer.dtype.element_ty).to(DTYPE)
