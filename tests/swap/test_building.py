import copy
import gc
import inspect
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import layerswap as ls
from tests.layers.twins import assert_same_step, randn, shaken

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


@ls.batch_norm(params={"shift": ls.Param(init=1.0)})
def flagged(x, layer, *, negate=False, gain=1.0):
    mean, var = (x.mean(), x.var(correction=0)) if layer.training else (layer.running_mean, layer.running_var)
    layer.track(running_mean=mean, running_var=var)
    y = (x - mean) * torch.rsqrt(var + layer.eps) * layer.weight + layer.bias
    return (-y if negate else y) * gain + layer.shift


Norm = ls.layer_class(nn.BatchNorm1d, flagged, backend="eager")


class Rectified(Norm):
    def __init__(self, width):
        super().__init__(width, negate=True)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


def normed(x):
    return F.batch_norm(x, None, None, training=True)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("stock", "formula", "args", "kwargs", "options", "shape"),
    [
        (nn.BatchNorm2d, "l1_norm", (3,), {"momentum": None}, {"scale": 2.0}, (4, 3, 2, 2)),
        (nn.SyncBatchNorm, "evonorm_b0", (3, 1e-3), {}, {}, (4, 3, 2)),
        (nn.Conv1d, "central_difference", (3, 6, 3), {"groups": 3}, {"theta": 0.2}, (2, 3, 5)),
        (nn.LSTM, "peephole", (3, 4, 2), {"bidirectional": True}, {}, (2, 2, 3)),
        (nn.LSTMCell, "choice_lstm", (3, 4), {"bias": False}, {"straight_through": True}, (2, 3)),
    ],
)
def test_a_built_layer_equals_a_swapped_one(stock, formula, args, kwargs, options, shape):
    cls = ls.layer_class(stock, formula, backend="eager")
    torch.manual_seed(0)
    layer = cls(*args, **kwargs, **options, dtype=torch.float64)
    torch.manual_seed(0)
    twin = stock(*args, **kwargs, dtype=torch.float64)
    ls.swap_layers(twin, {"use": formula, "with": options}, backend="eager")
    assert type(layer) is cls and isinstance(layer, stock) and stock.__name__ in cls.__name__
    assert list(layer.state_dict()) == list(twin.state_dict())
    assert {name: getattr(layer, name) for name in options} == options
    assert_same_step(layer, twin, randn(*shape))
    assert [(row.formula, row.calls) for row in ls.report(layer)] == [(formula, ls.report(twin)[0].calls)]
    for each in (copy.deepcopy(layer), reloaded(layer)):
        assert type(each) is cls and dict(each.options) == dict(layer.options)
        assert_same_step(each, copy.deepcopy(twin), randn(*shape))
    assert type(ls.restore(layer)) is stock
    assert list(layer.state_dict()) == list(stock(*args, **kwargs).state_dict())


def test_the_signature_is_the_stock_one_with_the_options():
    names = list(inspect.signature(Norm).parameters)
    assert names == [*inspect.signature(nn.BatchNorm1d).parameters, "negate", "gain"]
    lstm = inspect.signature(ls.layer_class(nn.LSTM, "zoneout")).parameters
    assert list(lstm)[:3] == ["input_size", "hidden_size", "num_layers"]
    assert (lstm["p_c"].default, lstm["p_c"].kind) == (0.5, inspect.Parameter.KEYWORD_ONLY)


def test_options_are_attributes_of_each_layer():
    x, layer, other = torch.randn(5, 3), Norm(3, negate=True), Norm(3)
    assert_close(layer(x), 1 - normed(x))
    layer.gain *= 3
    layer.options["negate"] = False
    assert (layer.negate, layer.options["gain"], other.gain) == (False, 3.0, 1.0)
    assert_close(layer(x), 1 + 3 * normed(x))
    assert layer._layerswap.binding.source is other._layerswap.binding.source


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Norm(3, negte=True), TypeError, "Did you mean 'negate'"),
        (lambda: Norm(3, negate=1), ls.FormulaError, "takes bool"),
        (lambda: ls.layer_class(nn.BatchNorm1d(3), flagged), ls.RuleError, "not an instance"),
        (lambda: ls.layer_class(nn.LSTM, flagged), ls.RuleError, "does not fit LSTM"),
        (lambda: ls.layer_class(nn.LazyBatchNorm1d, flagged), ls.RuleError, "LazyBatchNorm1d"),
        (lambda: ls.layer_class(nn.LazyConv1d, "funnel"), ls.RuleError, "is lazy"),
        (lambda: ls.layer_class(Norm, flagged), ls.RuleError, "has a formula already"),
        (lambda: ls.layer_class(nn.BatchNorm1d, flagged.fn), ls.FormulaError, "decorate it"),
        (lambda: ls.layer_class(nn.BatchNorm1d, "l1norm"), ls.FormulaError, "Did you mean 'l1_norm'"),
        (lambda: ls.layer_class(nn.BatchNorm1d, flagged, backend="gpu"), ls.BackendError, "unknown"),
        (lambda: ls.layer_class(nn.Conv2d, "funnel")(4, 4, 3), ls.RuleError, "groups=in_channels"),
        (
            lambda: ls.layer_class(nn.BatchNorm1d, ls.batch_norm(lambda x, layer, *, eps=0.1: x + eps)),
            ls.FormulaError,
            "rename that option",
        ),
        (lambda: type("Hiding", (Norm,), {"gain": 2.0})(3), ls.RuleError, "hides that option"),
        (lambda: type("ByHand", (Norm,), {"forward": lambda self, x: x})(3), ls.RuleError, "goes around"),
    ],
)
def test_bad_input_is_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_a_subclass_is_copied_traced_swapped_and_restored():
    x, model = torch.randn(5, 3), nn.Sequential(Rectified(3))
    for each in (model, copy.deepcopy(model), torch.fx.symbolic_trace(model)):
        assert_close(each(x), (1 - normed(x)).relu())
    with pytest.warns(ls.LayerSwapWarning, match="drops shift"):
        ls.swap_layers(model, "mean_only_norm", backend="eager")
    assert_close(model(x), (x - x.mean(0)).relu())
    for each in (ls.restore(model), copy.deepcopy(model), ls.restore(nn.Sequential(Rectified(3)))):
        assert isinstance(each[0], Rectified) and not ls.report(each)
        assert list(each[0].state_dict()) == list(nn.BatchNorm1d(3).state_dict())
        assert_close(each(x), normed(x).relu())
    assert_close(type(model[0])(3)(x), (1 - normed(x)).relu())


def test_a_subclass_that_calls_the_stock_function_gets_the_formula():
    class Functional(Norm):
        def forward(self, x):
            return F.batch_norm(x, None, None, self.weight, self.bias, True).tanh()

    x, layer = torch.randn(5, 3), Functional(3, gain=2.0)
    assert_close(layer(x), (2 * normed(x) + 1).tanh())
    assert_close(ls.restore(layer)(x), normed(x).tanh())


def test_a_parametrised_layer_is_restored():
    layer = ls.layer_class(nn.Conv1d, "funnel", backend="eager")(2, 2, 1, groups=2)
    x, layer = torch.randn(3, 2, 4), ls.restore(parametrizations.weight_norm(layer))
    assert_close(layer(x), F.conv1d(x, layer.weight, layer.bias, groups=2))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Conv1d


def test_the_meta_device():
    with torch.device("meta"):
        layers = [Norm(3), Norm(3, affine=False, track_running_stats=False)]
    layers.append(Norm(3, affine=False, track_running_stats=False, device="meta", dtype=torch.float64))
    assert all(layer.shift.is_meta for layer in layers) and layers[2].shift.dtype == torch.float64
    assert layers[0](torch.empty(5, 3, device="meta")).shape == (5, 3)
    layers[0].to_empty(device="cpu").reset_parameters()
    assert_close(layers[0](x := torch.randn(5, 3)), normed(x) + 1)


def test_a_compiled_layer_follows_its_attributes():
    layer, x = ls.layer_class(nn.BatchNorm1d, "l1_norm")(3), torch.randn(5, 3)
    compiled = torch.compile(lambda x: layer(x) * layer.scale, fullgraph=True, backend="aot_eager")
    centred = x - x.mean(0)
    for layer.scale in (1.0, 2.0):
        assert_close(compiled(x), centred / centred.abs().mean(0), atol=1e-3, rtol=1e-3)


def test_a_class_of_a_local_formula_pickles_and_is_freed():
    cls = ls.layer_class(nn.BatchNorm1d, ls.batch_norm(lambda x, layer: x * 2), backend="eager")
    other = ls.layer_class(nn.BatchNorm1d, ls.batch_norm(lambda x, layer: x * 3))
    assert pickle.loads(pickle.dumps(cls)) is cls and other.__name__ != cls.__name__
    alive = weakref.ref(other)
    del other
    gc.collect()
    assert alive() is None


def torchvision_resnet(**kwargs):
    models = pytest.importorskip("torchvision.models")
    return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3, **kwargs)


def timm_model(name, **kwargs):
    return pytest.importorskip("timm").create_model(name, num_classes=3, **kwargs)


@pytest.mark.parametrize(
    "build",
    [torchvision_resnet, partial(timm_model, "test_resnet"), partial(timm_model, "test_efficientnet")],
)
def test_as_norm_layer(build):
    cls = ls.layer_class(nn.BatchNorm2d, flagged, backend="eager")
    model = shaken(build(norm_layer=partial(cls, gain=0.5))).eval()
    # The stock model, with weights that imitate the formula.
    stock, state = build().eval(), copy.deepcopy(model.state_dict())
    norms = [name for name, module in stock.named_modules() if isinstance(module, nn.BatchNorm2d)]
    for name in norms:
        state[f"{name}.weight"] *= 0.5
        state[f"{name}.bias"] = state[f"{name}.bias"] * 0.5 + state.pop(f"{name}.shift")
        del state[f"{name}.formula_flagged"]
    stock.load_state_dict(dict(state))
    x = randn(2, 3, 32, 32)
    assert_close(reloaded(model).double()(x), stock.double()(x), rtol=1e-4, atol=0)
    assert [row.name for row in ls.report(model)] == norms
