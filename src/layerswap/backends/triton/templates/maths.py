# ruff: noqa: F821
# mypy: ignore-errors
# What Triton lacks, or has only in a form that its interpreter cannot run, from core operations.
#
#   DTYPE    the type of all arithmetic: tl.float32 or tl.float64
#   DOUBLE   whether that is tl.float64

import triton
import triton.language as tl

SUM = tl.constexpr(0)
AMAX = tl.constexpr(1)
AMIN = tl.constexpr(2)


@triton.jit
def number(packed):
    # Triton passes a Python float as float32, so a float64 comes as the two halves of its bits.
    if DOUBLE:
        value = ((packed[0] >> 1 << 32) | (packed[1] >> 1 & 0xFFFFFFFF)).to(DTYPE, bitcast=True)
    else:
        value = tl.full((), packed, DTYPE)
    return value


@triton.jit
def exact_div(a, b):
    return a / b if DOUBLE else tl.div_rn(a, b)


@triton.jit
def exact_sqrt(x):
    return tl.sqrt(x) if DOUBLE else tl.sqrt_rn(x)


@triton.jit
def exact_rsqrt(x):
    return exact_div(tl.full((), 1, DTYPE), exact_sqrt(x))


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b) if DOUBLE else tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b) if DOUBLE else tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def round_even(x):
    whole = tl.full((), 2.0**52 if DOUBLE else 2.0**23, DTYPE)  # from here on there are only integers
    size = tl.abs(x) + whole - whole
    return tl.where(tl.abs(x) < whole, tl.where(x < 0, -size, size), x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def expm1(x):
    series = tl.full((), 1, DTYPE)
    for k in tl.static_range(15 if DOUBLE else 8, 1, -1):
        series = 1 + series * x * (1.0 / k)
    return tl.where(tl.abs(x) < 0.5, series * x, tl.exp(x) - 1)


@triton.jit
def tanh(x):
    e = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, e, -e) / (e + 2)


@triton.jit
def log1p(x):
    # The quotient undoes the rounding of 1 + x.
    u = 1 + x
    return tl.where((u == 1) | (u == float("inf")), x, tl.log(u) * (x / (u - 1)))


@triton.jit
def atan(x):
    steep = tl.abs(x) > 1
    z = tl.where(steep, 1 / tl.abs(x), tl.abs(x))
    for _ in tl.static_range(2):  # each halves the angle
        z = z / (1 + tl.sqrt(1 + z * z))
    series = tl.full((), 0, DTYPE)
    for k in tl.static_range(23 if DOUBLE else 11, 0, -2):
        series = 1.0 / k - series * z * z
    angle = tl.where(steep, 1.5707963267948966 - 4 * z * series, 4 * z * series)
    return tl.where(x < 0, -angle, angle)


@triton.jit
def power(a, b):
    a, b = tl.broadcast(a, b)  # Triton's interpreter cannot combine truth values of a scalar and a tile
    size = tl.where(tl.abs(a) == 1, 1, tl.exp2(b * tl.log2(tl.abs(a))))
    whole = tl.floor(b) == b
    odd = whole & (tl.floor(b * 0.5) != b * 0.5)
    signed = tl.where(whole | (a == float("-inf")) | (a == 0), tl.where(odd, -size, size), float("nan"))
    negative = a.to(tl.int64 if DOUBLE else tl.int32, bitcast=True) < 0  # true of -0.0 too
    return tl.where(b == 0, 1, tl.where(negative, signed, size))


@triton.jit
def neutral(REDUCTION: tl.constexpr):
    return tl.full(
        (), 0.0 if REDUCTION == SUM else float("-inf") if REDUCTION == AMAX else float("inf"), DTYPE
    )


@triton.jit
def combine(a, b, REDUCTION: tl.constexpr):
    return a + b if REDUCTION == SUM else maximum(a, b) if REDUCTION == AMAX else minimum(a, b)


@triton.jit
def reduce(x, AXIS: tl.constexpr, REDUCTION: tl.constexpr):
    # Keeps the axis, at length 1. tl.max and tl.min drop NaN, which the sum puts back.
    if REDUCTION == SUM:
        result = tl.sum(x, AXIS, keep_dims=True)
    else:
        clean = tl.where(x == x, x, neutral(REDUCTION))
        result = (
            tl.max(clean, AXIS, keep_dims=True) if REDUCTION == AMAX else tl.min(clean, AXIS, keep_dims=True)
        )
        result += tl.sum(tl.where(x == x, 0, x), AXIS, keep_dims=True)
    return result
