"""A norm's formula, mapped over all that it sees one at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from layerswap.backends.eager import Maths, in_parts
from layerswap.backends.vmap import mapped
from layerswap.errors import LayerSwapError
from layerswap.kinds.norm import exchange
from layerswap.kinds.norm.geometry import ALONE, Form, Sizes, axes_of, form_of, sizes_of
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.layout import dense


def run(call: FormulaCall, tensors: Tensors, maths: Maths) -> Tensors:
    if call.geometry.process_group not in (0, ALONE):
        return _gathered(call, tensors, maths)
    sizes, formula = sizes_of(call, by_layout=False), call.program.formula
    cubes = {
        name: as_cube(call, name, tensors.pop(name), sizes).expand(sizes[:3])
        for name in ("x", *formula.inputs)
        if name in tensors
    }
    if call.geometry.features:
        declared = {**formula.params, **formula.buffers}
        whole = {name: t.movedim(0, -1) if name in declared else t.flatten() for name, t in tensors.items()}
        rows = {name: cube.flatten(0, 1) for name, cube in cubes.items()}
        y = in_parts(mapped(lambda row: maths(whole | row)), rows, sizes.positions)["y"]
        return {"y": y.reshape(call.x.shape).to(call.x.dtype).contiguous()}
    over = _by_chunk if "N" in axes_of(call.program) else _by_sample
    outputs = over(call, cubes, tensors, maths)
    return outputs | {"y": dense(outputs["y"].reshape(call.x.shape).to(call.x.dtype), call.x)}


def as_cube(call: FormulaCall, name: str, tensor: Tensor, sizes: Sizes) -> Tensor:
    """`x`, its gradient or a side input, in a shape that broadcasts to `[N, C, S]`."""
    form = form_of(call.program, name) if name in call.program.formula.inputs else Form.DENSE
    channels = 1 if form is Form.POSITIONS else sizes.channels
    return tensor.reshape(sizes.samples, channels, 1 if form is Form.CHANNELS else sizes.positions)


def _by_chunk(call: FormulaCall, cubes: Tensors, per_channel: Tensors, maths: Maths) -> Tensors:
    step, chunks, turned = call.geometry.chunk_size, [], [cube.transpose(0, 1) for cube in cubes.values()]
    for split in zip(*(cube.split(step, 1) if step else [cube] for cube in turned), strict=True):
        operands = per_channel | dict(zip(cubes, split, strict=True))
        chunks.append(in_parts(mapped(maths), operands, math.prod(split[0].shape[1:])))
    y = torch.cat([chunk.pop("y") for chunk in chunks], 1).transpose(0, 1)
    return {"y": y} | {name: torch.stack([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _by_sample(call: FormulaCall, cubes: Tensors, per_channel: Tensors, maths: Maths) -> Tensors:
    if groups := call.geometry.groups:
        cubes = {name: cube.unflatten(1, (groups, -1)) for name, cube in cubes.items()}
        per_channel = {name: t.unflatten(0, (groups, -1)).movedim(1, -1) for name, t in per_channel.items()}
    each = math.prod(cubes["x"].shape[1:])
    return in_parts(mapped(lambda sample: mapped(maths)(per_channel | sample)), cubes, each)


def _gathered(call: FormulaCall, tensors: Tensors, maths: Maths) -> Tensors:
    """Every rank runs the formula on the joined batch."""
    x, group = call.x, exchange.GROUPS[call.geometry.process_group]
    shapes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shapes, tuple(x.shape), group=group)
    if len({shape[1:] for shape in shapes}) > 1:
        raise LayerSwapError(f"to synchronise {call.program.name}, only the batch may differ: {shapes}")
    start = sum(shape[0] for shape in shapes[: dist.get_rank(group)])
    rest = sum(shape[0] for shape in shapes) - start - len(x)
    joined = {
        name: _Summed.apply(F.pad(part, [0, 0] * (part.ndim - 1) + [start, rest]), group)
        for name, part in tensors.items()
        if name == "x" or name in call.program.formula.inputs
    }
    local = call.with_tensors(joined)._replace(geometry=call.geometry._replace(process_group=0))
    outputs = run(local, tensors | joined, maths)
    return outputs | {"y": dense(outputs["y"][start : start + len(x)].to(x.dtype), x)}


class _Summed(torch.autograd.Function):
    """The sum over all ranks, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.group), None
