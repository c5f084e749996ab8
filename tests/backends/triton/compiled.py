"""Compile the launches of norms and convolutions at real sizes, and print what they need as JSON.

The one argument is a JSON list of rows: `arch`, `every` for all variants, and the arguments of `described`.
"""

import json
import sys
from dataclasses import asdict

import torch

from layerswap import ops
from layerswap.backends.triton import module_for
from layerswap.builtin import FORMULAS
from tests.backends.triton.driver import compiling


def described(name, shape, dtype="float32", last=False, kernel=3, stride=1, training=True):
    """The call that a layer makes on meta tensors."""
    formula, calls, dtype = FORMULAS[name], [], getattr(torch, dtype)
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


def compiled(arch, every=False, **row):
    """The launches of forward plus backward, for each variant by name."""
    call, found = described(**row), {}
    with compiling(arch) as launches:
        variants = module_for(call.program.formula.kind).variants(call)
        for variant in variants if every else variants[:1]:
            step(variant, call)
            found[variant.name] = [asdict(launch) for launch in launches]
            launches.clear()
    return found


if __name__ == "__main__":
    print(json.dumps([compiled(**row) for row in json.loads(sys.argv[1])]))
