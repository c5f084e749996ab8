"""Each formula takes as few sweeps as its dependencies allow."""

import pytest
import torch

from layerswap.builtin import FORMULAS
from layerswap.ir import REDUCTIONS, walk
from layerswap.kinds.norm.maths import maths_for
from layerswap.schedule import Schedule
from tests.trace.interpreted import define, program_of


def schedule_of(formula, training=True):
    formula = FORMULAS.get(formula, formula)
    program = program_of(formula, dtype=torch.float32, training=training)
    if formula.gates:
        return program.kind.part("passes").schedule_of(program)
    maths = maths_for(program, False)
    return Schedule(maths.elements, *maths.passes)


@pytest.mark.parametrize(
    ("formula", "training", "forward", "backward"),
    [
        ("stock_batch_norm", True, 3, 2),  # mean, variance, y; all sums of the gradient, then dx
        ("stock_batch_norm", False, 1, 1),
        ("l1_norm", True, 3, 2),
        ("mean_only_norm", True, 2, 2),
        ("range_norm", True, 2, 2),  # the mean and both extremes share a sweep
        ("filter_response_norm", True, 2, 2),
        ("stock_lstm", True, 1, 1),
        ("peephole", True, 1, 1),
        ("layer_norm_lstm", True, 5, 3),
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


def test_a_variance_squares_what_is_already_centred():
    mean, variance, _ = schedule_of("stock_batch_norm").forward.sweeps
    (square,) = variance.terms
    assert (square.op, square.args[0].op) == ("mul", "sub")
    assert mean.reductions[0] in walk([square])
