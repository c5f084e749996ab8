"""Every operation of the IR, and the 16-bit conversions, in C++ against torch."""

import ctypes
import math
from functools import cache

import pytest
import torch

from layerswap.backends.cpp import build, emit
from layerswap.ir import POINTWISE, Graph, Ref
from layerswap.ir.interpret import evaluate
from layerswap.schedule.sweeps import plan_pass

KERNEL = """
ENTRY void apply(const real* a, const real* b, real* out, i64 count) {
  using Sweep = SweepOf<Forward, 0>;
  for (i64 at = 0; at < count; at += lanes) {
    int n = smaller(lanes, count - at);
    vec in[] = {load(a + at, n), load(b + at, n)}, found[Sweep::stores];
    Sweep::element(nullptr, in, nullptr, found);
    for (int op = 0; op < Sweep::stores; op++) store(out + op * count + at, found[op], n);
  }
}
#if SINGLE
template <class From, class To>
void convert(const From* from, To* to, i64 count) {
  for (i64 at = 0; at < count; at += lanes) {
    int n = smaller(lanes, count - at);
    store(to + at, load(from + at, n), n);
  }
}
ENTRY void from_float16(const Half* from, float* to, i64 count) { convert(from, to, count); }
ENTRY void from_bfloat16(const BFloat16* from, float* to, i64 count) { convert(from, to, count); }
ENTRY void to_float16(const float* from, Half* to, i64 count) { convert(from, to, count); }
ENTRY void to_bfloat16(const float* from, BFloat16* to, i64 count) { convert(from, to, count); }
#endif
"""

GRAPH = Graph()
A, B = (GRAPH.input(Ref(name), "S") for name in "ab")
BINARY = POINTWISE[POINTWISE.index("add") : POINTWISE.index("not")]
ARGUMENTS = dict.fromkeys(BINARY, (A, B)) | {"where": (A, B, 0.1)}
NODES = {op: GRAPH.number(GRAPH(op, *ARGUMENTS.get(op, (A,)))) for op in POINTWISE}
# The error allowed, relative and in units of eps. All others must be exact.
UNITS = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"), 4)
UNITS |= dict.fromkeys(("rsqrt", "sin", "cos", "atan", "pow"), 2) | {"sqrt": 1}  # torch's own is not exact


@cache
def library(dtype):
    plan = plan_pass(GRAPH, "S", [], {Ref(op): node for op, node in NODES.items()}, {}, set())
    headers = emit.assemble(emit._TEMPLATES / "sweep.h", dtype, [], emit.emit_pass("Forward", plan, (A, B)))
    return build.load("functions", headers + KERNEL)


def call(function, *tensors):
    function(*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), ctypes.c_int64(len(tensors[0])))
    return tensors[-1]


@cache
def results(dtype):
    info, whole = torch.finfo(dtype), 1 / torch.finfo(dtype).eps
    edges = [
        0,
        info.tiny * info.eps,
        info.tiny / 3,
        info.tiny,
        1e-20,
        info.eps / 2,
        0.1,
        0.5 - info.eps / 4,
        0.5,
    ]
    edges += [
        0.6,
        1 - info.eps / 2,
        1,
        1 + info.eps,
        1.5,
        2,
        2.5,
        3,
        9.5,
        20,
        20.1,
        87,
        88.7,
        88.8,
        103,
        709.7,
        745,
    ]
    edges += [whole - 0.5, whole + 1, 2 * whole + 2, 1e30, info.max, math.inf]
    edges = torch.tensor([*edges, *(-float(edge) for edge in edges), math.nan], dtype=dtype)
    dense = torch.cat(
        [torch.linspace(-110, 90, 20001), torch.linspace(-4, 4, 20001), torch.logspace(-37, 38, 4001)]
    )
    a, b = torch.cat([torch.cartesian_prod(edges, edges), torch.stack([dense, dense.flip(0)], 1).to(dtype)]).T
    found = call(library(dtype).apply, a.contiguous(), b.contiguous(), a.new_empty(len(NODES), len(a)))
    return a, b, dict(zip(NODES, found, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", POINTWISE)
def test_operations(op, dtype):
    a, b, found = results(dtype)
    if op in UNITS:  # against the true value, not torch's own approximation
        a, b = a.double(), b.double()
    (expected,) = evaluate([NODES[op]], {A: a, B: b}, None, {}, a)
    info, units = torch.finfo(dtype), UNITS.get(op, 0)
    # As in torch, sigmoid is 0 once exp(−x) overflows.
    floor = info.tiny if op == "sigmoid" else info.tiny * info.eps * units
    torch.testing.assert_close(
        found[op], expected.to(dtype), rtol=units * info.eps, atol=floor, equal_nan=True
    )
    if op not in ("max", "min"):  # which may return either of two zeros
        zeros = (expected == 0) & (found[op] == 0) & (a != 0 if op == "expm1" else True)
        assert torch.equal(found[op][zeros].signbit(), expected[zeros].signbit())


def assert_same_bits(found, expected):
    bits = torch.int16 if found.element_size() == 2 else torch.int32
    numbers = ~expected.isnan()
    assert torch.equal(found.isnan(), ~numbers)
    assert torch.equal(found.view(bits)[numbers], expected.view(bits)[numbers])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_all_16_bit_values_convert_and_round_to_even(name):
    kernels, dtype = library(torch.float32), getattr(torch, name)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    wide = values.float()
    assert_same_bits(call(getattr(kernels, f"from_{name}"), values, torch.empty(len(values))), wide)

    step = (wide[1:].double() - wide[:-1].double()) / 2
    ties = torch.cat([wide[:-1] + step, wide[1:] + step]).float()  # the second has the tie with infinity
    beside = [ties.nextafter(torch.tensor(limit)) for limit in (-math.inf, math.inf)]
    anything = torch.randint(-(2**31), 2**31, (100_001,)).to(torch.int32).view(torch.float32)
    given = torch.cat([wide, ties, *beside, anything])
    found = call(getattr(kernels, f"to_{name}"), given, torch.empty(len(given), dtype=dtype))
    assert_same_bits(found, given.to(dtype))
