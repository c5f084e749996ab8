"""An output that the loss does not use sends back no gradient.

A kernel's backward would take zeros for it. Zero times infinity is NaN, and an optimizer decays a weight
whose gradient is zero. Where that can happen, the forward runs again, for a backward without that output.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from layerswap.backends import eager
from layerswap.programs.call import Call, Differentiate, Tensors
from layerswap.runtime.dispatch import run_call
from layerswap.runtime.overrides import uncounted
from layerswap.runtime.steps import StepRunner
from layerswap.unrolling.program import UnrolledProgram, program_of
from layerswap.unrolling.tracing import without_gradients


def backward_from(
    program: UnrolledProgram, arrived: Collection[str], needs: Sequence[str], backend: str
) -> Differentiate | None:
    reach, live = program.traced.reach, set(arrived)
    # A state that a used output reads is used too, as it is an output of the step before.
    while earlier := {name for output in live for name in reach.inputs.get(output, ())} - live:
        live |= earlier
    unused = frozenset(reach.inputs.keys() - live)
    shared = {product for output in live for product in reach.products.get(output, ())}
    if not unused or (live.issuperset(needs) and all(reach.products[output] <= shared for output in unused)):
        return None
    if unused not in program.derived:
        pruned = program_of(without_gradients(program.traced, unused), program.name, program.has_lengths)
        program.derived[unused] = pruned
    runner = program.derived.get((unused, backend)) or StepRunner(program.kind, program.name, backend, False)
    program.derived[unused, backend] = runner
    return partial(_recomputed, program.derived[unused], runner, needs)


def _recomputed(
    program: UnrolledProgram, runner: StepRunner, needs: Sequence[str], call: Call, grads: Tensors
) -> Sequence[Tensor | None]:
    def run(call: Call) -> Tensors:
        with uncounted():
            results = run_call(runner, call, (call.geometry, call.x.shape))
        return dict(zip(program.differentiable, results, strict=True))

    reached = program.learns & set().union(*program.traced.reach.inputs.values())
    wanted = [name for name in needs if name in reached]
    found = eager.gradients(call._replace(program=program), grads, wanted, torch.is_grad_enabled(), run)
    return [*map(dict(zip(wanted, found, strict=True)).get, needs)]
