"""Run the user's own function, mapped over channels, samples or output elements. Autograd does the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layerswap import torch_private
from layerswap.backends.call import Call, Tensors, dense
from layerswap.backends.eager.mapping import mapped
from layerswap.trace import view

_CHUNK = 1 << 23  # elements that the formula sees at once


def without_autocast(device: str) -> AbstractContextManager[Any]:
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def run(call: Call) -> Tensors:
    """The outputs of `call`, differentiable to any order."""
    program, x = call.program, call.tensors["x"]
    dtype = program.signature.dtype
    tensors = {name: t if name == "batch_sizes" else t.to(dtype) for name, t in call.tensors.items()}
    # Run-time numbers are tensors here as they are while tracing, so that torch functions take them.
    eps = {"eps": x.new_full((), call.scalars["eps"], dtype=dtype)} if "eps" in call.scalars else {}
    options = {
        name: x.new_full((), float(value), dtype=dtype) if name in program.as_tensors else value
        for name, value in call.options.items()
    }

    def formula(operands: Mapping[str, Any]) -> Tensors:
        return view.call(program.formula, program.signature, {**operands, **eps}, options)

    with without_autocast(x.device.type):
        outputs = _KINDS[program.formula.kind](call, tensors, formula)
    if program.formula.kind == "lstm":
        return {name: value.to(x.dtype) for name, value in outputs.items()}
    return outputs | {"y": dense(outputs["y"].to(x.dtype), x)}


Formula = Callable[[Mapping[str, Any]], Tensors]


def _in_parts(fn: Callable[[Tensors], Tensors], operands: Tensors, each: int) -> Tensors:
    """`fn` on a few channels at a time. Its temporaries are then recomputed in backward, not kept."""
    channels, step = len(operands["x"]), max(1, _CHUNK // max(1, each))
    if step >= channels:
        return fn(operands)
    recompute = torch.is_grad_enabled() and not torch_private.func_transforms_active()
    splits = zip(*(tensor.split(step) for tensor in operands.values()), strict=True)
    parts = [dict(zip(operands, split, strict=True)) for split in splits]
    results = [checkpoint(fn, part, use_reentrant=False) if recompute else fn(part) for part in parts]
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}


def _norm(call: Call, tensors: Tensors, formula: Formula) -> Tensors:
    x = tensors.pop("x")
    rows = {"x": x.reshape(*x.shape[:2], -1).transpose(0, 1)}
    rows |= {
        name: tensors.pop(name).expand_as(rows["x"]) for name in call.program.formula.inputs & tensors.keys()
    }
    chunks = []
    for split in zip(*(tensor.split(call.chunk, 1) for tensor in rows.values()), strict=True):
        operands = tensors | dict(zip(rows, split, strict=True))
        chunks.append(_in_parts(mapped(formula), operands, math.prod(split[0].shape[1:])))
    y = torch.cat([chunk.pop("y") for chunk in chunks], 1).transpose(0, 1).reshape(x.shape)
    return {"y": y} | {name: torch.stack([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _depthwise(call: Call, tensors: Tensors, formula: Formula) -> Tensors:
    x, windows = tensors["x"], call.windows
    lengths = call.output_lengths()
    taps = math.prod(window.size for window in windows)
    pads = [side for window in reversed(windows) for side in (window.before, window.after)]
    tensors["weight"] = tensors["weight"].flatten(1)

    def channel(operands: Tensors) -> Tensors:
        return mapped(lambda position: formula({**operands, **position}))({"x": operands["x"]})

    def unfolded(operands: Tensors) -> Tensors:
        under = F.pad(operands["x"], pads, value=call.program.formula.pad_value)
        for dim, window in enumerate(windows, 2):
            under = under.unfold(dim, window.span, window.stride)[..., :: window.dilation]
        return mapped(channel)({**operands, "x": under.reshape(len(under), -1, taps)})

    x = x.transpose(0, 1).repeat_interleave(len(tensors["weight"]) // x.shape[1], 0)
    y = _in_parts(unfolded, {**tensors, "x": x}, x.shape[1] * math.prod(lengths) * taps)["y"]
    return {"y": y.reshape(*x.shape[:2], *lengths).transpose(0, 1)}


def _lstm(call: Call, tensors: Tensors, formula: Formula) -> Tensors:
    declared, sizes = call.program.formula, call.batch_sizes()
    state = {name: tensors[name] for name in view.state_names(declared)}
    shape = (len(declared.gates), state["c"].shape[1])
    shared = {name: tensors[name] for name in declared.params}
    if "bias" in tensors:
        shared["bias"] = tensors["bias"].view(shape)
    once = {
        name: tensors[name] for name, n in declared.noise.items() if n.per == "sequence" and name in tensors
    }
    rows = {
        name: tensors[name] for name in (*declared.noise, *declared.inputs) if name in tensors.keys() - once
    }
    rows["from_input"] = F.linear(tensors["x"], tensors["weight_ih"]).unflatten(1, shape)
    steps = {name: tensor.split(sizes) for name, tensor in rows.items()}
    # Noise is not drawn in a mode whose results do not depend on it.
    shared |= {name: state["c"].new_zeros(shape[1]) for name in declared.noise if name not in tensors}
    cell = mapped(lambda sample: formula({**shared, **sample}))

    ys: dict[int, Tensor] = {}
    for step, live in sorted(enumerate(sizes), reverse=call.reverse):
        operands = {name: tensor[:live] for name, tensor in (state | once).items()}
        operands |= {name: parts[step] for name, parts in steps.items()}
        operands["from_hidden"] = F.linear(operands["h"], tensors["weight_hh"]).unflatten(1, shape)
        new = cell(operands) if live else {**operands, "h": operands["c"]}
        ys[step] = new.get("y", new["h"])
        if "weight_hr" in tensors:
            new["h"] = F.linear(new["h"], tensors["weight_hr"])
        for name, old in state.items():
            state[name] = new[name] if live == len(old) else torch.cat([new[name], old[live:]])
    return {"y": torch.cat([ys[step] for step in sorted(ys)]), **state}


_KINDS = {"batch_norm": _norm, "lstm": _lstm, "depthwise_conv": _depthwise}
