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
