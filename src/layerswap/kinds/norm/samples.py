"""Made-up norms, for the checks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from layerswap.backends.probes import Draws
from layerswap.kinds.norm.geometry import ALONE, COUNT, Form, form_of, sizes_of
from layerswap.kinds.samples import Samples, Sizing
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.layout import dense

Shape = tuple[int, ...]


def _fed(call: FormulaCall) -> list[str]:
    return [name for name in call.program.formula.inputs if name in call.tensors]


def _alone(call: FormulaCall) -> FormulaCall:
    """Each rank checks and times on its own, and some find the answer in their cache."""
    group = call.geometry.process_group and ALONE
    return call._replace(geometry=call.geometry._replace(process_group=group))


def _made_up(call: FormulaCall, draws: Draws, x: Tensor, sides: Mapping[str, Sequence[int]]) -> FormulaCall:
    """A call of the same layer on `x`, with side inputs of these shapes."""
    made, program = {"x": x, COUNT: call.tensors.get(COUNT, x).new_full((), 3)}, call.program
    for name, shape in sides.items():
        values = draws.uniform(shape)
        made[name] = (values + 0.5) * (values < 0.8)  # some zeros, as a mask has
    tensors = draws.operands(call, made)
    for name in program.buffers:  # a backward has only those that it reads
        if name not in tensors and name not in program.signature.absent:
            lead = program.formula.buffers[name].lead if name in program.formula.buffers else ()
            tensors[name] = (draws.uniform((x.shape[1], *lead)) + 0.5).to(program.dtype)
    return _alone(call._replace(tensors=tensors))


class BatchNormSamples(Samples):
    stock_formula = "stock_batch_norm"
    ranks: ClassVar[Shape] = (2, 3, 4, 5)
    shown: ClassVar[Shape] = (8, 64, 32, 32)
    checked: ClassVar[Shape] = (37, 19, 9, 11)
    timed: ClassVar[Mapping[str, Shape]] = {"cpu": (32, 64, 28, 28), "cuda": (128, 64, 28, 28)}

    def stock_layer(self, sample: Sizing) -> nn.Module:
        return {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(sample.shape), nn.BatchNorm1d)(sample.shape[1])

    def probes(self, call: FormulaCall, draws: Draws) -> list[FormulaCall]:
        x, samples = self._input(call, draws)
        positions = math.prod(x.shape[-call.geometry.features or 2 :])
        shapes = {Form.POSITIONS: (samples, positions), Form.CHANNELS: (x.numel() // positions, 1, 1)}
        sides = {name: shapes.get(form_of(call.program, name), x.shape) for name in _fed(call)}
        probe = _made_up(call, draws, x, sides)
        if call.program.formula.chunk_size:
            chunk_size = (len(x) + 1) // 3 if call.geometry.chunks(call.x) > 1 else len(x)
            probe = probe._replace(geometry=probe.geometry._replace(chunk_size=chunk_size))
        return [probe]

    def full_size_probes(self, call: FormulaCall, draws: Draws) -> list[FormulaCall]:
        x = torch.empty_like(call.x).copy_(draws.normal(call.x.shape) + 0.5)
        return [_made_up(call, draws, x, {name: call.tensors[name].shape for name in _fed(call)})]

    def _input(self, call: FormulaCall, draws: Draws) -> tuple[Tensor, int]:
        """A small `x`, and how many samples a kernel sees in it."""
        x = draws.image(call.x, [1] * (call.x.ndim - 2), 3 if call.program.formula.chunk_size else 1)
        return x, len(x)

    def workload(self, call: FormulaCall) -> FormulaCall:
        return _alone(super().workload(call))

    def as_stock(self, call: FormulaCall) -> FormulaCall:
        chunk_size = 0 if call.program.formula.chunk_size else call.geometry.chunk_size
        return call._replace(geometry=call.geometry._replace(chunk_size=chunk_size))


class GroupNormSamples(BatchNormSamples):
    stock_formula = "stock_group_norm"
    checked = (5, 24, 9, 11)
    timed = {"cpu": (4, 320, 48, 48), "cuda": (16, 320, 64, 64)}

    def stock_layer(self, sample: Sizing) -> nn.Module:
        """32 groups, as most models have, or as many as fit."""
        return nn.GroupNorm(math.gcd(32, sample.shape[1]), sample.shape[1])

    def _input(self, call: FormulaCall, draws: Draws) -> tuple[Tensor, int]:
        x = dense(super()._input(call, draws)[0][: 3 if len(call.x) > 1 else 1], call.x)
        return x, len(x)


class InstanceNormSamples(GroupNormSamples):
    stock_formula = "stock_instance_norm"
    ranks = (3, 4, 5)
    checked = (5, 19, 9, 11)
    timed = {"cpu": (8, 64, 72, 72), "cuda": (32, 64, 128, 128)}

    def stock_layer(self, sample: Sizing) -> nn.Module:
        stock = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}[len(sample.shape)]
        return stock(sample.shape[1], affine=True)


class LayerNormSamples(BatchNormSamples):
    stock_formula = "stock_layer_norm"
    ranks = (1, 2, 3, 4, 5)
    shown = (4096, 768)
    checked = (5, 7, 83)
    timed = {"cpu": (4096, 768), "cuda": (32768, 768)}

    def stock_layer(self, sample: Sizing) -> nn.Module:
        return nn.LayerNorm(sample.shape[-1])

    def side_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape

    def _input(self, call: FormulaCall, draws: Draws) -> tuple[Tensor, int]:
        sizes, row = sizes_of(call), call.x.shape[-call.geometry.features :]
        rows = (
            8 + sizes.channels % 8 if sizes.transposed else 9
        )  # the remainder decides the width of the loads
        x = draws.normal((min(sizes.samples, 2), rows, *row)) + 0.5
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if sizes.transposed else x, len(x)


class RMSNormSamples(LayerNormSamples):
    stock_formula = "stock_rms_norm"

    def stock_layer(self, sample: Sizing) -> nn.Module:
        return nn.RMSNorm(sample.shape[-1])


SAMPLES = {
    "batch_norm": BatchNormSamples(),
    "group_norm": GroupNormSamples(),
    "instance_norm": InstanceNormSamples(),
    "layer_norm": LayerNormSamples(),
    "rms_norm": RMSNormSamples(),
}
