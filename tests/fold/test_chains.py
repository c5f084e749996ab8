"""What the plan folds, and what it leaves. Every model must then do what its stock twin does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.fold.models import (
    Block,
    NormAct,
    Residual,
    Reversed,
    assert_alike,
    formulas,
    image,
    notes,
    pair,
    separable,
)
from tests.swap.models import Functional, swap


def in_place(self, x):
    y = self.norm(x)
    y.relu_()
    return y


def added_in_place(self, x):
    y = self.norm(self.conv(x))
    y += x
    self.act(y)
    return y


def unpacked(self, x):
    y = self.norm(x)
    samples, channels, height, width = y.shape
    return y.relu().view(samples, channels, height * width)


def branch_before(self, x):
    if x.sum() > 0:
        x = x * 2
    return F.relu(self.norm(x))


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        (lambda self, x: self.act(self.norm(x)), "relu"),
        (lambda self, x: F.leaky_relu(self.norm(x), 0.3), "leaky_relu"),
        (lambda self, x: self.norm(x).sigmoid(), "sigmoid"),
        (in_place, "relu"),
        (unpacked, "relu"),
        (branch_before, "relu"),
        (lambda self, x: x + self.norm(self.conv(x)), "add"),
        (lambda self, x: torch.add(self.norm(x), x), "add"),
        (added_in_place, "add+relu"),
        (lambda self, x: x + self.act(self.norm(x)), "relu+add"),
        (lambda self, x: torch.max(x, self.norm(self.conv(x))), "maximum"),
    ],
)
def test_the_steps_in_a_parents_forward_are_folded(body, steps):
    model, stock = pair(Block(body))
    assert_alike(model, stock, modes=[True])
    assert (formulas(model), notes(model)) == ({"norm": f"batch_norm+{steps}"}, {})


def test_one_relu_serves_several_places_and_a_sum_waits_for_its_shortcut():
    model, stock = pair(Residual())
    assert_alike(model, stock)
    assert formulas(model) == {
        "bn1": "batch_norm+relu",
        "bn2": "batch_norm+add+relu",
        "shortcut.1": "batch_norm",
    }
    assert not notes(model)


def test_a_fold_crosses_modules_and_subclasses():
    inner = nn.Sequential(separable()[0], NormAct(4), nn.Sequential(nn.BatchNorm2d(4), nn.Identity()))
    model, stock = pair(Block(lambda self, x: x + self.inner(x), inner=inner, norm=None))
    assert_alike(model, stock)
    assert formulas(model) == {
        "inner.0": "depthwise_conv+batch_norm+relu",
        "inner.1": "batch_norm+relu",
        "inner.2.0": "batch_norm+add",
    }
    assert formulas(model.train())["inner.0"] == "depthwise_conv" and not notes(model)


def test_a_functional_call_is_folded():
    class Rectified(Functional):
        def forward(self, x):
            return super().forward(x).relu()

    model, stock = pair(Rectified())
    assert_alike(model, stock)
    assert (formulas(model)["batch_norm_call"], notes(model)) == ("batch_norm+relu", {})


class Skipping(nn.Module):
    def forward(self, x):
        return x * torch.rand_like(x).round() if self.training else x


def test_each_mode_has_its_own_steps():
    body = lambda self, x: x + self.skip(self.norm(x))  # noqa: E731
    model, stock = pair(Block(body, skip=Skipping()))
    assert "in eval mode, with the add that follows" in ls.plan(stock, "fast")[0].reason
    assert_alike(model, stock)
    assert [formulas(model.train(mode))["norm"] for mode in (True, False)] == ["batch_norm", "batch_norm+add"]


def read_twice(self, x):
    y = self.norm(x)
    return y.relu() + y


def kept(self, x):
    self.last = self.norm(x)
    return self.last.relu()


def branch_between(self, x):
    y = self.norm(x)
    if x.sum() > 0:
        x = x * 2
    return y + x


def read_on_one_path(self, x):
    y = self.norm(x)
    z = y.relu()
    return z * y if x.sum() > 0 else z


def untraceable(self, x):
    return self.norm(x).relu() * len(x)


def statistics_between(self, x):
    y = self.norm(x)
    mean = self.norm.running_mean.sum()
    return y.relu() + mean


def input_changed_between(self, x):
    x = x.clone()
    y = self.norm(x.detach())
    return y + self.act(x) if not torch.is_grad_enabled() else y + self.act(x * 1)


def gradient_mode_between(self, x):
    y = self.norm(x)
    with torch.no_grad():
        y = y.relu()
    return y * x


@torch.compile(backend="eager")
def compiled(x):
    return x.relu()


def written_into_the_shortcut(self, x):
    x = x * 2
    x += self.norm(self.conv(x.clone()))
    return x


def weight_set_between(self, x):
    y = self.norm(x)
    self.norm.bias.data = torch.ones(4, dtype=torch.float64, device=self.norm.bias.device)
    return y.relu()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (read_twice, "more than one node reads its result"),
        (kept, "the forward keeps the value between"),
        (lambda self, x: self.norm(x), "it is returned"),
        (lambda self, x: self.act(F.dropout(self.norm(x), 0.5, self.training)), "but dropout"),
        (branch_between, "a branch lies between"),
        (read_on_one_path, "depends on a branch"),
        (untraceable, "the forward of Block does not trace"),
        (statistics_between, "used again before"),
        (weight_set_between, "used again before"),
        (input_changed_between, "might change the layer's input"),
        (gradient_mode_between, "a change of the gradient mode lies between"),
        (lambda self, x: Reversed.apply(self.norm(x)).relu(), "an autograd.Function lies between"),
        (lambda self, x: checkpoint(F.silu, self.norm(x), use_reentrant=False), "a checkpoint"),
        (lambda self, x: compiled(self.norm(x)), "compiled code lies between"),
        (written_into_the_shortcut, "in place into its other operand"),
        (lambda self, x: self.norm(x) + 1, "a constant or a parameter"),
        (lambda self, x: self.norm(self.norm(x).relu()).tanh(), "used more than once"),
    ],
)
def test_what_could_change_a_result_is_left_and_the_plan_says_why(body, reason):
    model, stock = pair(Block(body))
    (row,) = ls.plan(stock, "fast")
    assert (
        row.formula == "stock_batch_norm" and row.reason.startswith("not folded: ") and reason in row.reason
    )
    assert type(model) is Block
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
    assert "uses .data" in ls.plan(stock, "fast")[0].reason
    model[0].bits = stock[0].bits = 1
    torch.testing.assert_close(model(x := image()), stock(x))


def test_a_functional_call_whose_statistics_are_read_between_is_left():
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))
            self.register_buffer("var", torch.ones(4))

        def forward(self, x):
            y, mean = F.batch_norm(x, self.mean, self.var, training=True), self.mean.sum()
            return y.relu() + mean

    assert_alike(*pair(Reading()), modes=[True])


def test_a_module_between_may_be_replaced_by_one_that_writes_to_the_input():
    """Inference mode keeps no count of such writes."""
    model, stock = pair(Block(lambda self, x: self.norm(x) + self.skip(x), skip=nn.Identity()))
    model.skip = stock.skip = nn.ReLU(inplace=True)
    x = image()
    with torch.inference_mode():
        torch.testing.assert_close(model(x.clone()), stock(x.clone()))


def test_a_sum_ends_the_fold_if_its_other_operand_is_used_later():
    """The kernel would save it for SiLU's gradient."""

    def body(self, x):
        r = x * 2
        y = F.silu(self.norm(self.conv(x)) + r)
        r *= 2
        return y + r

    model, stock = pair(Block(body))
    assert_alike(model, stock, modes=[True])
    assert formulas(model) == {"norm": "batch_norm+add"}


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


def base_changed_later(self, x):
    h = self.conv(x)
    view = h.view_as(h)
    y = F.silu(self.norm(x) + view)
    return y + h.mul_(2)


def view_changed_later(self, x):
    h = self.conv(x)
    first = h[:, :1]
    y = F.silu(self.norm(x) + h)
    return y + first.mul_(2)


@pytest.mark.parametrize("body", [base_changed_later, view_changed_later])
def test_the_kernel_saves_no_operand_that_changes_through_an_alias(body):
    model, stock = pair(Block(body))
    assert_alike(model, stock, modes=[True])
    assert formulas(model) == {"norm": "batch_norm+add"}
