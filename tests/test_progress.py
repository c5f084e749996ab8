import re

import pytest

from layerswap import progress


@pytest.fixture(autouse=True)
def slow_clock(monkeypatch):
    ticks = iter(range(0, 100, 2))
    monkeypatch.setattr(progress, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(progress, "_tally", progress._Tally())
    monkeypatch.setattr(progress, "_told", set())


def left_on_screen(written):
    return re.sub(r"layerswap: compiling.*?\x1b\[1A\x1b\[2K|\x1b\[\?25l", "", written, flags=re.S)


def compile_all(*names):
    for name in names:
        with progress.compiling(name):
            pass


def test_a_log_gets_a_line_for_each_formula_and_for_each_long_stretch(capsys):
    compile_all("a", "b", "a", "a", "b", "a", "a", "a")
    assert list(progress.counted("xy", "timing")) == ["x", "y"]
    lines = ["a in 2.0 s", "b in 2.0 s", "a, b (5 kernels) in 10.0 s"]
    assert capsys.readouterr() == ("", "".join(f"layerswap: compiled {line}\n" for line in lines))


def test_kernels_that_compile_together_are_counted_and_leave_one_line(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    for at in range(3):
        with progress.compiling("a", at, 3):
            pass
    written = capsys.readouterr().err
    assert sorted({*re.findall(r"kernel (\d) of 3", written)}) == ["1", "2", "3"]
    assert left_on_screen(written) == "layerswap: compiled a (3 kernels) in 6.0 s\n"


def test_a_terminal_shows_the_wait_and_then_erases_it(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    compile_all("a", "a")
    with pytest.raises(OSError), progress.compiling("broken"):
        raise OSError
    written = capsys.readouterr().err
    assert "compiling a ..." in written and "compiling broken ..." in written
    assert left_on_screen(written) == "layerswap: compiled a in 2.0 s\n"
