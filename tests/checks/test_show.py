from types import SimpleNamespace

import pytest
import torch

import layerswap as ls


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")

    def shown(*args, **kwargs):
        ls.show(*args, **kwargs)
        return capsys.readouterr().out

    return shown


@ls.batch_norm(params={"v0": ls.Param(2, 2)})
def knotty(x, layer, *, gain=2.0, twice=False):
    a, b = layer.v0[0, 1], layer.v0[1, 0]
    y = (x - (a - x.mean())) / (b * (1 + x * x).mean()) - -(x + a) * gain
    return torch.where(x - a > b / (gain / x), y, a - (y + b)) * (2 if twice else 1)


def test_the_listing_computes_the_formula_and_its_gradients(shown):
    pytest.importorskip("triton")
    x, table = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 7), (2, 2)))
    y, arriving = knotty(x, SimpleNamespace(v0=table), gain=0.7), torch.randn_like(x)
    scope = {"x": x, "v0": table, "gain": 0.7, "grad_y": arriving, "grad_v0": torch.zeros_like(table)}
    scope |= {"N": 5, "S": 7, "sum_NS": torch.sum, "tl": torch}
    lines = shown(knotty, "triton").splitlines()
    exec("\n".join(line.strip() for line in lines if line.startswith(" ")), scope)
    expected = y, *torch.autograd.grad(y, [x, table], arriving)
    torch.testing.assert_close((scope["y"], scope["grad_x"], scope["grad_v0"]), expected)


@pytest.mark.parametrize("name", ["l1_norm", "peephole", "funnel"])
def test_it_fits_a_screen_under_the_formulas_name(shown, name):
    state = torch.get_rng_state()
    text = shown(name)
    assert f"{name}_forward(" in text and f"{name}_backward(" in text and len(text.splitlines()) < 40
    assert 'extern "C"' in shown(name, full=True) and torch.get_rng_state().equal(state)


def test_the_mode_and_the_options_take_effect(shown):
    assert "sum_NS(x)" in shown("l1_norm") and "sum_NS(x)" not in shown("l1_norm", mode="eval")
    assert "twice=True" in shown(knotty, options={"twice": True})


@pytest.mark.parametrize(
    ("formula", "how", "message"),
    [
        (knotty.fn, {}, "'knotty' is not a formula"),
        (knotty, {"backend": "eager"}, "'cpp' or 'triton'"),
        (knotty, {"options": {"gian": 1}}, "Did you mean 'gain'"),
        (knotty, {"shape": (0, 3)}, "positive whole numbers"),
        (knotty, {"shape": (1, 3)}, "more than 1 value"),
    ],
)
def test_unusable_input(formula, how, message):
    with pytest.raises(ls.LayerSwapError, match=message):
        ls.show(formula, **how)
