"""Each formula takes as few sweeps as its dependencies allow."""

import pytest
import torch

from layerswap.builtin import FORMULAS
from layerswap.checks.recording import first_call
from layerswap.checks.samples import Sample
from layerswap.engine.stages import Product
from layerswap.ir import REDUCTIONS, walk
from layerswap.kinds.norm.maths import maths_for
from layerswap.kinds.recurrent.wiring import wired
from layerswap.schedule import Schedule
from tests.trace.interpreted import define, program_of


def schedule_of(formula, training=True):
    formula = FORMULAS.get(formula, formula)
    program = program_of(formula, dtype=torch.float32, training=training)
    maths = maths_for(program, False)
    return Schedule(maths.elements, *maths.passes)


@pytest.mark.parametrize(
    ("formula", "training", "forward", "backward"),
    [
        ("stock_batch_norm", True, 2, 2),  # mean and variance, y; all sums of the gradient, then dx
        ("stock_batch_norm", False, 1, 1),
        ("l1_norm", True, 3, 2),
        ("mean_only_norm", True, 2, 2),
        ("range_norm", True, 2, 2),  # the mean and both extremes share a sweep
        ("filter_response_norm", True, 2, 2),
        (define("batch_norm", "x - (x - (x - x.mean()).abs().mean()).abs().mean()"), True, 4, 2),
    ],
)
def test_sweep_counts(formula, training, forward, backward):
    schedule = schedule_of(formula, training)
    assert (len(schedule.forward.sweeps), len(schedule.backward.sweeps)) == (forward, backward)
    for plan in (schedule.forward, schedule.backward):
        known = set(plan.slots[: plan.given])
        for sweep in plan.sweeps:
            read = walk([*sweep.terms, *sweep.stores], stop=known)
            assert {node for node in read if node.op in REDUCTIONS} <= known
            known.update(sweep.reductions)
        assert sum(bool(sweep.stores) for sweep in plan.sweeps) == 1


@pytest.mark.parametrize("name", ["stock_lstm", "peephole", "stock_gru"])
def test_a_step_without_reductions_has_one_product_in_its_loop(name):
    sample = Sample(FORMULAS[name], (3, 2, 8))
    recurrence = wired(first_call(sample.swapped("cpu"), sample.input("cpu")))
    for backward in (False, True):
        loop = recurrence.scheduled(backward, False).loop
        assert sum(isinstance(stage, Product) for stage in loop) == 1 and len(loop) <= 3


@pytest.mark.parametrize(
    "spread",
    [
        "x.var()",
        "x.std()",
        "((x - x.mean()) ** 2).mean()",
        "(x.mean() - x).square().sum()",
        "torch.linalg.vector_norm(x - x.mean())",
        "(x - x.amax()).pow(2).mean()",
        "x.tanh().var() + x.var()",
    ],
)
def test_a_sum_of_squares_joins_the_sweep_of_its_mean(spread):
    first, _ = schedule_of(define("batch_norm", f"x / ({spread})")).forward.sweeps
    assert len(first.centres) == spread.count("+") + 1


@pytest.mark.parametrize(
    "formula",
    [
        "masked_norm",
        define("batch_norm", "x / (x.exp() * (x - x.mean()) ** 2).sum()"),  # weighted
        define("batch_norm", "x / ((x - x.mean(1, keepdim=True)) ** 2).sum()"),  # about each sample's mean
        define("batch_norm", "x / (x.var() + (x - x.mean()).abs().mean())"),  # the second sweep would stay
        define("batch_norm", "x / ((x - layer.running_mean) ** 2).sum()"),  # it waits for nothing
    ],
)
def test_other_sums_of_squares_stay_as_written(formula):
    assert not any(sweep.centres for sweep in schedule_of(formula).forward.sweeps)
