"""Code that takes a layer's weights and goes around its formula, and the names that torch.fx gives calls."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.swap.models import Functional, NormAct, doubled_conv, image, shifted_norm, swap, twins

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


class Parent(nn.Module):
    way = "function"

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1, groups=4, bias=False)
        self.cached = self.conv.weight.detach().clone()

    def forward(self, x):
        if self.way == "an extension":
            return torch.compiler.disable(torch.mul)(x, self.conv.weight.sum())
        if self.way == "by hand":
            return x * self.conv.weight.sum()
        if self.way == "layer":
            return self.conv(x) + self.conv.weight.sum()
        if self.way == "layer, then a mix":
            return F.conv1d(self.conv(x), self.conv.weight * x.mean(), padding=1, groups=4)
        if self.way == "layer, then a filter":
            return F.conv1d(y := self.conv(x), y[0, :, None, :3], padding=1, groups=4)
        if self.way == "nothing":
            return x.to(self.conv.weight.dtype)
        return F.conv1d(x, self.cached if self.way == "cached" else self.conv.weight, padding=1, groups=4)


def compiled(model, x, **how):
    torch.compiler.reset()
    return torch.compile(nn.Sequential(model), backend="eager", **how)(x)


RUNS = {
    "eager": lambda model, x: model(x),
    "compiled": compiled,
    "exported": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "traced": lambda model, x: fx.symbolic_trace(nn.Sequential(model))(x),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("way", ["by hand", "an extension", "cached", "layer, then a mix"])
@pytest.mark.sample(3)
def test_a_way_around_changed_maths_is_an_error(way, run):
    model = swap(Parent(), doubled_conv)
    model.way = way
    with pytest.raises(ls.FormulaError, match="doubled_conv did not run for conv in Parent"):
        RUNS[run](model, image(2, 4, 5))


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("way", ["function", "layer", "layer, then a filter", "nothing"])
@pytest.mark.sample(5)
def test_other_uses_of_the_weights_and_other_convolutions_are_not(way, run):
    (model, stock), x = twins(Parent()), image(2, 4, 5)
    swap(model, doubled_conv).way = stock.way = way
    stock.conv.weight.data *= 2
    expected = stock(x) - (model.conv.weight.sum() if way == "layer" else 0)
    assert_close(compiled(model, x, fullgraph=True) if run == "compiled" else RUNS[run](model, x), expected)


@pytest.mark.full
def test_nor_is_a_layer_that_runs_in_a_graph_break():
    largest = ls.depthwise_conv(lambda x, layer: (x * layer.weight).sort().values[-1])
    with pytest.warns(ls.LayerSwapWarning, match="runs eagerly"):
        model, x = ls.swap_layers(Parent(), largest), image(2, 4, 5)
    model.way, weight = "layer", model.conv.weight
    run = torch.compile(model, backend="eager")
    for _ in range(3):
        assert_close(run(x), (F.pad(x, (1, 1)).unfold(2, 3, 1) * weight).amax(3) + weight.sum())


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.full
def test_a_parametrised_weight_gets_the_formula_or_an_error(run):
    (model, stock), x = twins(Parent()), image(2, 4, 5)
    parametrizations.weight_norm(swap(model, doubled_conv).conv)
    try:
        assert_close(RUNS[run](model, x), 2 * stock(x))
    except ls.FormulaError:
        assert run != "eager"


class Breaking(Parent):
    def forward(self, x):
        def convolve(x, weight):
            torch._dynamo.graph_break()
            return F.conv1d(x, weight, padding=1, groups=4)

        return (partial(checkpoint, convolve, use_reentrant=False) if self.way else convolve)(
            x, self.conv.weight
        )


def test_after_a_graph_break_only_a_checkpoint_within_the_forward_is_refused():
    (model, stock), x = twins(Breaking()), image(2, 4, 5)
    swap(model, doubled_conv)
    with pytest.raises(ls.LayerSwapError, match="inside a checkpoint"):
        compiled(model, x)
    model.way = None
    y = checkpoint(torch.compile(model, backend="eager"), x, use_reentrant=False)
    grads = [torch.autograd.grad(z.sum(), m.conv.weight) for z, m in ((y, model), (2 * stock(x), stock))]
    assert_close(*grads)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = NormAct(4), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return F.batch_norm(self.inner(x) + self.inner.weight.sum(), None, None, self.scale, training=True)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.sample(3)
def test_nor_is_a_layer_that_intercepts_its_own_call(run):
    model, x = swap(Outer(), shifted_norm), image()
    inner = (F.batch_norm(x, None, None, training=True) + 1).tanh()
    assert_close(
        RUNS[run](model, x), F.batch_norm(inner, None, None, training=True) + 1, atol=1e-4, rtol=1e-5
    )


@pytest.mark.parametrize("run", ["eager", pytest.param("compiled", marks=pytest.mark.full)])
def test_nor_is_a_layer_that_gets_an_empty_batch(run):
    class Selecting(Parent):
        def forward(self, x):
            return self.conv(x[:0]).sum() + F.conv1d(x, self.other.weight, groups=4)

    model, x = Selecting(), image(2, 4, 5)
    model.other = nn.Conv1d(4, 4, 3, groups=4)
    assert_close(RUNS[run](swap(model, doubled_conv), x), 2 * F.conv1d(x, model.other.weight, groups=4))


def test_with_the_stock_maths_it_is_only_a_warning_unless_strict():
    (model, stock), x = twins(Parent()), image(2, 4, 5)
    strict = swap(copy.deepcopy(stock), "stock", strict=True)
    swap(model, "stock").way = stock.way = strict.way = "cached"
    with pytest.warns(ls.LayerSwapWarning, match="did not run"):
        assert_close(model(x), stock(x))
    with pytest.raises(ls.FormulaError, match="did not run"):
        strict(x)


class ByHandOnImages(nn.BatchNorm2d):
    def forward(self, x):
        return x * self.weight[:, None, None] if x.shape[-1] > 1 else super().forward(x)


class Aliased(nn.Sequential):
    def forward(self, x):
        (conv,) = self.children()
        return x * conv.weight.sum() if x.shape[-1] > 1 else conv(x)


@pytest.mark.parametrize("model", [ByHandOnImages(4), Aliased(nn.Conv2d(4, 4, 1, groups=4))])
def test_a_branch_that_does_the_maths_by_hand(model):
    swap(model, [{"use": formula, "optional": True} for formula in (shifted_norm, doubled_conv)])
    assert model(image(3, 4, 2, 1)).shape == (3, 4, 2, 1)
    with pytest.raises(ls.FormulaError, match="did not run"):
        model(image())


def delegating(stock, *args, **kwargs):
    class Delegating(stock):
        def forward(self, x):
            return super().forward(x).sin()

    return Delegating(*args, **kwargs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: NormAct(4),
        lambda: delegating(nn.LayerNorm, 6),
        lambda: delegating(nn.RMSNorm, 6),
        lambda: delegating(nn.Conv2d, 4, 4, 3, groups=4),
        lambda: pytest.importorskip("timm.layers").BatchNormAct2d(4),
        lambda: pytest.importorskip("timm.layers").LayerNorm2d(4),
        Functional,
    ],
)
@pytest.mark.sample(2)
def test_a_feature_extractor_finds_the_same_nodes(make):
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    (model, stock), x = twins(nn.Sequential(make(), make()).eval()), image()
    swap(model, "stock_all")
    names = extraction.get_graph_node_names(stock)
    assert extraction.get_graph_node_names(model) == names
    wanted = [name for name in names[1] if name.endswith(("_norm", "conv2d"))]
    found, expected = (extraction.create_feature_extractor(one, wanted).eval()(x) for one in (model, stock))
    assert_close(found, expected)
    assert all(row.calls for row in ls.report(model))
