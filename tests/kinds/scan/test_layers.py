"""Finding a layer by its code, taking that code over, and what formulas can say."""

import copy
import io
import pickle
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.kinds.scan import packages
from tests.kinds.scan.packages import Mixer, loaded, selective_scan_fn
from tests.references import scans
from tests.runtime.test_exported import without_source

full = pytest.mark.full


@pytest.fixture
def zoh(monkeypatch):
    """The unswapped layers do the maths of `zoh_ssm`."""
    monkeypatch.setitem(scans.CHANGES, "zoh", True)


def pair(make=Mixer, rules="zoh_ssm"):
    stock = make()
    return ls.swap_layers(copy.deepcopy(stock), rules), stock


def assert_same(ours, reference, x=None):
    x = randn(2, 7, 12) if x is None else x
    expected = reference(x)
    scans.CALLS.clear()
    assert_close(ours(x), expected, rtol=1e-4, atol=1e-4)
    assert not scans.CALLS


def test_only_that_instance_changes():
    (ours, stock), x, before = pair(), randn(2, 7, 12), (dict(vars(Mixer)), dict(vars(packages)))
    expected = stock(x)
    assert not torch.allclose(ours(x), expected, atol=0.01)
    assert torch.equal(stock(x), expected) and before == (vars(Mixer), vars(packages))
    assert torch.equal(ls.restore(ours)(x), expected) and type(ours) is Mixer


def test_each_method_runs_the_formula(zoh):
    (ours, stock), x, state = pair(), randn(2, 7, 12), torch.zeros(2, 12, 5)
    with torch.no_grad():
        steps = [ours.step(x[:, t], state) if t % 2 else ours(x[:, t, None], state)[:, 0] for t in range(7)]
    assert_close(torch.stack(steps, 1), stock(x))
    assert ls.report(ours)[0].calls == 7


class Residual(Mixer):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return x + super().forward(x)


def test_a_subclass(zoh):
    assert_same(*pair(Residual))


def test_copies_and_pickles(zoh):
    ours, stock = pair(Residual)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(twin, stock)
    assert_same(ls.swap_layers(copy.deepcopy(stock), ls.rules_of(ours)), stock)
    with pytest.raises(RuntimeError, match="formula_zoh_ssm"):
        stock.load_state_dict(ours.state_dict())


def test_threads_keep_their_layers_apart():
    layers, x, found = [pair()[0], pair(rules="stock_ssm")[0]], randn(2, 7, 12), {}
    expected, both_inside = {layer: layer(x) for layer in layers}, threading.Barrier(2)
    for layer in layers:
        layer.project.register_forward_hook(lambda *_: both_inside.wait(10) * 0 or None)
    threads = [threading.Thread(target=lambda one=one: found.update({one: one(x)})) for one in layers]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert all(torch.equal(found[layer], expected[layer]) for layer in layers)


def source(text, tmp_path, **names):
    """`Layer` from a file that holds `text`."""
    (file := tmp_path / "mine.py").write_text(text)
    vars(module := loaded("mine", file)).update(names)
    return module


OWN = """
import torch
def selective_scan_fn(u, delta, A, B, C{more}):
    h, ys = 0, []
    for t in range(u.shape[2]):
        h = {decay}(delta[..., t, None] * A) * h + (delta * u)[..., t, None] * B[:, None, :, t]
        ys.append((h * C[:, None, :, t]).sum(-1))
    return torch.stack(ys, 2)
def after(y):
    return y
class Layer(torch.nn.Module):
    def forward(self, x):
        {first}
        return after({function}(x, x.abs(), -torch.ones(12, 5), x[:, :5], x[:, 5:10]))
"""


def own(tmp_path, more="", decay="torch.exp", first="", function="selective_scan_fn"):
    return source(OWN.format(more=more, decay=decay, first=first, function=function), tmp_path)


def test_a_function_of_ones_own_and_a_later_patch(tmp_path):
    module, x = own(tmp_path), randn(2, 12, 7)
    ours, stock = pair(module.Layer, "state_space")
    assert_same(ours, stock, x)
    module.after = torch.tanh
    assert_same(ours, stock, x)
    assert ls.report(ours)[0].calls == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"decay": "torch.sigmoid"}, "gives other results than the published function"),
        ({"decay": "torch.cuda.exp"}, "cannot be tried on the CPU"),
        ({"more": ", rotary=None"}, "has the argument 'rotary'"),
        ({"function": "self.selective_scan_fn"}, "gets selective_scan_fn from an attribute"),
        ({"first": "global seen; seen = x"}, "assigns to a global"),
    ],
)
def test_what_it_does_not_understand_is_skipped(change, reason, tmp_path):
    layer = own(tmp_path, **change).Layer()
    (row,) = ls.plan(layer, "state_space")
    assert (row.kind, row.action) == ("ssm", "skip") and reason in row.reason
    with pytest.raises(ls.RuleError, match=reason):
        ls.swap_layers(layer, "zoh_ssm")


SECOND_SCANS = {
    "a partial": "def __init__(self): super().__init__(); self.second = partial(scan)",
    "a bound method": "def __init__(self): super().__init__(); self.second = self.first",
    "an object": "def __init__(self): super().__init__(); self.tools = Tools()\n"
    "    def second(self, x): return self.tools.run(x)",
    "a default": "def second(self, x, function=scan): return function(x)",
    "a dict": "def second(self, x): return TABLE['ours'](x)",
    "a class attribute": "second = partial(scan)",
    "a helper class": "def second(self, x): return Tools.run(x)",
    "its base": "def second(self, x): return Base.first(self, x)",
    "a property": "second = property(lambda self: scan)",
    "a cache": "def second(self, x): return cached()(x)",
    "getattr": "def second(self, x): return getattr(self, 'selective_scan_fn')(x)",
    "another method": "second = Base.forward\n    def step(self, x, function=scan): return function(x)",
    "its call": "def __call__(self, x): return scan(x)",
    "super": "def second(self, x): return super(Two, self).first(x)",
}
TWO_SCANS = """
from functools import cache, partial
cached = cache(lambda: scan)
def scan(x): return selective_scan_fn(x, x.abs(), -torch.ones(12, 5), x[:, :5], x[:, 5:10])
TABLE = dict(ours=scan)
class Tools:
    run = staticmethod(scan)
class Base(torch.nn.Module):
    def first(self, x): return scan(x)
    def forward(self, x): return self.first(x) + self.second(x)
class Two(Base):
    {}
"""


@pytest.mark.parametrize("way", SECOND_SCANS)
def test_a_second_scan_never_keeps_the_stock_maths(way, tmp_path):
    text = OWN.format(more="", decay="torch.exp", first="", function="after")
    layer = source(text + TWO_SCANS.format(SECOND_SCANS[way]), tmp_path).Two()
    silent = ls.ssm(lambda u, h, layer: (0 * u, h))
    if way == "super":
        assert not ls.swap_layers(layer, silent, backend="eager")(randn(2, 12, 3)).any()
    else:
        with pytest.raises(ls.RuleError, match="reaches selective_scan_fn through"):
            ls.swap_layers(layer, silent)


class Normed(Mixer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)

    def forward(self, x):
        x = self.norm(x).relu()
        return selective_scan_fn(x.mT, x.mT, self.A, *self.project(x).mT.chunk(2, 1)).mT + self.again(x)

    def again(self, x):
        return super().forward(x)


def test_a_layer_that_held_a_fold_before(zoh):
    stock = Normed()
    ours = ls.swap_layers(copy.deepcopy(stock), {"use": "stock_layer_norm", "fold": True}, backend="eager")
    assert ls.report(ours)[0].formula == "stock_layer_norm+relu"
    assert_same(ls.swap_layers(ours, "zoh_ssm", backend="eager"), stock)


class InHalves(Mixer):
    def part(self, u, a, into):
        return selective_scan_fn(u, u, a, into, into)

    def forward(self, x):
        halves = zip(x.mT.chunk(2, 1), self.A.chunk(2), strict=True)
        return [checkpoint(self.part, *half, x.mT[:, :5], use_reentrant=False) for half in halves]


def test_a_checkpoint_around_a_part_of_the_channels():
    scaled = ls.ssm(params={"gain": ls.Param(init=1.0)})(lambda u, h, layer: (layer.gain * u, h))
    with pytest.raises(ls.LayerSwapError, match="which part of 'gain'"):
        ls.swap_layers(InHalves().double(), scaled, backend="eager")(randn(2, 3, 12))


def test_a_path_around_the_formula(tmp_path):
    make, x = own(tmp_path, first="if not self.training: return x").Layer, randn(2, 12, 7)
    assert pair(make, "state_space")[0].eval()(x) is x
    with pytest.raises(ls.FormulaError, match="zoh_ssm did not run in Layer"):
        pair(make)[0].eval()(x)


def test_a_forward_that_a_tool_replaces():
    ours, stock = pair()
    ours.forward = Mixer.forward.__get__(stock)
    with pytest.raises(ls.FormulaError, match="did not run"):
        ours(randn(2, 7, 12))


class Checkpointed(Mixer):
    def forward(self, x, seq_idx=None):
        return checkpoint(self.scan, x.mT, self.A, *self.project(x).mT.chunk(2, 1), use_reentrant=False)


def test_a_checkpoint_around_the_scan_alone():
    with pytest.raises(ls.LayerSwapError, match="Checkpoint the whole layer"):
        pair(Checkpointed)[0](randn(2, 7, 12)).sum().backward()


def test_packed_sequences_that_the_scan_is_not_told_of():
    with pytest.raises(ls.LayerSwapError, match="was given seq_idx"):
        pair(Checkpointed, "state_space")[0](randn(2, 7, 12), seq_idx=torch.zeros(2, 7))


@ls.ssm(params={"gain": ls.Param(init=nn.init.normal_), "curve": ls.Param(2, init=[1.0, 0.5])})
def shaped(u, h, layer, *, leak=0.25, squash=False):
    h = (1 - leak) * torch.exp(layer.dt * layer.A) * h + layer.gain * layer.dt * u * layer.B
    y = (h * layer.C).sum()
    return layer.curve[0] * (y.tanh() if squash else y) + layer.curve[1], h


def by_hand(layer, x):
    h, ys, (into, out) = 0, [], layer.project(x).chunk(2, 2)
    for t, dt in enumerate(F.softplus(x)[..., None].unbind(1)):
        h = (1 - layer.leak) * (dt * layer.A).exp() * h + dt * (layer.gain * x[:, t])[..., None] * into[
            :, t, None
        ]
        ys.append(torch.einsum("bdn,bn->bd", h, out[:, t]))
    y = torch.stack(ys, 1)
    return layer.curve[:, 0] * (y.tanh() if layer.squash else y) + layer.curve[:, 1]


def with_gradients(run, layer, x):
    y = run(x)
    return y, *torch.autograd.grad(y.sin().sum(), [*layer.parameters()])


def test_parameters_and_options():
    layer, x = ls.swap_layers(Mixer().double(), shaped, strict=True), randn(2, 7, 12).double()
    assert layer.gain.shape == (12,) and layer.curve.shape == (12, 2)
    for layer.leak in (0.25, 0.5):
        assert_close(with_gradients(layer, layer, x), with_gradients(lambda x: by_hand(layer, x), layer, x))
    assert len({*layer._layerswap.binding._programs.values()}) == 1


@full
def test_second_derivatives_and_torch_func():
    layer, x = ls.swap_layers(Mixer().double(), shaped), randn(1, 3, 12).double().requires_grad_()
    assert torch.autograd.gradgradcheck(layer, x)
    assert_close(torch.func.jacrev(layer)(x), torch.func.jacrev(lambda x: by_hand(layer, x))(x))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def for_five_states(u, h, layer, *, scale=2.0):
    h = h * layer.A.sigmoid() + u * layer.B * torch.tensor([1.0, 2, 3, 4, 5]) / scale
    return (h * layer.C).sum() / len(h) ** 0.5, h


def spiking(u, h, layer):
    return Rounded.apply(h @ layer.C), h * layer.A.sigmoid() + layer.dt * layer.B


@pytest.mark.parametrize("function", [for_five_states, pytest.param(spiking, marks=full)])
def test_formulas_beyond_the_usual(function):
    stock, x = Mixer().double(), randn(2, 7, 12).double()
    layers = [ls.swap_layers(copy.deepcopy(stock), ls.ssm(function), backend=b) for b in ("cpp", "eager")]
    assert_close(*(with_gradients(layer, layer, x) for layer in layers))


def test_noise_runs_eagerly_and_is_not_shared():
    layer = ls.swap_layers(Mixer(), ls.ssm(lambda u, h, layer: (torch.rand_like(u), h)))
    with pytest.warns(ls.LayerSwapWarning, match="runs eagerly"):
        y = layer(randn(2, 3, 12))
    assert y.unique().numel() == y.numel()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda u, h, layer: (h, u), r"gives the shape \[N\] for its result"),
        (lambda u, h, layer: h, "must return its output and its new state"),
        (lambda u, h, layer: (u * layer.dtt, h), "Did you mean 'dt'"),
        (lambda u, h, layer: (u if u > 0 else -u, h), "branches on the values"),
    ],
)
def test_a_wrong_formula_is_refused_at_the_swap(function, message):
    with pytest.raises(ls.FormulaError, match=message):
        ls.swap_layers(Mixer(), ls.ssm(function))


def test_a_changed_formula_cannot_leave_its_maths_to_a_kernel():
    with pytest.raises(ls.RuleError, match="would run the stock maths"):
        ls.swap_layers(Mixer(), [{"use": "zoh_ssm", "keep_cuda_kernel": True}])


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=full)])
def test_like_layers_share_a_graph_but_not_their_tensors(dynamic):
    graphs, x = [], randn(2, 7, 12).double()
    layers = ls.swap_layers(nn.ModuleList([Mixer(), Mixer()]).double(), shaped)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in layers:
        compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=dynamic)
        assert_close(
            with_gradients(compiled, layer, x), with_gradients(lambda x, own=layer: by_hand(own, x), layer, x)
        )
    assert len(graphs) == 1 and [row.calls for row in ls.report(layers)] == [1, 1]


class Broken(Mixer):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.parametrize("make", [Broken, pytest.param(Mixer, marks=full)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_stock_layer_and_a_compiled_swapped_one(make, in_place, monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", packages.mamba_ssm)  # torch 2.11 imports it at a break
    (ours, stock), x = pair(make), randn(2, 2, 12)
    for layer, expected in [(one, one(x)) for one in (stock, ours, stock)]:
        compiled = (
            layer.compile(backend="eager") or layer if in_place else torch.compile(layer, backend="eager")
        )
        assert_close(compiled(x), expected)


def test_a_compiled_checkpoint_is_one_graph(zoh):
    (ours, stock), x = pair(), randn(2, 7, 12)
    run = torch.compile(
        lambda x: checkpoint(ours, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    assert_close(with_gradients(run, ours, x), with_gradients(stock, stock, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=full)])
def test_an_exported_program(strict, zoh):
    (ours, stock), sizes = pair(), ({0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")},)
    program = torch.export.export(ours, (randn(3, 9, 12),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    assert_same(without_source(torch.export.load(file)), stock)


def test_verify_bench_and_show(capsys):
    (ours, stock), x = pair(), randn(2, 7, 12)
    (row,) = ls.verify(ours, x)
    assert row.status == "ok"
    assert row.from_stock == pytest.approx(((ours(x) - stock(x)).norm() / stock(x).norm()).item(), rel=1e-3)
    assert [row.part for row in ls.bench(stock, "zoh_ssm", x, seconds=0).rows] == ["ssm", "total"]
    ls.show("comba")
    assert "feedback" in capsys.readouterr().out
