import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.swap.models import Functional, Mixer, block, doubled_conv, image, names, shifted_norm, swap, twins


class Messy(Functional):
    """Everything that a trace of the whole model gets wrong."""

    def __init__(self):
        super().__init__()
        self.norm, self.log, self.state = nn.BatchNorm2d(4), [], {"steps": 0}
        self.register_buffer("ticks", torch.zeros(()))

    def forward(self, x, hx=None):
        self.log.append(x)
        self.state["steps"] += 1
        self.norm.last = x
        self.ticks.add_(1 + 0 * torch.rand(()) * random.random())
        with torch.no_grad():
            scale = x.abs().mean()
        x = self.norm(super().forward(x / scale))
        return (x if hx is None else x + hx) * (2 if self.training else 3)


@pytest.mark.parametrize("example", [None, image()])
def test_finding_changes_nothing(example):
    model, stock = twins(Messy())
    generators = torch.get_rng_state(), random.getstate()
    plan = ls.plan(
        model, [{"match": {"after": "batch_norm"}, "use": "l1_norm"}, "stock"], example_inputs=example
    )
    assert names(plan, action="swap") == ["conv2d_call", "batch_norm_call", "norm"]
    assert model.log == [] and model.state == {"steps": 0} and not hasattr(model.norm, "last")
    assert vars(model).keys() == vars(stock).keys() and type(model) is Messy
    assert_close(model.state_dict(), stock.state_dict())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


def test_the_users_forward_stays_the_one_that_runs():
    model, stock = twins(Messy())
    swap(model, "stock")
    x = image().requires_grad_()
    for training, hx in ((True, None), (False, image())):
        results = [one.train(training)(x, hx) for one in (model, stock)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in results), atol=1e-4, rtol=1e-4)
    assert model.state == {"steps": 2}
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in stock.named_parameters()]


class OwnMaths(nn.BatchNorm2d):
    def forward(self, x):
        return x * self.weight[:, None, None]


class OwnMathsInEval(OwnMaths):
    def forward(self, x):
        return super(OwnMaths, self).forward(x) if self.training else x - self.running_mean[:, None, None]


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, groups=4)

    def forward(self, x):
        return (x.unfold(2, 3, 1) * self.conv.weight).sum(-1)


class OwnCell(nn.LSTMCell):
    def forward(self, x):
        return x @ self.weight_ih.T


def rebound(module, name="forward"):
    stock = module.forward
    setattr(module, name, stock if name != "forward" else lambda x: stock(x))
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: OwnMaths(4), "call super"),
        (lambda: OwnMathsInEval(4), "call super"),
        (lambda: OwnCell(4, 4), "call super"),
        (ByHand, "never calls it"),
        (lambda: rebound(nn.BatchNorm2d(4)), "replaced on the instance"),
        (lambda: rebound(Mixer()), "replaced on the instance"),
        (lambda: rebound(nn.BatchNorm2d(4), "run"), "kept in an attribute"),
        (nn.LazyBatchNorm2d, "run one forward first"),
        (lambda: nn.LazyConv2d(4, 3, groups=4), "run one forward first"),
        (lambda: torch.jit.script(nn.BatchNorm2d(4)), "TorchScript"),
        (lambda: torch.jit.trace(block()[0], image()), "TorchScript"),
        (lambda: torch.ao.nn.quantized.BatchNorm2d(4), "quantised"),
        (lambda: torch.ao.nn.quantized.Conv2d(4, 4, 3, groups=4), "quantised"),
        (lambda: torch.ao.nn.quantized.dynamic.LSTM(4, 4), "quantised"),
    ],
)
def test_a_layer_that_cannot_be_swapped_is_listed_and_refused(make, words):
    model = nn.Sequential(nn.BatchNorm2d(4), make())
    plan = ls.plan(model, "stock")
    assert [row.action for row in plan] == ["swap", "refuse"] and not plan.ok
    assert words in plan[1].reason
    with pytest.raises(ls.RuleError, match="use: keep"):
        swap(model, "stock")
    assert not ls.report(model)
    swap(model, [{"match": {"name": plan[1].name}, "use": "keep"}, "stock"])
    assert names(ls.report(model)) == ["0"]


def test_a_trial_does_not_initialise_lazy_layers():
    model = nn.Sequential(nn.LazyBatchNorm2d())
    assert ls.plan(model, "stock", example_inputs=image())[0].action == "refuse"
    assert model[0].has_uninitialized_params()


def test_a_frozen_norm_is_listed_and_warned_of():
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(4)
    model = nn.Sequential(nn.BatchNorm2d(4), frozen, nn.InstanceNorm2d(4, track_running_stats=True))
    assert [row.action for row in ls.plan(model, "stock")] == ["swap", "skip", "keep"]
    with pytest.warns(ls.LayerSwapWarning, match="1: not swapped: .* frozen BatchNorm"):
        swap(model, "stock")


class Delegating(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Explicit(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x).tanh()


@pytest.mark.parametrize("cls", [Delegating, Explicit])
def test_a_subclass_that_calls_the_stock_forward_gets_the_formula(cls):
    x = image()
    assert_close(swap(cls(4), shifted_norm)(x), (nn.BatchNorm2d(4)(x) + 1).tanh())


class Untraceable(Functional):
    def forward(self, x):
        return super().forward(x[: len(x)])


def test_calls_in_code_that_does_not_trace_need_example_inputs():
    model, stock = twins(Untraceable().eval())
    assert all("give example_inputs" in row.reason for row in ls.plan(model, "stock"))
    with pytest.raises(ls.RuleError, match="give example_inputs"):
        swap(model, doubled_conv)
    x = image()
    assert_close(swap(model, doubled_conv, example_inputs=x)(x), 2 * stock(x))


class Conditional(Functional):
    def forward(self, x):
        total = self.gain[:, None, None].expand(x.shape).clone().add_(x)
        return F.conv2d(total, self.taps, groups=4) if x.shape[-1] > 2 else x


def test_calls_behind_a_branch_on_a_tensor_are_found():
    model, stock = twins(Conditional().eval())
    x = image()
    assert_close(swap(model, doubled_conv)(x), 2 * stock(x))


class Dynamic(nn.Module):
    def forward(self, x):
        return F.conv2d(x, x[0, :, None, :3, :3], groups=4)


def test_a_weight_made_from_the_input_is_listed():
    (row,) = ls.plan(Dynamic(), "stock")
    assert row.action == "skip" and "not one of the module's tensors" in row.reason


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = block(), nn.Sequential(nn.BatchNorm2d(4)), nn.BatchNorm2d(4)

    def forward(self, x):
        if x.dim() == 4:
            x = self.stem(x)
            return self.second(F.relu(self.first(x))) + x
        raise ValueError


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ({"after": "Conv2d"}, ["stem.1"]),
        ({"after": "ReLU"}, ["first.0", "second"]),
        ({"after": "stem.*"}, ["stem.1", "first.0"]),
        ({"before": "ReLU"}, ["stem.1", "first.0"]),
        ({"before": "add"}, ["second"]),
    ],
)
def test_neighbours_are_followed_across_modules_and_past_checks(match, expected):
    assert names(ls.plan(Branching(), [{"match": match, "use": shifted_norm}]), action="swap") == expected


def test_the_plan_prints_as_a_table():
    assert str(ls.plan(block(), shifted_norm)).splitlines() == [
        "layer  kind            type         action  formula       reason",
        "-----  --------------  -----------  ------  ------------  ---------------",
        "0      depthwise_conv  Conv2d       keep    -             no rule matches",
        "1      batch_norm      BatchNorm2d  swap    shifted_norm",
        "",
        "1 to keep, 1 to swap",
    ]


def test_a_forward_that_removed_hooks_left_on_the_instance_is_swapped():
    norm, x = nn.BatchNorm1d(4), torch.randn(3, 4)
    norm.forward = norm.forward
    torch.testing.assert_close(ls.swap_layers(norm, "mean_only_norm", backend="eager")(x), x - x.mean(0))


def test_a_rule_does_not_take_an_option_for_an_attribute():
    norm = ls.swap_layers(nn.BatchNorm1d(4), {"use": "l1_norm", "with": {"scale": 2.0}})
    assert not ls.plan(norm, {"match": {"scale": 2.0}, "use": "mean_only_norm", "optional": True}).ok


@pytest.mark.parametrize(
    "wrap",
    [partial, torch.compile, torch.no_grad(), lambda f: partial(checkpoint, f), lambda f: {"steps": [f]}],
)
def test_a_forward_that_is_kept_in_a_wrapper_is_refused(wrap):
    model = nn.Sequential(nn.BatchNorm2d(4))
    model.run = wrap(model[0].forward)
    with pytest.raises(ls.RuleError, match="is kept in an attribute"):
        ls.swap_layers(model, "l1_norm")
