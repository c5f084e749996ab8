"""Short calls of a traced step, for the checks.

Nothing is known of the values that a step can take, so these are cut from the call's own.
"""

from __future__ import annotations

import torch
from torch import Tensor

from layerswap.backends.probes import Draws, Probes
from layerswap.engine.blas import uses_tf32
from layerswap.engine.step import Per
from layerswap.engine.tiled.recurrence import CHUNK, TiledRecurrence
from layerswap.unrolling.program import LIVE, Geometry, StepCall, UnrolledProgram

_TIMED_ROWS = 8192


class StepProbes(Probes[UnrolledProgram]):
    roundings = 3  # it rounds at each step

    def probes(self, call: StepCall, draws: Draws) -> list[StepCall]:
        # More than one tile of the batch, and more steps than the carries have slots or than one chunk has.
        steps, batch = (CHUNK + 2, 2) if _is_tiled(call) else (4, 19)
        return [_resized(call, draws, steps, batch)._replace(geometry=Geometry(not call.geometry.reverse))]

    def workload(self, call: StepCall) -> StepCall:
        batch = min(max(call.x.shape[1], 16), 1024)
        return _resized(call, Draws(call.x.device, 0), _TIMED_ROWS // batch, batch)

    def precision(self, call: StepCall, backend: str) -> torch.dtype:
        return (
            torch.float16
            if backend == "triton" and not _is_tiled(call) and uses_tf32(call)
            else call.program.traced.lowered.step.narrow
        )


def _is_tiled(call: StepCall) -> bool:
    return isinstance(call.program.recurrence, TiledRecurrence)


def _resized(call: StepCall, draws: Draws, steps: int, batch: int) -> StepCall:
    """The first step's rows, over and over.

    Zeros would hide faults, so each number that learns is moved a little.
    """
    traced, tensors = call.program.traced, dict[str, Tensor]()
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
