"""What the plan folds, and what it leaves. Every model must then do what its stock twin does."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layerswap as ls
from layerswap.fold.hosts import Host
from tests.fold.models import (
    Delegating,
    NormAct,
    Residual,
    assert_alike,
    block,
    formulas,
    image,
    module_from,
    notes,
    pair,
    separable,
)
from tests.swap.models import swap


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        ("return self.act(self.norm(x))", "relu"),
        ("return F.leaky_relu(self.norm(x), negative_slope=0.3)", "leaky_relu"),
        ("return self.norm(x).sigmoid()", "sigmoid"),
        ("y = self.norm(x); z = y.relu_(); return z", "relu"),
        ("y = self.norm(x); return torch.cat([y.relu().flatten(2) * 2, x.flatten(2)])", "relu"),
        ("if x.sum() > 0: x = x * 2\nreturn F.relu(self.norm(x))", "relu"),
        ("y = self.norm(x)\nif self.conv is None: y = y * 2\nreturn F.relu(y)", "relu"),
        ("for norm in [self.norm] * 2: x = norm(x); x = self.act(x)\nreturn x", "relu"),
        ("return x + self.norm(self.conv(x))", "add"),
        ("return torch.add(self.norm(x), x)", "add"),
        ("y = self.norm(self.conv(x)); y += x; return self.act(y)", "add+relu"),
        ("return x + self.act(self.norm(x))", "relu+add"),
        ("return torch.max(x, self.norm(self.conv(x)))", "maximum"),
    ],
)
def test_the_steps_in_a_parents_forward_are_folded(body, steps):
    model, stock = pair(block(body))
    assert_alike(model, stock, modes=[True])
    assert (formulas(model), notes(model)) == ({"norm": f"batch_norm+{steps}"}, {})


def test_one_relu_serves_several_places_and_a_sum_joins_the_later_norm():
    model, stock = pair(Residual())
    assert_alike(model, stock)
    assert formulas(model) == {
        "bn1": "batch_norm+relu",
        "bn2": "batch_norm",
        "shortcut.1": "batch_norm+add+relu",
    }
    assert not notes(model)


def test_a_fold_crosses_modules_and_subclasses():
    inner = nn.Sequential(Delegating(4), NormAct(4), nn.Sequential(nn.BatchNorm2d(4), nn.Identity()))
    model, stock = pair(block("return x + self.inner(x)", inner=inner, norm=None))
    assert_alike(model, stock)
    assert formulas(model) == {
        "inner.0": "batch_norm+silu",
        "inner.1": "batch_norm+relu",
        "inner.2.0": "batch_norm+add",
    }
    assert not notes(model)


def test_a_functional_call_is_folded():
    class Rectified(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))
            self.register_buffer("var", torch.ones(4))

        def forward(self, x):
            return F.batch_norm(x, self.mean, self.var, training=self.training).relu()

    model, stock = pair(Rectified())
    assert_alike(model, stock)
    assert (formulas(model)["batch_norm_call"], notes(model)) == ("batch_norm+relu", {})


def test_each_mode_has_its_own_steps():
    model, stock = pair(block("y = self.norm(x)\nif self.training: y = F.dropout(y)\nreturn x + y"))
    assert "in eval mode, with the add that follows" in ls.plan(stock, "fast")[0].reason
    assert_alike(model, stock)
    assert [formulas(model.train(mode))["norm"] for mode in (True, False)] == ["batch_norm", "batch_norm+add"]


NEXT = "no activation or sum comes next"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = self.norm(x); return y.relu() + y", NEXT),
        ("y = self.norm(x); z = y.relu(); return z * y if x.sum() > 0 else z", NEXT),
        ("y = self.norm(x); z = F.relu(y); return z * (lambda: y)()", NEXT),
        ("y = self.norm(x)\nfor _ in range(2): x = x * y.relu()\nreturn x", NEXT),
        ("self.last = self.norm(x); return self.last.relu()", NEXT),
        ("return self.act(F.dropout(self.norm(x), 0.5, self.training))", NEXT),
        ("y = self.norm(x); mean = self.norm.running_mean.sum(); return y.relu() + mean", NEXT),
        ("y = self.norm(x)\nif self.norm.num_batches_tracked == 1: x = -x\nreturn y + x", "does not trace"),
        ("x = x.clone(); y = self.norm(x.detach().clone()); return y + self.act(x)", NEXT),
        ("y = self.norm(x)\nwith torch.no_grad(): y = y.relu()\nreturn y * x", NEXT),
        ("try: x = self.act(self.norm(x[0]))\nexcept ValueError: pass\nreturn self.conv(x)", NEXT),
        ("return Reversed.apply(self.norm(x)).relu()", NEXT),
        ("return checkpoint(F.silu, self.norm(x), use_reentrant=False)", NEXT),
        ("r = s = x * 2; r += self.norm(self.conv(x)); return s", NEXT),
        ("return self.norm(x) + 1", NEXT),
        ("return self.norm(x * len(x)).relu()", "the forward of Block does not trace"),
        ("y = self.norm(x); return y.relu() * locals()['x']", "its source cannot be"),
    ],
)
def test_what_could_change_a_result_is_left_and_the_plan_says_why(body, reason):
    model, stock = pair(block(body))
    (row,) = ls.plan(stock, "fast")
    assert row.formula == "stock_batch_norm" and "not folded: " in row.reason and reason in row.reason
    assert not isinstance(model, Host)
    assert_alike(model, stock, modes=[True])


class Binarised(nn.Conv2d):
    """The trace sees no rounding until `bits` is set."""

    bits = 32

    def forward(self, x):
        if self.bits == 32:
            return super().forward(x)
        full = self.weight.data.clone()
        self.weight.data.sign_()
        y = super().forward(x)
        self.weight.data.copy_(full)
        return y


def test_a_forward_that_writes_through_data_is_left():
    model, stock = pair(nn.Sequential(Binarised(4, 4, 3, groups=4), nn.ReLU()))
    model[0].bits = stock[0].bits = 1
    torch.testing.assert_close(model(x := image()), stock(x))


def test_a_shortcut_may_be_replaced_by_one_that_writes_to_the_input():
    model, stock = pair(block("return self.norm(x) + self.skip(x)", skip=nn.Identity()))
    assert formulas(model) == {"norm": "batch_norm+add"}
    model.skip = stock.skip = nn.ReLU(inplace=True)
    x = image()
    with torch.inference_mode():
        torch.testing.assert_close(model(x.clone()), stock(x.clone()))


class Computing(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def __getattr__(self, name):
        return self.norm.running_mean.sum() if name == "mean" else super().__getattr__(name)

    def forward(self, x):
        return self.norm(x).relu() + self.mean


def test_a_statistic_is_read_after_it_has_moved():
    viewing = block("mean = self.norm.running_mean[:, None, None].expand_as(x); return self.norm(x) + mean")
    for stock in (viewing, Computing()):
        assert_alike(*pair(stock), modes=[True])


def test_only_a_relu_folds_after_a_sum():
    """The kernel would save the other operand for SiLU's gradient."""
    model, stock = pair(block("r = x * 2; y = F.silu(self.norm(self.conv(x)) + r); r *= 2; return y + r"))
    assert_alike(model, stock, modes=[True])
    assert formulas(model) == {"norm": "batch_norm+add"}


METHODS = """
def build(scale):
    class Base(nn.Module):
        def rest(self, x):
            return x * scale

    class Net(Base):
        def __init__(self):
            super().__init__()
            self.norm, self.__shift = nn.BatchNorm2d(4), 1

        @torch.jit.export
        def rest(self, x, /, power=2, *, by=3):
            y = F.relu(self.norm(x))
            return super().rest(y + self.__shift) ** power / by + super(Net, self).rest(x)

        def forward(self, x):
            return self.rest(x)

    return Net()
"""


def test_a_method_keeps_its_closure_defaults_and_private_names():
    model, stock = pair(module_from(METHODS).build(0.5))
    assert_alike(model, stock, modes=[True])
    assert (formulas(model), notes(model)) == ({"norm": "batch_norm+relu"}, {})


def test_an_error_names_the_users_line():
    model = pair(block("y = self.act(self.norm(x))\nreturn y.view(7)"))[0]
    with pytest.raises(RuntimeError) as caught:
        model(image())
    assert str(caught.traceback[-1].statement).strip() == "return y.view(7)"


def test_a_source_that_was_edited_after_its_import_is_not_used():
    stock = block("return self.norm(x).relu()")
    lines = linecache.getlines(stock.forward.__code__.co_filename)
    lines[-1] = lines[-1].replace("relu", "tanh")
    assert "its source cannot be" in ls.plan(stock, "fast")[0].reason
    assert_alike(*pair(stock), modes=[True])


@pytest.mark.parametrize(("at", "register"), [(1, "register_forward_hook"), (2, "register_forward_pre_hook")])
def test_a_hooked_value_is_left(at, register):
    model = separable()
    getattr(model[at], register)(lambda *args: None)
    assert ls.plan(model, "fast")[1].reason == "not folded: a hook reads the value between"


def test_an_activation_that_another_rule_replaces_is_left():
    plan = ls.plan(separable(), [{"match": {"type": "ReLU"}, "use": nn.Softsign}, "fast"])
    assert not any("+relu" in row.formula for row in plan)


def test_the_maximum_of_frelu_is_folded():
    model = swap(nn.Sequential(nn.ReLU()), "frelu", example_inputs=image().float())
    x, frelu = image().float(), model[0]
    expected = torch.maximum(
        x, F.batch_norm(F.conv2d(x, frelu.conv.weight, padding=1, groups=4), None, None, training=True)
    )
    torch.testing.assert_close(model(x), expected)
    assert (formulas(model)["0.norm"], notes(model)) == ("batch_norm+maximum", {})


@pytest.mark.parametrize("norm", ["ghost_norm", "filter_response_norm", "modulated_norm"])
def test_a_norm_joins_a_convolution_only_if_it_is_pointwise(norm):
    rules = [{"use": use, "fold": True} for use in ("funnel", norm)]
    model, unfolded = pair(separable(), rules)
    assert_alike(model, swap(unfolded, ["funnel", norm]), modes=[False])
    assert formulas(model)["0"] == ("funnel+ghost_norm+relu" if norm == "ghost_norm" else "funnel")
