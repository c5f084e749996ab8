import pytest
import torch

from layerswap.checks import timing


def test_medians_leave_out_the_warm_up_and_a_stall(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def run(name, seconds):
        order.append(name)
        now[0] += 1 if order.count(name) in (1, 40) else seconds

    times = timing.in_turns({"a": lambda: run("a", 0.01), "b": lambda: run("b", 0.03)}, seconds=5)
    assert times == pytest.approx({"a": 0.01, "b": 0.03})
    assert "".join(order).count("ab") > 3


def test_peak_bytes_counts_what_is_alive_at_once(capfd):
    held = torch.empty(5000)

    def run():
        first = torch.empty(1000)
        del first
        return held, torch.empty(2000), torch.empty(500)

    assert timing.peak_bytes(run) == 4 * 2500
    assert not capfd.readouterr().err
