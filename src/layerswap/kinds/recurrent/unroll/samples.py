"""Short calls of a traced step, for the checks.

Nothing is known of the values that a step can take, so these are cut from the call's own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from layerswap.kinds.recurrent.engine.blas import uses_tf32
from layerswap.kinds.recurrent.engine.step import Per
from layerswap.kinds.recurrent.unroll.kind import LIVE, Geometry, traced_of
from layerswap.kinds.samples import Draws, Samples
from layerswap.runtime.call import Call

if TYPE_CHECKING:
    from layerswap.checks.samples import Sample

_TIMED_ROWS = 8192


class StepSamples(Samples):
    roundings = 3  # it rounds at each step

    def stock_layer(self, sample: Sample) -> nn.Module:
        raise TypeError("a step has no stock layer")

    def probes(self, call: Call, draws: Draws) -> list[Call]:
        # More than one tile of the batch, and more steps than the carries have slots.
        return [_resized(call, draws, 4, 19)._replace(geometry=Geometry(not call.geometry.reverse))]

    def workload(self, call: Call) -> Call:
        batch = min(max(call.x.shape[1], 16), 1024)
        return _resized(call, Draws(call.x.device, 0), _TIMED_ROWS // batch, batch)

    def as_stock(self, call: Call) -> None:
        return None

    def precision(self, call: Call, backend: str) -> torch.dtype:
        return (
            torch.float16 if backend == "triton" and uses_tf32(call) else traced_of(call).lowered.step.narrow
        )


def _resized(call: Call, draws: Draws, steps: int, batch: int) -> Call:
    """The first step's rows, over and over.

    Zeros would hide faults, so each number that learns is moved a little.
    """
    traced, tensors = traced_of(call), dict[str, Tensor]()
    picks = (draws.uniform((steps, batch)) * call.x.shape[1]).long().clamp(max=call.x.shape[1] - 1)
    for leaf in (*traced.inputs, *traced.noise):
        own = call.tensors[leaf.name].detach()
        own = own[0][picks] if leaf.per is Per.ROW else own if leaf.per is Per.CALL else own[picks[0]]
        if leaf.learns:
            own = own.nan_to_num(0, 0, 0)
            own = (own + draws.uniform(own.shape) * (own.abs().mean() / 8).where(own.any(), 0.1)).to(
                own.dtype
            )
        tensors[leaf.name] = own
    if LIVE in call.tensors:
        lengths = draws.uniform((batch,)) * (steps + 2)
        tensors[LIVE] = (torch.arange(steps, device=lengths.device)[:, None] < lengths).to(
            call.tensors[LIVE].dtype
        )
    return call._replace(tensors={name: tensors[name] for name in call.tensors})


SAMPLES = {"unroll": StepSamples()}
