"""Code that calls the stock functions itself."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.swap.models import (
    Functional,
    Mixer,
    NormAct,
    convolve,
    doubled_conv,
    image,
    names,
    shifted_norm,
    swap,
    twins,
)


def subclass(backend="eager", **kwargs):
    x = image()
    expected = (F.batch_norm(x, None, None, training=True) + 1).tanh()
    return swap(NormAct(4, **kwargs), shifted_norm, backend), x, expected


def parent(backend="eager"):
    model, stock = twins(Mixer())
    x = image(2, 4, 5)
    return swap(model, doubled_conv, backend), x, 2 * stock(x)


def sites(backend="eager"):
    model, stock = twins(Functional().eval())
    x = image()
    return swap(model, [doubled_conv, shifted_norm], backend), x, 2 * stock(x) + 1


def traced(model):
    return fx.symbolic_trace(nn.Sequential(model))


USES = {
    "itself": lambda model, x: model,
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", [subclass, parent, sites])
def test_the_code_keeps_its_behaviour_and_gets_the_formula(case, use):
    model, x, expected = case()
    assert_close(USES[use](model, x)(x), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("case", [subclass, parent, sites])
@pytest.mark.sample(2)
def test_compiled_code_gets_the_formula_forward_and_backward(case):
    model, x, expected = case(backend="cpp")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = [run(x.requires_grad_()) for run in (compiled, model)]
    assert_close(results[0], expected, atol=1e-4, rtol=1e-5)
    assert_close(*(torch.autograd.grad(y.square().sum(), [x, *model.parameters()]) for y in results))
    assert {(row.backend, row.calls) for row in ls.report(model)} == {("cpp", 2)}


class Cast(Mixer):
    def forward(self, x):
        return F.conv1d(x, self.conv.weight.to(x).flip(-1), groups=4)


def cast():
    (model, stock), x = twins(Cast()), image(2, 4, 5)
    return swap(model, doubled_conv), x, 2 * stock(x)


@pytest.mark.parametrize("case", [subclass, sites, cast])
def test_symbolic_trace_keeps_the_formula(case):
    model, x, expected = case()
    assert_close(traced(model)(x), expected, atol=1e-4, rtol=1e-5)


def test_a_subclass_without_any_tensors_gets_the_formula():
    model, x, expected = subclass(affine=False, track_running_stats=False)
    assert_close(model(x), expected)


def test_each_site_has_a_row_and_restore_removes_it():
    model, stock = twins(nn.Sequential(Functional()))
    swap(model, "stock")
    x = image()
    assert_close(model(x), stock(x))
    assert_close(model.state_dict(), stock.state_dict())
    swap(model, shifted_norm)(x)
    assert [(row.name, row.formula, row.calls) for row in ls.report(model)] == [
        ("0.conv2d_call", "stock_depthwise_conv", 2),
        ("0.batch_norm_call", "shifted_norm", 1),
    ]
    ls.load_stock_state(model, stock.state_dict())
    ls.restore(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert_close(model(x), stock(x))


def test_rules_test_a_sites_attributes_and_added_tensors_take_its_dtype():
    model = nn.Sequential(Functional()).double()
    rules = [{"match": {"kernel_size": 3, "name": "0"}, "use": doubled_conv}, shifted_norm]
    assert len(ls.report(swap(model, rules))) == 2
    assert model[0].batch_norm_call.shift.dtype == torch.float64


class Outer(Mixer):
    def __init__(self):
        super().__init__()
        self.inner, self.kept = Mixer(), Mixer()

    def forward(self, x):
        return self.kept(self.inner(self.conv(super().forward(x))))


def test_nested_code_applies_the_formula_once_and_only_where_asked():
    model, stock = twins(Outer())
    swap(model, [{"match": {"name": "kept.*"}, "use": "keep"}, doubled_conv])
    x = image(2, 4, 7)
    assert_close(model(x), stock.kept(2 * stock.inner(2 * stock.conv(2 * Mixer.forward(stock, x)))))


def test_a_parent_that_uses_a_computed_weight_gets_the_formula():
    model, stock = twins(Mixer())
    parametrizations.weight_norm(model.conv)
    x = image(2, 4, 5)
    assert_close(swap(model, doubled_conv)(x), 2 * stock(x))


def test_weight_standardisation_keeps_the_stock_norm():
    layers = pytest.importorskip("timm.layers")
    convs = layers.StdConv2d(4, 4, 3, groups=4), layers.ScaledStdConv2d(4, 4, 3)
    model, stock = twins(nn.Sequential(*convs, nn.BatchNorm2d(4).eval()))
    rules = [doubled_conv, shifted_norm]
    assert names(ls.plan(model, rules), action="skip") == ["0.batch_norm_call", "1.batch_norm_call"]
    x = image()
    assert_close(swap(model, rules)(x), stock[1:](2 * stock[0](x)) + 1)


def test_padding_done_before_the_call_is_kept():
    layers = pytest.importorskip("timm.layers")
    model, stock = twins(layers.Conv2dSame(4, 4, 3, stride=2, groups=4))
    x = image()
    assert_close(swap(model, doubled_conv)(x), 2 * stock(x))
    with pytest.raises(ls.RuleError, match="pad_value=-inf of dilation would not fill"):
        swap(model, "dilation")
    assert_close(model(x), 2 * stock(x))


class Checkpointed(Mixer):
    def __init__(self, reentrant, method):
        super().__init__()
        self.reentrant, self.method = reentrant, method

    def mix(self, x):
        return convolve(x, self.conv.weight.squeeze(1), self.conv.bias).sin()

    def forward(self, x):
        if self.method:
            return checkpoint(self.mix, x, use_reentrant=self.reentrant)
        return checkpoint(convolve, x, self.conv.weight[:, 0], self.conv.bias, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_runs_the_formula_or_is_refused(reentrant):
    x = image(2, 4, 5).requires_grad_()
    model, stock = twins(Checkpointed(reentrant, method=True))
    swap(model, doubled_conv)(x).sum().backward()
    (2 * Mixer.forward(stock, x)).sin().sum().backward()
    assert_close(model.conv.weight.grad, stock.conv.weight.grad)

    model = swap(Checkpointed(reentrant, method=False), doubled_conv)
    with pytest.raises(ls.LayerSwapError, match="inside a checkpoint"):
        model(x)


def test_mamba_gets_the_formula_in_a_whole_pass_and_in_cached_steps():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=16, hidden_size=8, state_size=2, num_hidden_layers=1)
    model, stock = twins(transformers.MambaModel(config).eval())
    swap(model, doubled_conv)
    tokens = torch.randint(16, (2, 5))

    def run(model):
        first = model(tokens, use_cache=True)
        cache = next(value for key, value in first.items() if "cache" in key or "past" in key)
        return first[0], model(tokens[:, :1], cache_params=cache, use_cache=True)[0]

    with torch.no_grad():
        for parameter in stock.layers[0].mixer.conv1d.parameters():
            parameter.mul_(2)
        assert_close(run(model), run(stock))
    assert [(row.name, row.calls) for row in ls.report(model)] == [("layers.0.mixer.conv1d", 2)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_is_refused_since_it_would_bring_back_the_stock_maths():
    with pytest.raises(ls.LayerSwapError, match="script"):
        torch.jit.script(nn.Sequential(subclass()[0]))


class Masked(nn.Conv1d):
    def forward(self, x, mask=None):
        return F.conv1d(x, self.weight if mask is None else self.weight * mask, self.bias, groups=4)


class Unscaled(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True) if self.training else super().forward(x)


def test_a_subclass_gets_the_formula_whatever_tensors_it_passes():
    (model, stock), x, mask = twins(Masked(4, 4, 3, groups=4)), image(2, 4, 5), torch.rand(3)
    assert_close(swap(model, doubled_conv)(x, mask), 2 * stock(x, mask))
    (model, stock), x = twins(Unscaled(4)), image()
    assert_close(swap(model, shifted_norm)(x), stock(x) + 1)


@pytest.mark.filterwarnings("ignore::layerswap.errors.LayerSwapWarning")
def test_a_formulas_own_call_of_the_stock_function_is_left_alone():
    @ls.batch_norm
    def by_function(x, layer):
        return F.batch_norm(x[:, None], None, None, training=True)[:, 0] + 1

    x = image()
    assert_close(swap(Unscaled(4), by_function).eval()(x), Unscaled(4)(x) + 1)


class Aliased(Mixer):
    def forward(self, x):
        (conv,) = self.children()
        return convolve(x[: len(x)], conv.weight[:, 0], conv.bias)


def test_a_child_under_a_local_name_gets_the_formula():
    (model, stock), x = twins(Aliased()), image(2, 4, 5)
    assert_close(swap(model, doubled_conv)(x), 2 * stock(x))


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps, self.grouped = nn.Parameter(torch.randn(4, 1, 3)), nn.Parameter(torch.randn(4, 2, 1))
        self.register_buffer("window", torch.randn(2, 4, 3))

    def forward(self, x):
        self.window[..., -1].copy_(x)
        y = F.conv1d(self.window, self.taps.to(x.dtype), groups=4)
        return F.conv1d(y, self.grouped.to(x.dtype), groups=2)


def test_a_buffer_that_holds_the_input_is_an_activation():
    (model, stock), x = twins(Stream()), image(2, 4)
    assert_close(swap(model, doubled_conv)(x), 2 * stock(x))
    assert [row.calls for row in ls.report(model)] == [1]


def test_a_site_follows_its_weight_through_a_parametrization():
    (model, stock), x = twins(Functional().eval()), image()
    parametrizations.weight_norm(swap(model, doubled_conv), "taps")
    assert_close(model(x), 2 * stock(x))

    model = swap(parametrizations.weight_norm(copy.deepcopy(stock), "taps"), doubled_conv)
    assert_close(model(x), 2 * stock(x))
    assert_close(parametrize.remove_parametrizations(model, "taps")(x), 2 * stock(x))


@ls.layer_norm
def doubled_norm(x, layer):
    return 2 * ((x - x.mean()) * torch.rsqrt(x.var(correction=0) + layer.eps) * layer.weight + layer.bias)


class FromNothing(nn.Module):
    """Its norms' input does not come from its own."""

    def __init__(self, start):
        super().__init__()
        self.start, self.linear, self.norm = start, nn.Linear(4, 4), nn.LayerNorm(4)
        self.queries = nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        h = self.start(self, x)
        return F.layer_norm(h, (4,), self.norm.weight, self.norm.bias) + F.layer_norm(
            self.linear(torch.ones(3, 4)), (4,)
        )


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(
    "start",
    [
        lambda self, x: self.linear(x.new_zeros(3, 4)),
        lambda self, x: self.linear(self.linear(torch.eye(3, 4)).tanh()),
        lambda self, x: self.queries.expand(3, 4),
    ],
)
def test_a_zero_state_and_learned_queries_are_not_weights(start, has_example):
    (model, stock), x = twins(FromNothing(start)), torch.randn(3, 4)
    swap(model, doubled_norm, strict=True, example_inputs=x if has_example else None)
    assert_close(model(x), 2 * stock(x))


def test_an_exported_norm_of_learned_queries_is_swapped():
    class Queries(FromNothing):
        def forward(self, x):
            return x * self.norm(self.queries)

    stock, x = Queries(None), torch.randn(3, 4)
    graph = torch.export.export(copy.deepcopy(stock), (x,)).module()
    assert_close(swap(graph, doubled_norm)(x), 2 * stock(x))


class Holding(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.call = partial(F.layer_norm, normalized_shape=(4,), weight=self.norm.weight, bias=self.norm.bias)

    def forward(self, x):
        return self.call(x)


def test_a_call_that_an_attribute_holds():
    x = torch.randn(3, 4)
    assert_close(swap(Holding(), doubled_norm, strict=True)(x), 2 * F.layer_norm(x, (4,)))
