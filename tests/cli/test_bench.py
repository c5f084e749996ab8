import json

from typer.testing import CliRunner

from layerswap.cli import app


def run(*args):
    net = ["tests.checks.test_verify:Net", "--input", "4x6x7x9", "--device", "cpu", "--seconds", "0"]
    result = CliRunner().invoke(app, ["bench", *net, *args], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_json_has_three_ways_for_each_kind_and_the_total():
    found = json.loads(run("--json"))
    parts = {row["part"]: row["layers"] for row in found["rows"]}
    assert parts == {"depthwise_conv": 1, "batch_norm": 1, "lstm": 1, "total": 3}
    assert (found["mode"], found["notes"], found["machine"]["backend"]) == ("train", [], "cpp")
    for row in found["rows"]:
        for figures in (row["seconds"], row["peak_bytes"]):
            assert list(figures) == ["stock", "swapped", "eager"] and min(figures.values()) > 0
        assert all(0 < r["low"] <= r["median"] <= r["high"] for r in row["ratios"].values())


def test_the_table_without_eager_in_eval_mode():
    title, rows, *_ = run("l1_norm", "--mode", "eval", "--no-eager").split("\n\n")
    assert title.startswith("Forward on ") and "eager" not in rows
    assert [line.split()[:2] for line in rows.splitlines()[2:]] == [["batch_norm", "1"], ["total", "1"]]


def test_it_says_where_no_kernel_ran(monkeypatch, tmp_path, recwarn):
    path = tmp_path / "mine.py"
    path.write_text(
        "import layerswap as ls\n@ls.batch_norm\ndef ordered(x, layer):\n    return x.sort(1).values\n"
    )
    assert run(f"{path}:ordered").endswith("Ran eagerly, not as kernels: norm\n")
