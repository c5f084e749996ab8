from typer.testing import CliRunner

from layerswap.backends import cache
from layerswap.cli import app


def run(*args):
    result = CliRunner().invoke(app, ["cache", *args], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_lists_and_clears_only_its_own_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    assert run().startswith("0 files")
    ours = [cache.store("l1_norm", ".so", "x" * 250_000), cache.store("l1_norm", ".cpp", "y")]
    folder = ours[0].parent
    (folder / "__pycache__").mkdir()
    ours += [
        folder / "__pycache__" / f"{cache.entry_name('norm', '')}.cpython-311.pyc",
        folder / "tmp1_a.partial",
    ]
    theirs = [folder / "notes.txt", tmp_path / ours[0].name]
    for path in (*ours[2:], *theirs):
        path.touch()

    rows = [line.split() for line in run().splitlines()[2:5]]
    assert rows == [["(unfinished)", "1", "0.00"], ["l1_norm", "2", "0.25"], ["norm", "1", "0.00"]]
    assert run("--clear") == f"Removed 4 files, 0.25 MB from {folder}\n"
    assert not any(path.exists() for path in ours) and all(path.exists() for path in theirs)
