"""A trace must never outlive what it read."""

import array
import builtins
import collections
import contextvars
import enum
import gc
import importlib
import operator
import os
import sys
import threading
import types
import weakref
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import layerswap as ls
from layerswap.runtime import forced
from layerswap.unrolling import cache as traces
from tests.unrolling import steps
from tests.unrolling.looping import check_unroll, loop, with_gradients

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
def uncompiled():
    """A stale trace shows as well on the captured graph, which needs no compiler."""
    with forced("eager"):
        yield


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, monkeypatch, uncompiled):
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
def test_a_number_behind_another_object(name, uncompiled, monkeypatch):
    monkeypatch.setattr(traces, "_sites", {})
    (make, read, change), xs, h = HOLDERS[name], randn(3, 2, 4), randn(2, 4)
    holder = [make()]

    def step(x, h):
        return x + h * read(holder[0])

    for _ in range(2):
        assert_close(ls.unroll(step, xs, h, strict=True), loop(step, xs, h))
        change(holder[0])


def from_a_file(folder):
    (path := folder / "k").write_text("0.5")
    return lambda: float(path.read_text()), lambda: path.write_text("0.25")


def reading(holder, read, change=lambda holder: setattr(holder, "k", 0.25)):
    return lambda: read(holder), lambda: change(holder)


def with_k(holder):
    holder.k = 0.5
    return holder


class Box:
    k = 0.5


def set_item(holder):
    holder["k"] = 0.25


# Ways to read a number and to change it. Some fuse and some take the loop, but none may be stale.
READS = {
    "a dict's view": lambda _: reading(
        (table := {"k": 0.5}, table.values()), lambda pair: sum(pair[1]), lambda pair: set_item(pair[0])
    ),
    "an object in a set": lambda _: reading(
        {Box()}, lambda boxes: sum(box.k for box in boxes), lambda boxes: setattr(*boxes, "k", 0.25)
    ),
    "attrgetter": lambda _: reading(Box(), operator.attrgetter("k")),
    "itemgetter": lambda _: reading({"k": 0.5}, operator.itemgetter("k"), set_item),
    "an enum's attribute": lambda _: reading(with_k(enum.Enum("E", "A").A), lambda member: member.k),
    "a function's attribute": lambda _: reading(with_k(lambda: 0), lambda function: function.k),
    "a module by name": lambda _: reading(with_k(settings), lambda _: importlib.import_module("settings").k),
    "a builtin": lambda _: reading(with_k(builtins), lambda _: k),  # noqa: F821
    "a file": from_a_file,
    "the environment": lambda _: reading(
        os.environ, lambda _: float(os.environ.get("LEAK", 0.5)), lambda table: table.update(LEAK="0.25")
    ),
    "native memory": lambda _: reading(array.array("d", [1]), lambda a: a[0], lambda a: a.__setitem__(0, 2)),
    "a deque": lambda _: reading(collections.deque([0.5]), lambda d: d[-1], lambda d: d.append(0.25)),
    "a context variable": lambda _: reading(
        contextvars.ContextVar("k", default=0.5), lambda v: v.get(), lambda v: v.set(0.25)
    ),
    "a thread's own": lambda _: reading(with_k(threading.local()), lambda local: local.k),
    "vars": lambda _: reading(with_k(Box()), lambda box: vars(box)["k"]),
    "a partial's keyword": lambda _: reading(
        partial(lambda k: k, k=0.5), lambda f: f(), lambda f: set_item(f.keywords)
    ),
    "a default": lambda _: reading(
        lambda k=0.5: k, lambda f: f(), lambda f: setattr(f, "__defaults__", (0.25,))
    ),
    "a function's code": lambda _: reading(
        lambda: 0.5, lambda f: f(), lambda f: setattr(f, "__code__", (lambda: 0.25).__code__)
    ),
    "the default dtype": lambda _: reading(
        None, lambda _: torch.finfo().bits / 100, lambda _: torch.set_default_dtype(torch.float64)
    ),
}


@pytest.mark.filterwarnings("ignore:.*runs eagerly instead")
@pytest.mark.parametrize("name", READS)
def test_no_way_to_read_a_number_is_stale(name, uncompiled, monkeypatch, tmp_path, request):
    monkeypatch.setattr(traces, "_sites", {})
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    monkeypatch.setattr(builtins, "k", 0, raising=False)
    monkeypatch.setenv("LEAK", "0.5")
    request.addfinalizer(partial(torch.set_default_dtype, torch.float32))
    (read, change), xs, h, results = READS[name](tmp_path), randn(3, 2, 4), randn(2, 4), []

    def step(x, h):
        return x + h * read()

    for _ in range(2):
        results.append(ls.unroll(step, xs, h)[1])
        assert_close(results[-1], loop(step, xs, h)[1])
        change()
    assert not torch.allclose(*results)


@pytest.mark.parametrize(("home", "name"), [(F, "softsign"), (torch, "sin"), (nn.Softsign, "forward")])
def test_a_patched_function_of_torchs_takes_effect(home, name, uncompiled, monkeypatch):
    def step(x, h, module):
        return F.softsign(x + h) + torch.sin(h) + module(x)

    arguments = (step, randn(3, 2, 4), randn(2, 4), nn.Softsign())
    before = ls.unroll(*arguments, strict=True)[1]
    monkeypatch.setattr(home, name, lambda *given: given[-1].tanh())
    assert_close(after := ls.unroll(*arguments, strict=True)[1], loop(*arguments)[1])
    assert not torch.allclose(before, after)


def test_a_class_that_takes_the_address_of_a_dead_one_is_not_taken_for_it(uncompiled):
    xs, h = randn(3, 2, 4), randn(2, 4)
    for scale in range(4):
        holder = type("Holder", (), {"scale": staticmethod(eval(f"lambda: {scale}"))})()
        arguments = (lambda x, h, holder: x + h * holder.scale(), xs, h, holder)
        assert_close(ls.unroll(*arguments, strict=True), loop(*arguments))
        del holder, arguments
        gc.collect()


def test_what_another_thread_does_meanwhile_is_kept(uncompiled):
    holder, appended, done = types.SimpleNamespace(buffer=[], scale=0.5), [], threading.Event()

    def collect():
        while not done.wait(0.001):
            holder.buffer.append(1)
            appended.append(1)

    (thread := threading.Thread(target=collect)).start()
    try:
        ls.unroll(lambda x, h: x + h * holder.scale, randn(3, 2, 4), randn(2, 4), strict=True)
    finally:
        done.set()
        thread.join()
    assert len(holder.buffer) == len(appended) > 0


@pytest.mark.filterwarnings("ignore:.*runs eagerly instead")
@pytest.mark.parametrize("read", [lambda c: c, lambda c: c.item(), lambda c: 2 if c.item() > 1 else 3])
def test_a_float64_number_in_a_tensor_is_read_anew(read, uncompiled):
    for value in (0.5, 1.5):
        arguments = (
            lambda x, h, c: x + h * read(c),
            randn(3, 2, 4),
            randn(2, 4),
            torch.tensor(value).double(),
        )
        assert_close(ls.unroll(*arguments), loop(*arguments))


def test_a_branch_on_the_batch_size_is_taken_anew(uncompiled):
    def step(x, h):
        return x + h if x.shape[0] > 2 else x - h

    for batch in (3, 2, 5, 1):
        arguments = (step, randn(3, batch, 4), randn(batch, 4))
        assert_close(ls.unroll(*arguments, strict=True), loop(*arguments))


def test_a_counter_in_another_module_counts_every_step(monkeypatch):
    def step(x, h):
        settings.scale += 1
        return x + h * settings.scale

    monkeypatch.setattr(settings, "scale", 0.0)
    with pytest.warns(ls.LayerSwapWarning, match="changes 'scale'"):
        assert ls.unroll(step, torch.zeros(3, 1, 1), torch.ones(1, 1))[1].item() == 6


def test_a_cache_of_what_can_change_takes_the_loop(monkeypatch):
    scale, xs, h = cache(lambda: settings.scale), randn(3, 2, 4), randn(2, 4)

    def step(x, h):
        return x + h * scale()

    with pytest.warns(ls.LayerSwapWarning, match="whose cache"):
        for value in (0.5, 2.0):
            monkeypatch.setattr(settings, "scale", value)
            scale.cache_clear()
            assert_close(loop(step, xs, h), ls.unroll(step, xs, h))


def test_a_branch_on_gradients_is_taken_anew(uncompiled):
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


def test_a_step_may_ask_whether_its_state_needs_a_gradient(uncompiled):
    def step(x, h, u):
        position = h if h.requires_grad else h.detach().requires_grad_()
        (force,) = torch.autograd.grad((position @ u).tanh().sum(), position, create_graph=True)
        return h + x - force

    arguments = (step, randn(3, 2, 4), randn(2, 4), randn(4, 4, requires_grad=True))
    assert_close(with_gradients(partial(ls.unroll, strict=True), arguments), with_gradients(loop, arguments))
    expected = loop(*arguments)
    with torch.no_grad():
        assert_close(ls.unroll(*arguments), expected)


def test_a_hook_reads_its_own_module(uncompiled):
    class Hooked(nn.Module):
        scale = 0.5

        def forward(self, x, h):
            (new := x + h).register_hook(lambda grad: grad * self.scale)
            return new

    first, arguments = Hooked(), (randn(3, 2, 4, requires_grad=True), randn(2, 4))
    ls.unroll(first, *arguments, strict=True)
    first.scale = 3.0
    assert_close(*(with_gradients(run, (Hooked(), *arguments)) for run in (ls.unroll, loop)))


def test_closures_constants_defaults_and_computed_names(uncompiled):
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


def test_a_tensor_that_starts_to_learn_and_one_that_is_untied(uncompiled):
    def step(x, h, a, b):
        return x * a + h * b

    xs, h, a = randn(3, 2, 4), randn(2, 4, requires_grad=True), randn(4)
    for constants in ((a, a), (a, randn(4)), (a, randn(4, requires_grad=True))):
        arguments = (step, xs, h, *constants)
        assert_close(with_gradients(ls.unroll, arguments), with_gradients(loop, arguments))


def test_a_value_that_changes_on_every_call_ends_in_the_loop(monkeypatch, uncompiled):
    monkeypatch.setattr(traces, "_MOST_MISSES", 2)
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
def test_weights_that_torch_computes_are_computed_anew(normed, uncompiled):
    cell, xs, h = steps.reset_before_the_product()
    normed(cell.gates)
    for _ in range(2):
        with nn.utils.parametrize.cached():
            found = with_gradients(partial(ls.unroll, strict=True), (cell, xs, h))
            assert_close(found, with_gradients(loop, (cell, xs, h)))
        for parameter in cell.parameters():
            parameter.data += randn(parameter.shape)
