"""Made-up norms, for the checks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from layerswap.kinds.norm.geometry import COUNT, Geometry
from layerswap.kinds.samples import Draws, Samples
from layerswap.runtime.call import Call

if TYPE_CHECKING:
    from layerswap.checks.samples import Sample


class NormSamples(Samples):
    stock_formula = "stock_batch_norm"
    ranks = (2, 3, 4, 5)
    shown = (8, 64, 32, 32)
    checked = (37, 19, 9, 11)
    timed = {"cpu": (32, 64, 28, 28), "cuda": (128, 64, 28, 28)}

    def stock_layer(self, sample: Sample) -> nn.Module:
        return {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(sample.shape), nn.BatchNorm1d)(sample.shape[1])

    def probes(self, call: Call, draws: Draws) -> list[Call]:
        geometry = call.geometry
        x = draws.image(call.x, [1] * (call.x.ndim - 2), 3 if geometry.chunk_size else 1)
        made = {
            name: draws.uniform((len(x), x.shape[2:].numel())) < 0.8 for name in call.program.formula.inputs
        }
        made |= {"x": x, COUNT: x.new_full((), 3)}
        geometry = geometry._replace(chunk_size=geometry.chunk_size and (len(x) + 1) // 3)
        return [Call(call.program, draws.operands(call, made), call.numbers, geometry)]

    def as_stock(self, call: Call) -> Call:
        return call._replace(geometry=Geometry(0))


SAMPLES = {"batch_norm": NormSamples()}
