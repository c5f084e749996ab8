import pytest

from layerswap.fold import folds


@pytest.fixture(autouse=True)
def small_sums_fold_too(monkeypatch):
    monkeypatch.setattr(folds, "_WORTH_A_SUM", 0)
