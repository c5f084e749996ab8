"""A few of the random programs. `benchmarks/fold_programs.py` runs thousands."""

from collections import Counter

import pytest

from tests.fold import programs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_random_programs_do_what_the_stock_model_does():
    counts = sum((programs.run(seed, 8, backend="eager") for seed in range(20)), Counter())
    assert counts["actions"] > 100 and counts["folded"] > 100


@pytest.mark.full
def test_a_subclass_within_a_parent_whose_graph_breaks():
    assert programs.run(600, 16, compiles=True)["compiled"]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20, 40))
def test_on_the_kernels_and_compiled(seed):
    assert programs.run(seed, 20, compiles=seed % 4 == 0)["actions"]
