"""A repeated call skips its checks, so whatever they looked at must tell it from the first."""

import copy
import dataclasses
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from layerswap import runtime
from layerswap.backends import plan
from layerswap.checks.steps import tensors_of
from layerswap.kind import Kind
from layerswap.runtime import dispatch
from tests.backends.agreement import DEVICES, assert_agrees, each_backend


def twins(stock):
    ours = ls.swap_layers(copy.deepcopy(stock), "stock", backend="cpp")
    for layer in (stock, ours):
        torch.manual_seed(0)
        layer(torch.randn(4, 16, 5, 5))
    return stock, ours


def assert_alike(stock, ours, x):
    results = []
    for layer in (stock, ours):
        layer.zero_grad()
        leaf = x.detach().requires_grad_()
        y = layer(leaf)
        y.sin().sum().backward()
        results.append((y, leaf.grad, [p.grad for p in layer.parameters()], layer.state_dict()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


LAYERS = pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm2d(16), lambda: nn.Conv2d(16, 16, 3, groups=16)], ids=["norm", "conv"]
)


@LAYERS
def test_each_change_is_followed(make):
    stock, ours = twins(make())
    x = torch.randn(4, 16, 5, 5)
    for other in (x, x.contiguous(memory_format=torch.channels_last), x.mT, x[:2], x):
        assert_alike(stock, ours, other)
    changes = [
        lambda layer: layer.weight.detach().mul_(2),
        lambda layer: setattr(layer.bias, "data", torch.arange(32.0)[::2]),
        lambda layer: layer.weight.requires_grad_(False),
        lambda layer: vars(layer).update(eps=0.5, momentum=0.7, padding=(1, 1)),
        lambda layer: layer.eval(),
    ]
    for change in changes:
        change(stock), change(ours)
        for _ in range(2):
            assert_alike(stock, ours, x)
    assert ls.report(ours)[0].calls == 16


@LAYERS
def test_a_resized_parameter_never_reaches_the_kernel(make):
    _, ours = twins(make())
    ours.bias.data = torch.zeros(3)
    with pytest.raises((RuntimeError, ls.LayerSwapError), match="bias"):
        ours(torch.randn(4, 16, 5, 5))


@LAYERS
def test_a_hook_may_change_the_layout_of_what_is_saved(make):
    stock, ours = twins(make())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_alike(stock, ours, torch.randn(4, 16, 5, 5).contiguous(memory_format=torch.channels_last))


def test_a_forced_back_end_is_obeyed():
    _, ours = twins(nn.BatchNorm2d(16))
    with runtime.forced("eager"):
        ours(torch.randn(4, 16, 5, 5))
    assert ls.report(ours)[0].backend == "eager"


def test_buffers_may_move_between_an_eval_forward_and_its_backward():
    _, ours = twins(nn.BatchNorm2d(16))
    x = torch.randn(4, 16, 5, 5, requires_grad=True)
    first, second = (ours.eval()(x).sum() for _ in range(2))
    expected = torch.autograd.grad(first, x)
    ours.train()(x * 9)
    torch.testing.assert_close(torch.autograd.grad(second, x), expected)


@LAYERS
def test_a_gradient_of_zeros_without_memory(make):
    _, ours = twins(make())
    x = torch.randn(4, 16, 5, 5, requires_grad=True)
    ours(x).sgn().sum().backward()
    assert not x.grad.any()


CASES = {
    "norm": (lambda: nn.BatchNorm2d(16), (4, 16, 5, 5)),
    "conv": (lambda: nn.Conv2d(16, 16, 3, groups=16), (4, 16, 5, 5)),
    "lstm": (lambda: nn.LSTM(16, 16), (3, 4, 16)),
    "cell": (lambda: nn.LSTMCell(16, 16), (4, 16)),
}
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture
def planned(monkeypatch):
    """A list that grows whenever a pass is recorded or a call is checked."""
    events = []
    for owner, name in ((plan.Replay, "_plan"), (dispatch, "_checked")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: events.append(real) or real(*args))
    return events


def pair(case, backend):
    """A stock layer on the CPU, a swapped copy of it, and an input for that."""
    make, shape = CASES[case]
    stock = make()
    ours = ls.swap_layers(copy.deepcopy(stock).to(DEVICES[backend]), "stock", backend=backend)
    return stock, ours, torch.randn(shape).to(DEVICES[backend])


def train(layer, x):
    leaves = [x := x.detach().requires_grad_(), *(p for p in layer.parameters() if p.requires_grad)]
    y = tensors_of(layer(x))[0]
    return [y, *torch.autograd.grad(y.sin().sum(), leaves), *layer.buffers()]


@each_case
@each_backend
def test_a_warm_call_plans_nothing(case, backend, planned):
    _, ours, x = pair(case, backend)
    for _ in range(2):
        planned.clear()
        for batch in (x, x[:2]):
            train(ours.train(), batch.clone())
            with torch.no_grad():
                ours.eval()(batch.clone())
    assert not planned


def test_one_tensor_as_two_operands_has_a_plan_too(planned):
    stock, ours, x = pair("cell", "cpp")
    for state in ((x, x), (x, -x), (x, x), (x, -x)):
        planned.clear()
        torch.testing.assert_close(ours(-x, state), stock(-x, state))
    ours(-x, (x, x))
    assert not planned


def shifted(tensor):
    """The same values, one element past an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view_as(tensor)


def replace_weight(layer):
    name, weight = next(layer.named_parameters())
    setattr(layer, name, nn.Parameter(shifted(weight * 2)))


@each_case
@each_backend
def test_each_thing_that_a_plan_depends_on_is_noticed(case, backend, without_tf32):
    stock, ours, x = pair(case, backend)
    changes = [
        lambda layer, x: x,
        lambda layer, x: shifted(x),
        lambda layer, x: torch._neg_view(x),
        lambda layer, x: replace_weight(layer) or x,
        lambda layer, x: layer.register_forward_pre_hook(lambda _, args: args[0].mT.contiguous().mT) and x,
        lambda layer, x: next(layer.parameters()).requires_grad_(False) is None or x,
        lambda layer, x: layer.double() and x.double(),
    ]
    for at, change in enumerate(changes):
        ours.load_state_dict(stock.state_dict())
        theirs, own = change(stock, x.cpu()), change(ours, x)
        for _ in range(2):
            for found, wanted in zip(train(ours, own), train(stock, theirs), strict=True):
                assert_agrees(found, wanted, theirs.dtype, f"change {at}")


@pytest.mark.parametrize("case", ["conv", "lstm", "cell"])
def test_autocast_is_noticed(case):
    _, ours, x = pair(case, "cpp")
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast("cpu", dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2):
            assert tensors_of(ours(x))[0].dtype == dtype


def test_options_are_noticed_and_a_float_needs_no_new_plan(planned):
    @ls.batch_norm
    def formula(x, layer, *, gain=1.0, flipped=False):
        return gain * (-x if flipped else x)

    layer, x = ls.swap_layers(nn.BatchNorm1d(3, track_running_stats=False), formula), torch.randn(4, 3)
    layer(x)
    planned.clear()
    layer.options["gain"] = 3.0
    assert torch.equal(layer(x), 3 * x) and not planned
    layer.options["flipped"] = True
    assert torch.equal(layer(x), -3 * x)


def test_the_number_of_threads_is_noticed(planned, monkeypatch):
    layer, x = ls.swap_layers(nn.BatchNorm2d(16), "stock"), torch.randn(16, 16, 32, 32)
    layer(x)
    planned.clear()
    more = torch.get_num_threads() + 1
    monkeypatch.setattr(torch, "get_num_threads", lambda: more)
    layer(x)
    assert planned


def test_a_warm_op_follows_each_change():
    """Compiled code calls the ops, and so does any code under a dispatch mode."""
    layer, eager = (ls.swap_layers(nn.BatchNorm2d(4), "l1_norm", backend=name) for name in ("cpp", "eager"))
    x = torch.randn(3, 4, 5, 5)
    inputs = [x, x, x.contiguous(memory_format=torch.channels_last), x[:2], x.mT, x]
    for at, given in enumerate([*inputs, *inputs[::-1]]):
        results = []
        for one in (layer, eager):
            one.scale, one.eps = 1 + at / 8, 0.1 * (at + 1)
            one.weight.requires_grad_(at % 2 == 0)
            one.zero_grad()
            with FlopCounterMode(display=False):
                (y := one(leaf := given.clone().requires_grad_())).sin().sum().backward()
            results.append([y, leaf.grad, one.running_var, *[one.weight.grad] * (at % 2 == 0)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert layer._layerswap.binding.warm_ops and ls.report(layer)[0].calls == 12


def test_a_dispatch_mode_is_noticed():
    _, ours, x = pair("norm", "cpp")
    ours(x)
    with FlopCounterMode(display=False), torch.profiler.profile() as profile:
        ours(x)
    assert "layerswap::batch_norm_forward" in {event.name for event in profile.events()}


@pytest.mark.parametrize("folded", [False, True])
def test_make_fx_sees_a_layer_that_has_run_before(folded):
    stock = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()).eval()
    ours = ls.swap_layers(copy.deepcopy(stock), {"use": "stock_batch_norm", "fold": folded})
    x, other = torch.randn(2, 4, 3)
    for _ in range(3):
        ours(x)
    assert_agrees(make_fx(ours)(x)(other), stock(other), torch.float32)


def test_plans_do_not_pile_up_and_hold_no_tensor():
    layer = ls.swap_layers(nn.LSTM(2, 3), "stock")
    for steps in range(2, 100):
        x = torch.randn(steps, 1, 2)
        train(layer, x)
    assert 0 < sum(map(len, layer._layerswap.binding.plans.values())) <= 64
    memory = weakref.ref(x.untyped_storage())
    del x
    assert memory() is None


def test_an_unknown_kind_is_an_error():
    with pytest.raises(ls.FormulaError, match="unknown kind 'attention'"):
        dataclasses.replace(ls.builtin.stock_lstm, kind="attention")


def test_no_kind_is_named_outside_its_family():
    package, names = Path(ls.__file__).parent, "|".join(kind.name for kind in Kind.all())
    compared = re.compile(rf"""(==|!=|\bin) *[({{\[]?"({names})"|"({names})" *(==|!=|in\b|not in\b|:)""")
    files = [
        path
        for path in package.rglob("*.py")
        if path.relative_to(package).parts[0] not in ("kinds", "unrolling")
    ]
    assert [path.name for path in files if compared.search(path.read_text())] == []


def test_a_norm_that_ends_a_checkpoint_tracks_as_the_stock_one_does():
    stock, ours, x = pair("norm", "cpp")
    for layer in (stock, ours):
        checkpoint(layer, x.requires_grad_(), use_reentrant=False).square().sum().backward()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@each_case
def test_batched_gradients_through_every_output(case):
    stock, ours, x = pair(case, "cpp")
    for at in range(len(tensors_of(stock(x)))):
        jacobians = [
            torch.autograd.functional.jacobian(
                lambda x, layer=layer, at=at: tensors_of(layer(x))[at].flatten()[:5], x, vectorize=True
            )
            for layer in (ours, stock)
        ]
        torch.testing.assert_close(*jacobians)
