from dataclasses import replace

import pytest
import torch

from benchmarks import plain as by_hand
from layerswap.builtin import FORMULAS, l1_norm
from layerswap.checks import cases, plain
from layerswap.checks.samples import Sample
from layerswap.checks.steps import tensors_of
from tests.checks.faults import one_value, plant

pytestmark = pytest.mark.filterwarnings("ignore:.*can get no gradient")


def test_a_wrong_kernel_fails_its_case(monkeypatch):
    (case,) = cases.basic_checks([l1_norm], "cpu")
    assert case()["status"] == "ok"
    plant(monkeypatch, "backward", "bias", one_value(0.01))
    assert case() == {"status": "failed", "backend": "cpp", "reason": "wrong gradient of bias"}


def test_a_case_on_cuda_holds_back_the_tuning_unless_it_is_timed():
    first_use = pytest.importorskip("layerswap.backends.triton.first_use")
    timed = cases.timings([l1_norm], "cuda", False)
    efforts = []
    for case in (*cases.basic_checks([l1_norm], "cuda"), *cases.warm_ups(timed), *timed):
        with case._watched():
            efforts.append(first_use._effort())
    assert efforts == ["first", "check", "time"]


def test_targets_are_for_cuda_alone_and_build():
    formulas = list(FORMULAS.values())
    assert not cases.targets(formulas, "cpu", True)
    targets = cases.targets(formulas, "cuda", True)
    assert {case.sample.formula.kind for case in targets} >= {"batch_norm", "lstm", "group_norm", "rms_norm"}
    for case in targets:
        small = replace(case.sample, shape=(2, 3, 8, 8)[: len(case.sample.shape)], dtype=torch.float64)
        x = small.input("cpu")
        layer, forward = plain.plain(small, x, compiled=False)
        written = by_hand.whole_layer(getattr(by_hand, small.formula.name), layer)
        torch.testing.assert_close(written(x), tensors_of(forward())[0])
    assert cases.Case("warm", Sample(l1_norm, (2, 3, 8, 8)), "cpu")() == {"status": "ok"}


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "ghost_norm", "dilation", "slstm", "zoneout"])
def test_the_rivals_compute_the_formula(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn, **_: fn)
    formula = FORMULAS[name]
    sample = Sample(formula, (4, 3, 5) if formula.kind == "lstm" else (4, 3, 5, 6))
    x = sample.input("cpu").requires_grad_()
    layer, forward = plain.plain(sample, x, compiled=True)
    results = []
    for run in (forward, forward, lambda: layer(x)):
        torch.manual_seed(0)
        y = tensors_of(run())[0]
        results.append((y, torch.autograd.grad(y.sin().sum(), x)))
    torch.testing.assert_close(results[:2], [results[2]] * 2)
