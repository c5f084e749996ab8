import ast

import pytest
from typer.testing import CliRunner

from layerswap import FormulaError, LayerSwapError
from layerswap.cli import app

pytestmark = pytest.mark.filterwarnings("ignore:.*can get no gradient")


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


def show(*args):
    result = CliRunner().invoke(app, ["show", *args], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("formula", ["l1_norm", "choice_lstm", "funnel"])
def test_prints_a_whole_source_for_each_back_end(formula):
    cpp = show(formula)
    assert 'extern "C"' in cpp and '#include "' not in cpp
    pytest.importorskip("triton")
    triton = show(formula, "--backend", "triton")
    assert "@triton.jit" in triton and ast.parse(triton).body


def test_it_is_the_source_that_gets_compiled(monkeypatch):
    import torch

    import layerswap as ls
    from layerswap.backends.cpp import build

    @ls.depthwise_conv
    def funnel(x, layer):
        return ls.builtin.funnel(x, layer)

    def load(name, source):
        raise InterruptedError(source)

    layer = ls.swap_layers(torch.nn.Conv2d(4, 4, 3, groups=4), funnel)
    monkeypatch.setattr(build, "load", load)
    with pytest.raises(InterruptedError) as compiled:
        layer(torch.randn(1, 4, 5, 5))
    assert show("funnel").strip() == str(compiled.value).strip()


def test_each_flag_changes_the_source():
    flags = ["", "--mode eval", "--dtype bfloat16", "--channels-last", "--with l1=false"]
    assert len({show("l1_or_stock", *flag.split()) for flag in flags}) == len(flags)
    flags = ["", "--kernel-size 5", "--stride 2", "--dilation 2", "--input 2x4x9"]
    assert len({show("funnel", *flag.split()) for flag in flags}) == len(flags)


def test_the_maths_alone():
    assert show("l1_norm", "--maths").startswith("// l1_norm (batch_norm): training, float32\n")


def test_a_formula_from_a_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "import layerswap as ls\n"
        "@ls.batch_norm\ndef odd(x, layer):\n    print('tracing')\n    return x * 0.40625\n"
        "@ls.batch_norm\ndef ordered(x, layer):\n    return x.sort(1).values\n"
    )
    assert "tracing\n" not in show(f"{path}:odd")
    with pytest.raises(FormulaError, match=r"mine\.py:\d+: ordered cannot run as a kernel"):
        show(f"{path}:ordered")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("funel", "Did you mean 'funnel'"),
        ("keep", "not a formula"),
        ("l1_norm --with scal=1", "Did you mean 'scale'"),
        ("l1_norm --with scale", "--with takes NAME=VALUE"),
        ("zoneout --input 4x4", "has 3 sizes"),
        ("zoneout --channels-last", "only images"),
        ("funnel --input 4xx", "--input takes a shape"),
    ],
)
def test_unusable_input(args, message):
    with pytest.raises(LayerSwapError, match=message):
        show(*args.split())
