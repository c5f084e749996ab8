"""Compile the launches of norms and convolutions at real sizes, and print what they need as JSON.

    python -m tests.backends.triton.compiled [--all]

Without `--all`, the benchmark's rows on their first variant; with it, every variant and harder cases too.
"""

import json
import sys
from dataclasses import asdict

import torch

from layerswap import ops
from layerswap.backends.triton import module_for
from layerswap.builtin import FORMULAS
from tests.backends.triton.driver import ARCHITECTURES, compiling


def described(name, shape, dtype, last, kernel=3, stride=1, training=True):
    """The call that a layer makes on meta tensors."""
    formula, calls = FORMULAS[name], []
    x = torch.empty(shape, dtype=dtype, device="meta")
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    wide = torch.promote_types(dtype, torch.float32)
    tensors = {key: x.new_empty(shape[1], dtype=wide) for key in ("weight", "bias", *formula.params)}
    binding, axes = ops.Binding(formula), len(shape) - 2
    with ops.intercepted(lambda binding, call: calls.append(call) or {"y": x}):
        if formula.kind == "batch_norm":
            tensors |= {key: tensors["bias"].clone() for key in ("running_mean", "running_var")}
            tensors |= {key: x.new_empty(shape[0], x.shape[2:].numel()) for key in formula.inputs}
            ops.batch_norm(binding, x, tensors, training=training, eps=1e-5)
        else:
            tensors["weight"] = x.new_empty(shape[1], 1, *[kernel] * axes, dtype=wide)
            padding = (kernel - 1, 0) if formula.padding == "causal" else (kernel // 2, kernel // 2)
            geometry = {"stride": [stride] * axes, "padding": [padding] * axes, "dilation": [1] * axes}
            ops.depthwise_conv(binding, x, tensors, training=True, **geometry)
    return calls[0]


def step(variant, call):
    outputs, saved = variant.forward(call, True)
    grads = {"y": torch.empty_like(outputs["y"])}
    variant.backward(call, saved, grads, call.program.learns & call.tensors.keys())


def benchmark_rows(dtypes=(torch.float32, torch.bfloat16)):
    for dtype in dtypes:
        for last in (False, True):
            yield {"name": "l1_norm", "shape": (256, 64, 56, 56), "dtype": dtype, "last": last}
            for kernel in (3, 7):
                yield {
                    "name": "funnel",
                    "shape": (128, 96, 56, 56),
                    "dtype": dtype,
                    "last": last,
                    "kernel": kernel,
                }


def harder_rows():
    for last in (False, True):
        common = {"dtype": torch.float32, "last": last, "shape": (16, 96, 28, 28)}
        for name in FORMULAS:
            if FORMULAS[name].kind != "lstm":
                yield common | {"name": name}
        for name in ("range_norm", "dilation"):
            yield common | {"name": name, "dtype": torch.float64}
            yield common | {"name": name, "dtype": torch.float16, "shape": (3, 7, 5, 9, 11)}
            yield common | {"name": name, "shape": (4096, 256, 56, 56)}  # past 2³¹ elements
        yield common | {"name": "stock_batch_norm", "training": False}
        yield common | {"name": "stock_batch_norm", "shape": (1, 1, 1, 2)}
        for kernel, stride in ((3, 2), (5, 1), (5, 2), (4, 4), (31, 1), (51, 1)):
            yield common | {"name": "stock_depthwise_conv", "kernel": kernel, "stride": stride}
    yield {
        "name": "causal_conv_silu",
        "shape": (8, 768, 1024),
        "dtype": torch.bfloat16,
        "last": False,
        "kernel": 4,
    }


def compile_row(row, arch, every=False):
    call = described(**row)
    with compiling(arch):
        variants = module_for(call.program.formula.kind).variants(call)
    for place, variant in enumerate(variants if every else variants[:1]):
        with compiling(arch) as launches:
            step(variant, call)
        facts = {"dtype": str(row["dtype"]), "arch": arch, "variant": variant.name, "first": not place}
        yield row | facts | {"launches": [asdict(launch) for launch in launches]}
