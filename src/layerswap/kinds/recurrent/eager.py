"""A cell's formula, mapped over the samples of each step."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.backends.eager import Maths
from layerswap.backends.vmap import mapped
from layerswap.engine.directions import calls_of
from layerswap.engine.geometry import BATCH_SIZES, step_starts
from layerswap.kinds.recurrent.operands import BIASES, RELU, hidden_size
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall


def run(call: FormulaCall, tensors: Tensors, maths: Maths) -> Tensors:
    each = [_one_direction(own, maths) for own in calls_of(call._replace(tensors=tensors))]
    outputs = {name: torch.cat([own[name] for own in each], 1) for name in each[0]} if each[1:] else each[0]
    return {name: value.to(call.x.dtype) for name, value in outputs.items()}


def _one_direction(call: FormulaCall, maths: Maths) -> Tensors:
    tensors = call.tensors
    formula, batch, hidden = call.program.formula, tensors["h"].shape[0], hidden_size(tensors)
    sizes = [batch]  # which is symbolic where the layer lies in a step of `ls.unroll`
    if BATCH_SIZES in tensors or call.x.shape[0] != batch:
        starts = step_starts(tensors.get(BATCH_SIZES), len(call.x), batch)
        sizes = [end - start for start, end in pairwise(starts)]
    state = {name: tensors[name] for name in call.program.differentiable[1:]}
    shape = (len(formula.gates), hidden)
    shared = {name: tensors[name] for name in formula.params}
    shared |= {RELU: tensors["x"].new_full((), call.geometry.relu)}
    if "bias_ih" in tensors:  # version 1 exported their sum alone
        shared |= {name: tensors.get(name, 0 * tensors["bias_ih"]).view(shape) for name in BIASES}
        shared["bias"] = shared["bias_ih"] + shared["bias_hh"]
    once = {
        name: tensors[name] for name, n in formula.noise.items() if n.per == "sequence" and name in tensors
    }
    once |= {
        name: tensors[name][0] for name in formula.inputs if name in tensors and tensors[name].dim() == 3
    }
    rows = {
        name: tensors[name] for name in (*formula.noise, *formula.inputs) if name in tensors.keys() - once
    }
    rows["from_input"] = F.linear(tensors["x"], tensors["weight_ih"]).unflatten(1, shape)
    steps = {name: tensor.split(sizes) if sizes[1:] else [tensor] for name, tensor in rows.items()}
    # Noise is not drawn in a mode whose results do not depend on it.
    shared |= {name: state["h"].new_zeros(hidden) for name in formula.noise if name not in tensors}
    cell = mapped(lambda sample: maths({**shared, **sample}))

    ys: dict[int, Tensor] = {}
    for step, live in sorted(enumerate(sizes), reverse=call.geometry.reverse):
        operands = {name: t[:live] if sizes[1:] else t for name, t in (state | once).items()}
        operands |= {name: parts[step] for name, parts in steps.items()}
        operands["from_hidden"] = F.linear(operands["h"], tensors["weight_hh"]).unflatten(1, shape)
        new = cell(operands) if live else {**operands, "h": operands.get("c", operands["h"])}
        ys[step] = new.get("y", new["h"])
        if "weight_hr" in tensors:
            new["h"] = F.linear(new["h"], tensors["weight_hr"])
        for name, old in state.items():
            state[name] = new[name] if live == old.shape[0] else torch.cat([new[name], old[live:]])
    return {"y": torch.cat([ys[step] for step in sorted(ys)]), **state}
