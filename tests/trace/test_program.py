"""Options, globals, printing and the no-gradient warning."""

import code
import collections
import dataclasses
import gc
import pickle
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap import runtime
from layerswap.backends.cpp import build
from layerswap.checks.samples import Sample
from layerswap.checks.steps import tensors_of
from tests.trace.interpreted import define, program_of

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")
FACTOR = 2.0
X = torch.linspace(-2, 2, 24).view(4, 2, 3)


def swapped(formula, **how):
    return ls.swap_layers(nn.BatchNorm1d(2, track_running_stats=False), formula, **how)


def test_a_float_option_neither_traces_nor_compiles_again(monkeypatch):
    traces = []
    layer = swapped(define("batch_norm", "traces.append(p); x * p.exp()", "p=1.0", {"traces": traces}))
    layer(X)
    monkeypatch.setattr(build, "load", None)
    traces.clear()
    for value in (0.0, -1.0, 0.5, 3.0, 0.25):
        layer.options["p"] = value
        torch.testing.assert_close(layer(X), X * torch.tensor(value).exp())
    assert (traces, ls.report(layer)[0].backend) == ([], "cpp")


@pytest.mark.parametrize(
    ("body", "runtime"),
    [
        ("x * p + q", ("p", "q")),
        ("x * math.sqrt(p) + torch.exp(q)", ("q",)),
        ("x * torch.exp(q) if 2 * p > 0 else x", ("q",)),
        ("x * max(p, q)", ()),
        ("x * round(q) + p", ("p",)),
        ("old = p; p *= 2; x * p + old + q", ("q",)),
    ],
)
def test_only_options_that_are_needed_as_numbers_specialise(body, runtime):
    formula = define("batch_norm", body, "p=0.5, q=1.75")
    assert program_of(formula).runtime == runtime
    numbers = {name: torch.tensor(v) if name in runtime else v for name, v in formula.defaults.items()}
    torch.testing.assert_close(swapped(formula, backend="eager")(X), formula(X, None, **numbers))


def test_a_specialised_float_takes_effect_and_warns_once_if_it_keeps_changing():
    layer = swapped(define("batch_norm", "x if p > 0 else -x", "p=1.0"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seen, value in enumerate((1.0, -1.0, 2.0, 3.0, 4.0), 1):
            layer.options["p"] = value
            torch.testing.assert_close(layer(X), X if value > 0 else -X)
            assert len(caught) == (seen >= 4)
    assert "needs its option 'p' as a Python number" in str(caught[0].message)


def test_bools_ints_and_strings_specialise():
    formula = define("batch_norm", "getattr(x, act)() ** power if on else x", "on=True, power=1, act='tanh'")
    binding = runtime.Binding(formula)
    keys = []
    for change in ({}, {"power": 2}, {"act": "sin"}, {"on": False}, {"on": True, "power": 1, "act": "tanh"}):
        binding.options.update(change)
        keys.append(binding.program(True, torch.float32, ("x",)).key)
    assert (len(set(keys)), keys[0]) == (4, keys[-1])


@pytest.mark.parametrize("unsupported", ["", " + 0 * x.median()"])
def test_torch_functions_take_options_and_eps_when_the_formula_runs_eagerly(unsupported):
    layer = swapped(
        define("batch_norm", f"x * torch.exp(p) + layer.eps.sqrt(){unsupported}", "p=0.0"), backend="eager"
    )
    torch.testing.assert_close(layer(X), X + 1e-5**0.5)


@dataclasses.dataclass
class Settings:
    nested: dict


def times_factor(x):
    return x * FACTOR


def test_globals_and_closures_are_read_at_swap_time(monkeypatch):
    shift, space, settings = 1.0, SimpleNamespace(a=1.0), Settings({"b": [1.0]})

    @ls.batch_norm
    def formula(x, layer):
        return times_factor(x) + shift + space.a + settings.nested["b"][0]

    early = swapped(formula)
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    shift = space.a = settings.nested["b"][0] = 10.0
    late = swapped(formula, backend="eager")
    torch.testing.assert_close(early(X), 2 * X + 3)
    with runtime.forced("eager"):
        torch.testing.assert_close(early.double()(X.double()).float(), 2 * X + 3)  # which traces again
    torch.testing.assert_close(late(X), 3 * X + 30)


def test_settings_in_other_containers_are_read_at_swap_time_too(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        a: float = 1.0

    slotted, empty, ordered, helpers = Slotted(), {}, collections.OrderedDict(c=1.0), (times_factor,)
    layer = swapped(
        ls.batch_norm(lambda x, layer: helpers[0](x) + slotted.a + empty.get("b", 1.0) + ordered["c"]),
        backend="eager",
    )
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    slotted.a = empty["b"] = ordered["c"] = 10.0
    torch.testing.assert_close(layer(X), 2 * X + 3)


def test_print_fires_while_tracing_on_kernels_and_on_each_call_in_eager(capsys):
    formula = define("batch_norm", "print(f'mean {x.mean():.2f}', x.amax()); -x")
    layer = swapped(formula)
    assert "mean" in capsys.readouterr().out
    torch.testing.assert_close(layer(X), -X)
    assert not capsys.readouterr().out
    layer = swapped(formula, backend="eager")
    capsys.readouterr()
    layer(X)
    assert "mean 0.26" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layer", "formula", "dead"),
    [
        (nn.LSTMCell(2, 3), define("lstm", "gates[:3].sum(0) * gates[3].sigmoid().round(), c"), "gate 'o'"),
        (nn.LSTMCell(2, 3), define("lstm", "gates[1:].sum(0) * (gates[0] > 0), c"), "gate 'i'"),
        (nn.BatchNorm1d(2), define("batch_norm", "x * (2 * layer.weight).sign()"), "parameter 'weight'"),
        (
            nn.Conv1d(2, 2, 3, groups=2),
            define("depthwise_conv", "x @ (layer.weight / layer.weight.std()).sign()"),
            "parameter 'weight'",
        ),
    ],
)
def test_what_can_get_no_gradient_is_warned_of(layer, formula, dead):
    with pytest.warns(
        ls.LayerSwapWarning, match=f"<formula>:1: .*, the {dead} can get no gradient.*straight"
    ):
        ls.swap_layers(layer, formula)


def test_the_straight_through_form_is_not():
    body = "p = gates[3].sigmoid(); gates[:3].sum(0) * (p + (p.round() - p).detach()), c"
    cell = ls.swap_layers(nn.LSTMCell(2, 3), define("lstm", body), backend="eager")
    cell(torch.randn(4, 2))[0].sum().backward()
    assert cell.weight_ih.grad[9:].ne(0).all()


def test_a_formula_from_the_prompt_runs_and_pickles():
    console = code.InteractiveConsole({"__name__": "__main__"})
    for line in ("import layerswap as ls", "@ls.batch_norm", "def negated(x, layer):", "    return -x", ""):
        console.push(line)
    layer = pickle.loads(pickle.dumps(swapped(console.locals["negated"])))
    torch.testing.assert_close(layer(X), -X)
    assert ls.report(layer)[0].backend == "cpp"


def test_tracing_ignores_the_callers_modes_and_draws_no_numbers():
    formula, state = define("batch_norm", "x * x.mean()"), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = program_of(formula, dtype=torch.float32)
    assert inside.ir.digest == program_of(formula, dtype=torch.float32).ir.digest
    assert inside.learns == {"x"}
    assert torch.equal(state, torch.get_rng_state())


def test_a_swap_keeps_no_unrelated_global_alive():
    scope = {"data": torch.ones(3)}
    exec("def same(x, layer): return x", scope)
    layer = ls.swap_layers(torch.nn.BatchNorm1d(3), ls.batch_norm(scope["same"]), backend="eager")
    data = weakref.ref(scope.pop("data"))
    assert data() is None and layer(torch.ones(2, 3)).sum() == 6


@pytest.mark.parametrize(
    ("body", "warns"),
    [
        ("x - (x.mean() if layer.training else layer.running_mean)", True),
        ("x - layer.running_mean", False),
        (
            "layer.track(running_mean=x.mean()); x - (x.mean() if layer.training else layer.running_mean)",
            False,
        ),
    ],
)
def test_a_buffer_that_only_eval_reads_and_nothing_tracks(body, warns, recwarn):
    ls.swap_layers(nn.BatchNorm1d(3), define("batch_norm", body), backend="eager")
    said = [str(one.message) for one in recwarn if one.category is ls.LayerSwapWarning]
    assert ["reads running_mean in eval mode, but training never" in text for text in said] == [True] * warns


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "peephole"])
@pytest.mark.sample(3)
def test_a_fresh_formula_leaves_nothing_behind(name):
    sample = Sample(ls.builtin.FORMULAS[name], (3, 4, 5) if name == "peephole" else (3, 4, 5, 5))

    def objects_after_a_run():
        fresh = dataclasses.replace(sample, formula=dataclasses.replace(sample.formula))
        tensors_of(fresh.swapped("cpu")(sample.input("cpu")))[0].sum().backward()
        gc.collect()
        return len(gc.get_objects())

    counts = [objects_after_a_run() for _ in range(4)]
    assert counts[3] - counts[1] < 2 * 200
