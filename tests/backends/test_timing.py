import pytest

from layerswap.backends import timing


def test_medians_leave_out_the_warm_up_and_a_stall(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def run(name, seconds):
        order.append(name)
        now[0] += 1 if order.count(name) in (1, 40) else seconds

    times = timing.in_turns({"a": lambda: run("a", 0.01), "b": lambda: run("b", 0.03)}, seconds=5)
    assert times == pytest.approx({"a": 0.01, "b": 0.03})
    assert "".join(order).count("ab") > 3


@pytest.mark.parametrize(
    ("ratios", "distinct"),
    [
        ([0.5] * 5, True),
        ([0.8] * 8 + [1.1], False),  # too few rounds to call one a stall
        ([0.8] * 18 + [3.0, 5.0], True),
        ([0.9, 0.95, 0.99, 1.05] * 5, False),
        ([1.002, 1.003] * 10, False),  # it prints as 1.00
    ],
)
def test_a_ratio_is_distinct_only_beyond_its_spread(ratios, distinct):
    baseline = [2.0**at for at in range(len(ratios))]  # a drift that both share must cancel
    found = timing.Ratio.of([r * b for r, b in zip(ratios, baseline, strict=True)], baseline)
    assert found.distinct == distinct and min(ratios) <= found.median <= max(ratios)
