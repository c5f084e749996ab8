"""The harness must catch faults that are planted in the real templates."""

import pytest
import torch

from layerswap.backends import triton
from tests.backends.agreement import check_conv, check_norm

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a planted fault could harm a real device")
load = pytest.importorskip("layerswap.backends.triton.load")
errors = pytest.importorskip("triton.runtime.errors")


@pytest.fixture
def plant(monkeypatch):
    def plant(right, wrong):
        def faulty(name, source):
            assert right in source
            return stock(name, source.replace(right, wrong))

        stock = load.load
        monkeypatch.setattr(load, "load", faulty)
        # Not the cached choice, which would keep the fault for later tests.
        monkeypatch.setattr(
            triton, "kernel_for", lambda call: triton.module_for(call.program.formula.kind).variants(call)[0]
        )

    return plant


def norm():
    check_norm("l1_norm", "triton", shape=(3, 2, 5))


def conv():
    check_conv("funnel", "triton", shape=(1, 2, 3, 5))


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [(norm, "live = (p < end)", "live = (p <= end)"), (conv, "live & (w >= 0)", "live & (w >= -1)")],
)
def test_a_mask_that_reaches_outside_is_caught(plant, check, right, wrong):
    plant(right, wrong)
    with pytest.raises(errors.InterpreterError, match="outside its tensors"):
        check()


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (norm, "stored[0], live)", "stored[0], live & (p > 0))"),  # leaves an output unwritten
        (norm, "tl.where(live, combine", "tl.where(p >= 0, combine"),  # sums lanes that were never loaded
        (conv, "at, real, 0.0)", "at, real)"),
    ],
)
def test_a_mask_that_leaves_poison_is_caught(plant, check, right, wrong):
    plant(right, wrong)
    with pytest.raises(AssertionError, match=r"(?s)^y: .*nan"):
        check()


@pytest.mark.parametrize(
    ("check", "right", "wrong", "name"),
    [
        (norm, "values[i], leads", "values[i] * (1 + 0.01 * BACKWARD), leads", "weight|bias"),
        (conv, "total + term, total", "total + term * 1.01, total", "x"),
    ],
)
def test_a_wrong_gradient_is_caught(plant, check, right, wrong, name):
    plant(right, wrong)
    with pytest.raises(AssertionError, match=f"gradient of ({name})"):
        check()
