"""A traced step's own torch calls, in a loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from layerswap.engine.step import Per
from layerswap.programs.call import Tensors
from layerswap.unrolling.loop import loop
from layerswap.unrolling.program import LIVE, StepCall
from layerswap.unrolling.tracing import Traced


def run(call: StepCall, tensors: Tensors) -> Tensors:
    traced, real = call.program.traced, call.program.dtype
    given = {
        leaf: tensors[leaf.name] if leaf.dtype.is_floating_point else call.tensors[leaf.name].to(leaf.dtype)
        for leaf in traced.inputs
    }
    xs, state = ([t for leaf, t in given.items() if leaf.per is per] for per in (Per.ROW, Per.CARRY))
    others = list(given.values())[len(xs) + len(state) :]
    replay = partial(_with_autograd, traced) if traced.graph.uses_autograd else traced.graph.replay

    def step(x: Sequence[Tensor], old: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = replay([*x[: len(xs)], *old, *others], x[len(xs) :], real)
        return results[: -len(old)], results[-len(old) :]

    live = tensors[LIVE] != 0 if LIVE in tensors else None
    ys, final = loop(
        step, [*xs, *(tensors[leaf.name] for leaf in traced.noise)], state, live, call.geometry.reverse
    )
    widened = real != traced.lowered.step.real  # as a check's reference is
    results = zip(traced.outputs, (*ys, *final), strict=True)
    return {leaf.name: value.to(real if widened else leaf.dtype) for leaf, value in results}


def _with_autograd(
    traced: Traced, inputs: Sequence[Tensor], noise: Sequence[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """As it was traced, whether or not this call wants gradients."""
    wanted = torch.is_grad_enabled() and any(one.requires_grad for one in inputs)
    with torch.inference_mode(False), torch.enable_grad():
        inputs, noise = ([t.clone() if t.is_inference() else t for t in own] for own in (inputs, noise))
        given = [
            one.detach().requires_grad_() if leaf.learns and not (wanted and one.requires_grad) else one
            for leaf, one in zip(traced.inputs, inputs, strict=True)
        ]
        results = traced.graph.replay(given, noise, dtype)
    return results if wanted else [one.detach() for one in results]
