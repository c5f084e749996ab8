"""Run a long sequence a stretch at a time, each under a checkpoint, where a kernel would save too much."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layerswap.engine.step import Per
from layerswap.programs.call import Tensors
from layerswap.runtime.overrides import overrides
from layerswap.torch_private.modes import is_traced_or_transformed
from layerswap.unrolling.program import LIVE
from layerswap.unrolling.tracing import Traced

_MOST_BYTES = 64 << 20  # of the states that one call may save
_SHORTEST = 16


def length_for(traced: Traced, x: Tensor) -> int | None:
    """How many steps a stretch has, if one would not do."""
    if not torch.is_grad_enabled() or is_traced_or_transformed() or overrides().interceptor:
        return None
    if any(leaf.dtype != traced.lowered.step.real for leaf in traced.outputs if leaf.per is Per.CARRY):
        return None  # it would be rounded between stretches
    state = sum(math.prod(leaf.shape) for leaf in traced.inputs if leaf.per is Per.CARRY)
    length = max(_SHORTEST, _MOST_BYTES // (state * x.shape[1] * traced.lowered.step.real.itemsize))
    return length if length < x.shape[0] else None


def run(
    kernel: Callable[[Tensors], Sequence[Tensor]],
    traced: Traced,
    tensors: Tensors,
    length: int,
    reverse: bool,
) -> Sequence[Tensor]:
    rows = [LIVE, *(leaf.name for leaf in (*traced.inputs, *traced.noise) if leaf.per is Per.ROW)]
    pieces = {name: tensors[name].split(length) for name in rows if name in tensors}
    states, order = [leaf.name for leaf in traced.inputs if leaf.per is Per.CARRY], -1 if reverse else 1
    names, outputs = list(tensors), []

    def stretch(*operands: Tensor) -> Sequence[Tensor]:
        return kernel(dict(zip(names, operands, strict=True)))

    for at in range(len(pieces["x"]))[::order]:
        given = tensors | {name: parts[at] for name, parts in pieces.items()}
        results = checkpoint(stretch, *given.values(), use_reentrant=False)
        tensors = tensors | dict(zip(states, results[-len(states) :], strict=True))
        outputs.append(results[: -len(states)])
    return [*map(torch.cat, zip(*outputs[::order], strict=True)), *(tensors[name] for name in states)]
