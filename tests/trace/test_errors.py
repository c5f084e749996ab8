"""Errors come at swap time, name the user's own line, and leave the model as it was."""

import inspect
import re
import warnings

import pytest
import torch
from torch import nn

import layerswap as ls
from tests.trace.interpreted import define

OUTSIDE = torch.ones(())
LAYERS = {
    "batch_norm": lambda: nn.BatchNorm1d(3),
    "lstm": lambda: nn.LSTM(2, 3),
    "depthwise_conv": lambda: nn.Conv1d(2, 2, 3, groups=2),
}


def marked(thing):
    """A pattern for the file and line that `# here` marks in the source of `thing`."""
    lines, first = inspect.getsourcelines(getattr(thing, "fn", thing))
    return re.escape(f"{__file__}:{first + next(at for at, line in enumerate(lines) if '# here' in line)}: ")


def refused(model, rules, error, pattern, **how):
    kind, keys = type(model), list(model.state_dict())
    with pytest.raises(error, match=pattern) as caught:
        ls.swap_layers(model, rules, **how)
    assert isinstance(caught.value, ls.LayerSwapError)
    assert (type(model), list(model.state_dict())) == (kind, keys)


@ls.batch_norm(params={"a": ls.Param()})  # here
def wrong_shape(x, layer):
    return x.mean(1)


def flipped_if_negative(x):
    return -x if x.sum() < 0 else x  # here


@ls.batch_norm
def branches_in_eval(x, layer):
    return x if layer.training else flipped_if_negative(x)


@ls.batch_norm
def captures(x, layer):
    x = x + 1
    return x * OUTSIDE  # here


@ls.batch_norm
def misspells(x, layer):
    x = x + 1
    return x * layer.wieght  # here


@ls.batch_norm
def mismatches(x, layer):
    x = x - x.mean(1)  # here
    return x + 1


@ls.batch_norm
def median_norm(x, layer):
    centre = x.median()  # here
    return x - centre


def test_a_bad_rule():
    refused(nn.BatchNorm1d(3), {"use": "l1_nrom"}, ls.RuleError, "l1_norm")


def test_a_layer_that_cannot_be_swapped():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.LazyBatchNorm1d())
    with pytest.raises(ls.RuleError, match="use: keep"):
        ls.swap_layers(model, "l1_norm")
    assert type(model[0]) is nn.BatchNorm1d


@pytest.mark.parametrize(
    ("formula", "culprit", "message"),
    [
        (wrong_shape, wrong_shape, r"gives the shape \[N\] .* the shape \[N, S\]"),
        (branches_in_eval, flipped_if_negative, "branches on the values of a tensor; use torch.where"),
        (captures, captures, "uses a tensor from outside.*params="),
        (misspells, misspells, "Did you mean 'weight'"),
        (mismatches, mismatches, "RuntimeError"),
    ],
)
def test_a_wrong_formula(formula, culprit, message):
    refused(nn.BatchNorm1d(3), formula, ls.FormulaError, f"{marked(culprit)}.*{message}")


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * OUTSIDE


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("batch_norm", "None", "gives NoneType"),
        ("batch_norm", "x -= x.mean(); x", "changes x in place"),
        ("batch_norm", "layer.weight.data.clamp_(-1, 1); x", "changes weight in place"),
        ("batch_norm", "layer.running_mean.add_(1); x", "use layer.track"),
        ("batch_norm", "layer.running_mean = x.mean(); x", "through layer.track"),
        ("batch_norm", "layer.track(spread=x.mean()); x", "declare it in buffers="),
        ("batch_norm", "layer.track(running_mean=x.mean(1)); x", "'running_mean', which must be one number"),
        ("batch_norm", "Leaky.apply(x)", "backward of formula uses a tensor from outside"),
        ("lstm", "h", r"must return the new state \(h, c\)"),
        ("lstm", "h, gates", r"\[4, H\] for 'c'"),
        ("lstm", "layer.output(gates); h, c", r"\[4, H\] for its result"),
        ("lstm", "i, f, g = gates; h, c", "too many values"),
        ("depthwise_conv", "x * layer.weight", "must be one number"),
        ("depthwise_conv", "x[4]", "IndexError"),
    ],
)
def test_more_wrong_formulas(kind, body, message):
    formula = define(kind, body, names={"Leaky": Leaky})
    refused(LAYERS[kind](), formula, ls.FormulaError, rf"<formula>:\d: .*{message}")


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("batch_norm", "x - x.mean([0, 2, 3])", r"sees one channel.*: x is \[N, S\]\.$"),
        ("batch_norm", "x * layer.weight.view(1, -1, 1, 1)", r"x is \[N, S\], layer.weight is one number"),
        (
            "lstm",
            "i, f, g, o = gates.chunk(4, 1); o * f, c",
            r"chunk cuts the axis H.*is \[4, H\].*ls.unroll",
        ),
        ("lstm", "torch.cat([h, c], 1), c", r"no batch axis.*state is \(\[H\], \[H\]\).*ls.unroll"),
        ("lstm", "linear(h), c", "tensor from outside.*ls.unroll"),
        ("depthwise_conv", "x[:, :, 1]", r"x is \[3\]\.$"),
    ],
)
def test_batched_code_is_told_what_a_formula_sees(kind, body, message):
    formula = define(kind, body, names={"linear": nn.Linear(3, 3)})
    refused(LAYERS[kind](), formula, ls.FormulaError, rf"(?s)^(?!.*(//|\bs\d)).*{message}")


def test_a_formula_that_runs_eagerly_is_told_so_too():
    formula = define("batch_norm", "x * len(x) - x.mean([0, 2, 3])")
    layer = ls.swap_layers(nn.BatchNorm1d(3), formula, backend="eager")
    with pytest.raises(IndexError) as caught:
        layer(torch.ones(5, 3))
    assert caught.value.__notes__[0].endswith("x is [5, 1].")


def test_the_old_h_of_a_projected_layer():
    formula = define("lstm", "gates.sum(0) + h, c")
    refused(nn.LSTM(2, 4, proj_size=3), formula, ls.FormulaError, "reads the old h")


def test_an_operation_outside_the_language_runs_eagerly_with_one_warning():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), torch.randn(5, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ls.swap_layers(model, median_norm)
        outputs = [model.train(mode)(x) for mode in (True, False)]
    (message,) = [str(w.message) for w in caught if w.category is ls.LayerSwapWarning]
    assert re.match(f"{marked(median_norm)}.*no operation 'median'; .*runs eagerly", message)
    torch.testing.assert_close(outputs, [x - x.median(0).values] * 2)
    assert [row.backend for row in ls.report(model)] == ["eager", "eager"]


@pytest.mark.parametrize("how", [{"strict": True}, {"backend": "cpp"}])
def test_it_is_an_error_where_a_kernel_is_demanded(how):
    refused(nn.BatchNorm1d(3), median_norm, ls.FormulaError, f"{marked(median_norm)}.*'median'", **how)


@pytest.mark.filterwarnings("error")
def test_the_eager_back_end_takes_it_without_a_word():
    assert ls.swap_layers(nn.BatchNorm1d(3), median_norm, backend="eager")(torch.ones(2, 3)).eq(0).all()
