import re
import sys

import pytest

from layerswap import progress


@pytest.fixture(autouse=True)
def slow_clock(monkeypatch):
    ticks = iter(range(0, 100, 2))
    monkeypatch.setattr(progress, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(progress, "_process", progress._Tally())


def compile_all(*names):
    for name in names:
        with progress.compiling(name):
            pass


def test_a_log_gets_a_line_for_each_formula_and_for_each_long_stretch(capsys):
    compile_all("a", "b", "a", "a", "a", "a")
    assert list(progress.counted("xy", "timing")) == ["x", "y"]
    lines = ["a in 2.0 s", "a, b (2 kernels) in 4.0 s", "a, b (5 kernels) in 10.0 s"]
    assert capsys.readouterr() == ("", "".join(f"layerswap: compiled {line}\n" for line in lines))


def test_kernels_that_compile_together_are_counted_and_leave_one_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for at in range(3):
        with progress.compiling("a", at, 3):
            pass
    written = capsys.readouterr().err
    assert re.findall(r"kernel (\d) of 3", written) == ["1", "2", "3"]
    assert re.sub(r".*\r\x1b\[K", "", written) == "layerswap: compiled a (3 kernels) in 6.0 s\n"


def test_a_terminal_shows_the_wait_and_then_erases_it(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    compile_all("a", "a")
    with pytest.raises(OSError), progress.compiling("broken"):
        raise OSError
    written = capsys.readouterr().err
    assert written.count("compiling a ...") == 2
    assert re.sub(r".*\r\x1b\[K", "", written) == "layerswap: compiled a in 2.0 s\n"


def test_a_notebook_cell_has_one_line_for_all_its_kernels(shell, monkeypatch, capsys):
    shown = {}
    shell.kernel = object()
    monkeypatch.setattr(progress, "_last_cell", progress._Cell(0))
    monkeypatch.setattr(
        shell.display_pub,
        "publish",
        lambda data, transient, **_: shown.update({transient["display_id"]: data["text/plain"]}),
    )
    compile_all("a", "b", "a")
    shell.execution_count += 1
    compile_all("a")
    assert [*shown.values()] == [
        "layerswap: compiled a, b (3 kernels) in 6.0 s",
        "layerswap: compiled a in 2.0 s",
    ]
    assert not capsys.readouterr().err
