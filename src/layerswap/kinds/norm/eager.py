"""A norm's formula, mapped over the channels of each chunk."""

from __future__ import annotations

import math

import torch

from layerswap.backends.eager import Maths, in_parts
from layerswap.backends.vmap import mapped
from layerswap.runtime.call import Call, Tensors, dense


def run(call: Call, tensors: Tensors, maths: Maths) -> Tensors:
    x = tensors.pop("x")
    rows = {"x": x.reshape(*x.shape[:2], -1).transpose(0, 1)}
    rows |= {
        name: tensors.pop(name).expand_as(rows["x"]) for name in call.program.formula.inputs & tensors.keys()
    }
    chunks = []
    for split in zip(
        *(tensor.split(call.geometry.chunk_size or x.shape[0], 1) for tensor in rows.values()), strict=True
    ):
        operands = tensors | dict(zip(rows, split, strict=True))
        chunks.append(in_parts(mapped(maths), operands, math.prod(split[0].shape[1:])))
    y = torch.cat([chunk.pop("y") for chunk in chunks], 1).transpose(0, 1).reshape(x.shape)
    return {"y": dense(y.to(call.x.dtype), call.x)} | {
        name: torch.stack([chunk[name] for chunk in chunks]) for name in chunks[0]
    }
