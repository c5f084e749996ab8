"""A trace must never outlive what it read."""

import array
import collections
import contextvars
import gc
import threading
import types
import weakref
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import layerswap as ls
from layerswap.kinds.recurrent.unroll import api
from layerswap.runtime import forced
from tests.kinds.recurrent.unroll import steps
from tests.kinds.recurrent.unroll.looping import check_unroll, loop, with_gradients

GLOBAL = 1.0
settings = types.ModuleType("settings")
settings.scale = 1.0


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Cell(nn.Module):
    default = 1.0

    def __init__(self):
        super().__init__()
        self.layers, self.act = nn.Sequential(nn.Linear(4, 4)), nn.LeakyReLU(0.1)
        self.number, self.flag, self.table, self.array = 1.0, False, {"scale": [1.0]}, np.ones(4, np.float32)
        self.config, self.slotted, self.function, self.extra = (
            types.SimpleNamespace(scale=1),
            Slotted(),
            torch.tanh,
            None,
        )
        self.register_buffer("shift", torch.zeros(4))

    @property
    def indirect(self):
        return self.config.scale

    def forward(self, x, h):
        scale = self.number * self.default * self.table["scale"][0] * self.indirect * self.slotted.scale
        h = self.function(self.act(self.layers(h)) + x * scale * GLOBAL * settings.scale + self.shift)
        h = h * torch.tensor(self.array) + (0 if self.extra is None else self.extra)
        return -h if self.flag or not self.training else h


CHANGES = {
    "a number": lambda cell, patch: setattr(cell, "number", 2.0),
    "a flag": lambda cell, patch: setattr(cell, "flag", True),
    "the mode": lambda cell, patch: cell.eval(),
    "an item": lambda cell, patch: cell.table["scale"].insert(0, 2.0),
    "an array": lambda cell, patch: cell.array.fill(2),
    "behind a property": lambda cell, patch: setattr(cell.config, "scale", 2),
    "a slot": lambda cell, patch: setattr(cell.slotted, "scale", 2.0),
    "a function": lambda cell, patch: setattr(cell, "function", torch.sigmoid),
    "a child's number": lambda cell, patch: setattr(cell.act, "negative_slope", 0.5),
    "a child": lambda cell, patch: setattr(cell, "act", nn.Tanh()),
    "one more child": lambda cell, patch: cell.layers.append(nn.Linear(4, 4)),
    "a parameter": lambda cell, patch: setattr(cell.layers[0], "weight", nn.Parameter(randn(4, 4))),
    "a parameter's values": lambda cell, patch: cell.layers[0].weight.data.mul_(2),
    "a parameter gone": lambda cell, patch: setattr(cell.layers[0], "bias", None),
    "a new parameter": lambda cell, patch: setattr(cell, "extra", nn.Parameter(randn(4))),
    "a buffer's shape": lambda cell, patch: setattr(cell, "shift", randn(2, 4)),
    "a parametrization": lambda cell, patch: nn.utils.parametrize.register_parametrization(
        cell.layers[0], "weight", nn.Tanh()
    ),
    "a hook": lambda cell, patch: cell.act.register_forward_hook(lambda module, args, y: 2 * y),
    "a class's default": lambda cell, patch: patch.setattr(Cell, "default", 2.0),
    "a default hidden": lambda cell, patch: setattr(cell, "default", 2.0),
    "a method": lambda cell, patch: patch.setattr(Cell, "indirect", property(lambda self: 3)),
    "a global": lambda cell, patch: patch.setitem(globals(), "GLOBAL", 2.0),
    "a module's global": lambda cell, patch: patch.setattr(settings, "scale", 2.0),
}


@pytest.fixture
def tapes_only():
    """A stale trace shows as well on the tape, which needs no compiler."""
    with forced("eager"):
        yield


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, monkeypatch, tapes_only):
    cell, xs, h = Cell(), randn(3, 2, 4), randn(2, 4)
    before = ls.unroll(cell, xs, h, strict=True)[0]
    CHANGES[change](cell, monkeypatch)
    found = with_gradients(partial(ls.unroll, strict=True), (cell, xs, h))
    assert_close(found, with_gradients(loop, (cell, xs, h)))
    assert not torch.allclose(found[0], before)


def scheduler():
    made = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([randn(1, requires_grad=True)], 1.0), 0.5)
    made.optimizer.step()
    return made


# How to make a holder, read a number from it, and change that number.
HOLDERS = {
    "a weak reference": (
        lambda: (cell := Cell(), weakref.ref(cell)),
        lambda pair: pair[1]().number,
        lambda pair: setattr(pair[0], "number", 2.0),
    ),
    "a library's mapping": (lambda: collections.UserDict(a=1.0), lambda d: d["a"], lambda d: d.update(a=2.0)),
    "a scheduler": (scheduler, lambda one: one.get_last_lr()[0], lambda one: one.step()),
    "native memory": (lambda: array.array("d", [1]), lambda a: a[0], lambda a: a.__setitem__(0, 2)),
    "a computed name that appears": (
        types.SimpleNamespace,
        lambda one: getattr(one, f"scale_{1}", 1.0),
        lambda one: setattr(one, "scale_1", 2.0),
    ),
    "a tensor's new attribute": (
        lambda: randn(1),
        lambda one: getattr(one, "scale", 1.0),
        lambda one: setattr(one, "scale", 2.0),
    ),
    "a weight that is frozen": (
        lambda: randn(1, requires_grad=True),
        lambda one: 2.0 if one.requires_grad else 1.0,
        lambda one: one.requires_grad_(False),
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_number_behind_another_object(name, tapes_only, monkeypatch):
    monkeypatch.setattr(api, "_traces", {})
    (make, read, change), xs, h = HOLDERS[name], randn(3, 2, 4), randn(2, 4)
    holder = [make()]

    def step(x, h):
        return x + h * read(holder[0])

    for _ in range(2):
        assert_close(ls.unroll(step, xs, h, strict=True), loop(step, xs, h))
        change(holder[0])


def test_what_a_thread_has_for_itself_takes_the_loop_and_other_constants_do_not(tapes_only):
    def step(x, h, read):
        return x + h * read()

    variable, local, xs, h = (
        contextvars.ContextVar("a", default=1.0),
        threading.local(),
        randn(3, 2, 4),
        randn(2, 4),
    )
    variable.set(2.0)
    local.scale = 2.0
    for read in (variable.get, lambda: getattr(local, "scale", 1.0)):
        with pytest.warns(ls.LayerSwapWarning, match="each thread"):
            assert_close(ls.unroll(step, xs, h, read), loop(step, xs, h, read))
    assert_close(ls.unroll(step, xs, h, lambda: 3, strict=True), loop(step, xs, h, lambda: 3))


def test_a_counter_in_another_module_counts_every_step(monkeypatch):
    def step(x, h):
        settings.scale += 1
        return x + h * settings.scale

    monkeypatch.setattr(settings, "scale", 0.0)
    with pytest.warns(ls.LayerSwapWarning, match="changes 'scale'"):
        assert ls.unroll(step, torch.zeros(3, 1, 1), torch.ones(1, 1))[1].item() == 6


def test_caches_keep_no_fake_tensor_and_a_package_may_fill_its_own(tapes_only):
    package = types.ModuleType("package")
    package.__file__ = "lib/site-packages/package.py"
    exec("known = {}\ndef double(x): return known.setdefault(type(x), 2) * x", vars(package))
    mask, xs, h = cache(lambda size: torch.ones(size, size).tril()), randn(3, 2, 4), randn(2, 4)

    def step(x, h):
        return package.double(x) + h @ mask(4)

    assert_close(ls.unroll(step, xs, h, strict=True), loop(step, xs, h))


def test_a_cache_of_what_can_change_takes_the_loop(monkeypatch):
    scale, xs, h = cache(lambda: settings.scale), randn(3, 2, 4), randn(2, 4)

    def step(x, h):
        return x + h * scale()

    with pytest.warns(ls.LayerSwapWarning, match="whose cache"):
        for value in (0.5, 2.0):
            monkeypatch.setattr(settings, "scale", value)
            scale.cache_clear()
            assert_close(loop(step, xs, h), ls.unroll(step, xs, h))


def test_a_branch_on_gradients_is_taken_anew(tapes_only):
    def step(x, h):
        return x + h * (0.5 if x.requires_grad else 2) + h.requires_grad

    xs, h = randn(3, 2, 4, requires_grad=True), randn(2, 4, requires_grad=True)
    for given in (xs, xs.detach()):
        assert_close(ls.unroll(step, given, h, strict=True), loop(step, given, h))
    with torch.no_grad():
        arguments = (step, xs.detach(), h.detach())
        assert_close(ls.unroll(*arguments, strict=True), loop(*arguments))


def test_a_branch_on_inference_mode_takes_the_loop():
    def step(x, h):
        return x + h * (2 if torch.is_inference_mode_enabled() else 0.5)

    arguments = (step, randn(3, 2, 4), randn(2, 4))
    with torch.inference_mode(), pytest.warns(ls.LayerSwapWarning, match="is_inference_mode_enabled"):
        assert_close(ls.unroll(*arguments), loop(*arguments))


def test_a_step_may_ask_whether_its_state_needs_a_gradient(tapes_only):
    def step(x, h, u):
        position = h if h.requires_grad else h.detach().requires_grad_()
        (force,) = torch.autograd.grad((position @ u).tanh().sum(), position, create_graph=True)
        return h + x - force

    arguments = (step, randn(3, 2, 4), randn(2, 4), randn(4, 4, requires_grad=True))
    assert_close(with_gradients(partial(ls.unroll, strict=True), arguments), with_gradients(loop, arguments))
    expected = loop(*arguments)
    with torch.no_grad():
        assert_close(ls.unroll(*arguments), expected)


def test_a_hook_reads_its_own_module(tapes_only):
    class Hooked(nn.Module):
        scale = 0.5

        def forward(self, x, h):
            (new := x + h).register_hook(lambda grad: grad * self.scale)
            return new

    first, arguments = Hooked(), (randn(3, 2, 4, requires_grad=True), randn(2, 4))
    ls.unroll(first, *arguments, strict=True)
    first.scale = 3.0
    assert_close(*(with_gradients(run, (Hooked(), *arguments)) for run in (ls.unroll, loop)))


def test_closures_constants_defaults_and_computed_names(tapes_only):
    holder, xs, h = types.SimpleNamespace(rate_0=0.0), randn(3, 2, 4), randn(2, 4)
    for at in range(5):
        closed, constant, default, holder.rate_0 = (2.0 if at == own else 1.0 for own in range(1, 5))

        def step(x, h, options, default=default):
            return x + h * closed * options["scale"] * default * getattr(holder, f"rate_{x.dim() - 2}")  # noqa: B023

        assert_close(
            ls.unroll(step, xs, h, {"scale": constant}, strict=True), loop(step, xs, h, {"scale": constant})
        )


def test_what_only_a_backward_reads(monkeypatch):
    check_unroll(*steps.spiking())
    monkeypatch.setattr(steps, "SHARPNESS", 0.5)
    check_unroll(*steps.spiking())


def test_a_tensor_that_starts_to_learn_and_one_that_is_untied(tapes_only):
    def step(x, h, a, b):
        return x * a + h * b

    xs, h, a = randn(3, 2, 4), randn(2, 4, requires_grad=True), randn(4)
    for constants in ((a, a), (a, randn(4)), (a, randn(4, requires_grad=True))):
        arguments = (step, xs, h, *constants)
        assert_close(with_gradients(ls.unroll, arguments), with_gradients(loop, arguments))


def test_a_value_that_changes_on_every_call_ends_in_the_loop(monkeypatch, tapes_only):
    monkeypatch.setattr(api, "_MOST_MISSES", 2)
    xs, h = randn(3, 2, 4), randn(2, 4)
    with pytest.warns(ls.LayerSwapWarning, match="changes on every call"):
        for rate in (0.1, 0.2, 0.3):
            assert_close(
                ls.unroll(lambda x, h, a: x + a * h, xs, h, rate),
                loop(lambda x, h, a: x + a * h, xs, h, rate),
            )


def test_a_trace_keeps_no_model_alive():
    cell, xs, h = steps.reset_before_the_product()
    ls.unroll(lambda x, h, cell=cell: cell(x, h), xs, h)[0].sum().backward()
    watched = [weakref.ref(one) for one in (cell, cell.gates.weight, xs)]
    del cell, xs
    gc.collect()
    assert [ref() for ref in watched] == [None] * 3


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weights_that_torch_computes_are_computed_anew(normed, tapes_only):
    cell, xs, h = steps.reset_before_the_product()
    normed(cell.gates)
    for _ in range(2):
        with nn.utils.parametrize.cached():
            found = with_gradients(partial(ls.unroll, strict=True), (cell, xs, h))
            assert_close(found, with_gradients(loop, (cell, xs, h)))
        for parameter in cell.parameters():
            parameter.data += randn(parameter.shape)
