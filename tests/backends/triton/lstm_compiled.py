"""Compile cells at real sizes. Arguments are `formula,dtype,steps,batch,hidden,projection,arch,variant`."""

import dataclasses
import json
import sys
import warnings

import torch

from layerswap import ops
from layerswap.backends.call import Call
from layerswap.backends.triton import lstm
from layerswap.backends.triton.trial import needs
from layerswap.builtin import FORMULAS
from tests.backends.triton.driver import compiling


def meta_call(name, dtype, steps, batch, hidden, projection=0):
    formula, rows, fed = FORMULAS[name], steps * batch, projection or hidden
    width = len(formula.gates) * hidden
    shapes = {"x": (rows, hidden), "weight_ih": (width, hidden), "weight_hh": (width, fed), "bias": (width,)}
    shapes |= {"h": (batch, fed), **dict.fromkeys(("c", *formula.states), (batch, hidden))}
    shapes |= {"weight_hr": (projection, hidden)} if projection else {}
    shapes |= {key: (*param.lead, hidden) for key, param in formula.params.items()}
    shapes |= {key: (rows if noise.per == "step" else batch, hidden) for key, noise in formula.noise.items()}
    shapes |= dict.fromkeys(formula.inputs, (rows,))
    tensors = {key: torch.empty(shape, dtype=dtype, device="meta") for key, shape in shapes.items()}
    program = ops.Binding(formula).program(True, dtype, tuple(tensors))
    return Call(program, tensors, {f"option.{key}": formula.defaults[key] for key in program.runtime}, (0,))


def compiled(case):
    """The launches of forward plus backward. `variant` is a place in the list, or `all`."""
    name, dtype, *sizes, arch, variant = case.split(",")
    torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    call = meta_call(name, getattr(torch, dtype, torch.float32), *map(int, sizes))
    found = {}
    with compiling(int(arch)) as launches:
        offered = lstm.variants(call)
        for kernel in offered if variant == "all" else [offered[int(variant)]]:
            outputs, saved = kernel.forward(call, True)
            kernel.backward(call, saved, outputs, needs(call))
            distinct = {launch.name: dataclasses.asdict(launch) for launch in launches}
            found[kernel.name] = {"count": len(launches), "kernels": list(distinct.values())}
            launches.clear()
    return found


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*can get no gradient")
    print(json.dumps([compiled(case) for case in sys.argv[1:]]))
