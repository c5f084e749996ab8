"""A kernel that applies IR nodes to two vectors and an option."""

import torch
from triton import next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import halves
from layerswap.ir import POINTWISE, Graph, Ref

KERNEL = """
import triton
import triton.language as tl

# <maths>

@triton.jit
def apply(a, b, option, out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = maths((tl.load(a + at, at < count), tl.load(b + at, at < count), number(option)))
    for i in tl.static_range(len(values)):
        tl.store(out + i * count + at, values[i], at < count)
"""


def every_op():
    graph = Graph()
    a, b, _ = inputs = [graph.input(Ref(name), "S") for name in ("a", "b", "option")]
    binary = POINTWISE[POINTWISE.index("add") : POINTWISE.index("not")]
    args = dict.fromkeys(binary, (a, b)) | {"where": (a, b, 0.1)}
    return inputs, {op: graph.number(graph(op, *args.get(op, (a,)))) for op in POINTWISE}


def run(inputs, nodes, a, b, option=0.0):
    source = load.fill(KERNEL, a.dtype, emit.function("maths", {"v": inputs}, nodes))
    out = a.new_empty(len(nodes), len(a))
    load.load("pointwise", source).apply[(1,)](
        a, b, halves(option) if a.dtype == torch.float64 else option, out, len(a), next_power_of_2(len(a))
    )
    return out
