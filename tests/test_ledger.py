"""The bookkeeping of benchmarks/gpu.py."""

import json
from functools import partial

import pytest

from benchmarks.ledger import Ledger
from layerswap.checks.workers import Outcome


class InTurn:
    """Workers that run `room` jobs in this process, and have no time for more."""

    def __init__(self, room=99):
        self.room, self.ran = room, []

    def run(self, jobs, **limits):
        for at, job in enumerate(jobs):
            if len(self.ran) == self.room:
                yield Outcome(at, "skipped", "out of time")
                continue
            self.ran.append(job.args[0])
            try:
                yield Outcome(at, "done", job())
            except ValueError as error:
                yield Outcome(at, "failed", str(error))


def run(path, workers, compilers=("1", "2"), about=None, **how):
    ledger = Ledger(workers, path, about or {"hardware": "A"}, 60, **how)
    timers = {"a": partial(float, "0.1"), "b": partial(float, "0.2")}
    ledger.compile_and_time(
        "models", dict(zip("ab", (partial(int, c) for c in compilers), strict=True)), timers, 2, 0.5
    )
    return ledger


def test_a_second_run_compiles_and_times_only_what_is_left(tmp_path):
    first = run(tmp_path / "1", workers := InTurn(3))
    assert workers.ran == ["1", "2", "0.1"] and not first.problems() and first.left
    second = run(tmp_path / "2", workers := InTurn(), resume=tmp_path / "1")
    assert workers.ran == ["2", "0.2"] and not second.problems() and not second.left
    assert json.loads((tmp_path / "2").read_text())["done"] == {"models": {"a": 0.1, "b": 0.2}}
    assert not run(tmp_path / "2", workers := InTurn()).problems() and not workers.ran


def test_what_does_not_compile_is_a_failure_and_is_not_timed(tmp_path):
    (problem,) = run(tmp_path / "out", workers := InTurn(), compilers=("1", "x")).problems()
    assert problem.startswith("compiling for models: b failed") and "0.2" not in workers.ran


def test_timing_nothing_is_a_failure(tmp_path):
    assert run(tmp_path / "out", InTurn(2)).problems() == ["models: nothing was timed"]


def test_results_of_another_gpu_are_neither_mixed_in_nor_overwritten(tmp_path):
    run(path := tmp_path / "out", InTurn())
    before = path.read_bytes()
    with pytest.raises(SystemExit, match="another hardware"):
        run(path, InTurn(), about={"hardware": "B"})
    assert path.read_bytes() == before
