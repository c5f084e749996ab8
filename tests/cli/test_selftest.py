import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from layerswap import LayerSwapError
from layerswap.builtin import funnel, stock_lstm
from layerswap.checks import selftest
from layerswap.checks.workers import Outcome
from layerswap.cli import app
from layerswap.layers.kind import LayerKind


@pytest.mark.full
def test_runs_from_a_bare_checkout(tmp_path):
    flags = ["--device", "cpu", "--only", "l1_norm", "--quick", "--no-compile"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "src")}
    command = [sys.executable, "-m", "layerswap", "selftest", *flags]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    found = json.loads((tmp_path / "selftest.json").read_text())
    values, times = found["results"]
    assert found["ok"] and found["machine"]["torch"] and found["machine"]["hardware"]
    assert values["backend"] == "cpp" and 0 < values["errors"]["gradients"] < 1e-4
    assert list(times["seconds"]) == ["stock", "layerswap", "eager"]
    assert "l1_norm  1 of 1 ok" in done.stdout and "Passed" in done.stdout


@pytest.mark.parametrize(("status", "says"), [("failed", "failed: why"), ("skipped", "Not checked at all")])
def test_a_failed_or_missing_check_exits_with_1_and_results_are_saved_as_they_come(
    status, says, tmp_path, monkeypatch
):
    path, seen = tmp_path / "out.json", []

    def run(self, jobs, **_):
        for at in range(len(jobs)):
            seen.append(len(json.loads(path.read_text())["results"]))
            yield Outcome(at, "done", {"status": "ok"}) if at else Outcome(at, status, "why")

    monkeypatch.setattr(selftest.Workers, "run", run)
    flags = ["--only", "stock_*", "--quick", "--no-timing", "--output", str(path)]
    result = CliRunner().invoke(app, ["selftest", *flags], catch_exceptions=False)
    assert (result.exit_code, seen) == (1, list(range(len(LayerKind.all()))))
    assert says in result.stdout and not json.loads(path.read_text())["ok"]


def test_on_cuda_kernels_compile_side_by_side_and_a_refused_variant_is_shown(tmp_path, monkeypatch):
    stages, choice = [], {"variant": "stepwise", "refused": {"cooperative": "disagrees"}, "seconds": {}}

    def run(self, jobs, count, **_):
        stages.append((jobs[0].task, len(jobs), count))
        return [Outcome(at, "done", {"status": "ok", "kernels": [choice]}) for at in range(len(jobs))]

    monkeypatch.setattr(selftest.Workers, "run", run)
    monkeypatch.setattr(selftest, "machine", lambda device: {"hardware": "-", "torch": "-"})
    found = selftest.selftest([funnel, stock_lstm], torch.device("cuda"), tmp_path / "a", seconds=9, jobs=4)
    assert stages[:4] == [("values", 4, 4), ("warm", 6, 4), ("time", 4, 1), ("time", 2, 1)]
    assert {result["task"] for result in found.results} == {"values", "time"}
    assert "stock_lstm, T256 B16 H768 float16: cooperative disagrees" in str(found)


def test_targets_are_shown_beside_the_times():
    row = {"task": "time", "formula": "funnel", "case": "k7", "target": 0.7, "status": "ok"}
    rows = [row | {"seconds": {"stock": 0.002, "layerswap": own, "eager": 0.004}} for own in (0.001, 0.003)]
    lines = str(selftest.Selftest({"hardware": "-", "torch": "-"}, rows)).splitlines()
    assert [line.split()[2:] for line in lines if " k7 " in line] == [
        ["2.000", "0.50", "2.00", "-", "0.7,", "met"],
        ["2.000", "1.50", "2.00", "-", "0.7,", "missed"],
    ]


def test_unusable_input(tmp_path):
    for flags, message in (
        (["--only", "funel"], "'funnel'"),
        (["--output", f"{tmp_path}/a/b"], "cannot write"),
    ):
        with pytest.raises(LayerSwapError, match=message):
            CliRunner().invoke(app, ["selftest", *flags], catch_exceptions=False)
