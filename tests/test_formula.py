"""The decorators: what they accept, what they refuse, and how formulas are pickled."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import layerswap as ls
from layerswap.builtin import l1_norm


def norm(x, layer, *, scale=2.0, steps=1, fast=True, mode="a"):
    """Scales.

    At length.
    """
    return x * scale


def cell(gates, state, layer):
    return state


@pytest.mark.parametrize(("kind", "fn"), [("batch_norm", norm), ("depthwise_conv", norm), ("lstm", cell)])
def test_decorators_work_bare_and_with_arguments(kind, fn):
    decorator = getattr(ls, kind)
    for formula in (decorator(fn), decorator()(fn), decorator(params={"a": ls.Param(2)})(fn)):
        assert (formula.kind, formula.name, formula.fn) == (kind, fn.__name__, fn)
        assert formula.where == f"{__file__}:{fn.__code__.co_firstlineno}"


def test_a_formula_can_be_called_and_declared_anew():
    formula = ls.batch_norm(norm)
    assert (formula(3, None, scale=4), formula.summary) == (12, "Scales.")
    chunked = ls.batch_norm(chunk_size=8)(formula)
    assert chunked.defaults == {"scale": 2.0, "steps": 1, "fast": True, "mode": "a", "chunk_size": 8}
    assert "chunk_size" not in formula.defaults


def test_gates_are_a_count_or_names():
    assert ls.lstm(cell).gates == ("i", "f", "g", "o")
    assert ls.lstm(gates=2)(cell).gates == ("i", "f")
    assert ls.lstm(gates=5)(cell).gates == ("i", "f", "g", "o", "gates[4]")
    assert ls.lstm(gates=["f", "k"])(cell).gates == ("f", "k")


@pytest.mark.parametrize("value", [3, 3.0, np.float32(3), torch.tensor(3.0)])
def test_a_float_option_takes_any_number(value):
    assert repr(ls.batch_norm(norm).option("scale", value)) == "3.0"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("scale", True, "takes float"),
        ("scale", "1", "takes float"),
        ("steps", 1.5, "takes int"),
        ("fast", 1, "takes bool"),
        ("mode", None, "takes str"),
        ("scael", 1.0, "Did you mean 'scale'"),
        ("chunk_size", 0, "at least 1"),
    ],
)
def test_options_are_typed_by_their_defaults(name, value, message):
    with pytest.raises(ls.FormulaError, match=message):
        ls.batch_norm(chunk_size=4)(norm).option(name, value)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ls.batch_norm(cell), r"takes \(x, layer\)"),
        (lambda: ls.batch_norm(lambda x, layer, scale=1.0: x), r"options after a \*"),
        (lambda: ls.batch_norm(lambda x, layer, *, scale: x), "as its default"),
        (lambda: ls.batch_norm(lambda x, layer, *, scale=None: x), "as its default"),
        (lambda: ls.batch_norm(chunk_size=2)(lambda x, layer, *, chunk_size=4: x), "makes that option"),
        (lambda: ls.batch_norm(chunk_size=0), "number of samples"),
        (lambda: ls.lstm(5), "by keyword"),
        (lambda: ls.lstm(gates=0), "positive count"),
        (lambda: ls.lstm(gates=("i", "i")), "distinct names"),
        (lambda: ls.lstm(params=["a"]), "takes a dict"),
        (lambda: ls.lstm(params={"a": 1.0})(cell), "must be an ls.Param"),
        (lambda: ls.lstm(states={"n": "0"})(cell), "must be a number"),
        (lambda: ls.lstm(states={"y": 0.0})(cell), "is taken"),
        (lambda: ls.lstm(states={"n": 0.0}, inputs={"n": 0.0})(cell), "is taken"),
        (lambda: ls.batch_norm(buffers={"y": ls.Param()})(norm), "is taken"),
        (lambda: ls.batch_norm(params={"weight": ls.Param()})(norm), "is taken"),
        (lambda: ls.batch_norm(params={"a.b": ls.Param()})(norm), "cannot be read"),
        (lambda: ls.batch_norm(params={"class": ls.Param()})(norm), "cannot be read"),
        (lambda: ls.depthwise_conv(padding="same"), "'causal' or None"),
        (lambda: ls.depthwise_conv(pad_value=math.nan), "is a number"),
        (lambda: ls.Param(0.5), "init="),
        (lambda: ls.Param(2, init=[1, 2, 3]), "shape"),
        (lambda: ls.Noise("poisson"), "'uniform' or 'normal'"),
        (lambda: ls.Noise(per="batch"), "'step' or per 'sequence'"),
    ],
)
def test_bad_declarations_are_refused(declare, message):
    with pytest.raises(ls.FormulaError, match=message):
        declare()


def test_importable_formulas_pickle_by_reference_and_others_by_value():
    assert pickle.loads(pickle.dumps(l1_norm)) is copy.deepcopy(l1_norm) is l1_norm
    factor = 5
    local = ls.batch_norm(params={"a": ls.Param(2, init=[1, 2])})(lambda x, layer: x * factor)
    loaded = pickle.loads(pickle.dumps(local))
    assert (loaded(2, None), repr(loaded.params["a"])) == (10, "Param(2, init=[1, 2])")


def test_a_formula_that_has_gone_is_named():
    with pytest.raises(ls.FormulaError, match="l9_norm, which is no longer there"):
        pickle.loads(pickle.dumps(l1_norm).replace(b"l1_norm", b"l9_norm"))


@pytest.mark.parametrize(
    "use",
    [
        lambda huge: ls.builtin.l1_norm.option("scale", huge),
        lambda huge: ls.Param(init=huge),
        lambda huge: ls.depthwise_conv(pad_value=huge),
        lambda huge: ls.batch_norm(inputs={"mask": huge})(lambda x, layer: x),
    ],
)
def test_an_integer_too_large_for_a_float(use):
    with pytest.raises(ls.FormulaError, match=r"too large|number"):
        use(10**400)
