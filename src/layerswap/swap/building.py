"""`layer_class`: a formula as a class that is used as the stock one is."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from layerswap.builtin import FORMULAS
from layerswap.errors import FormulaError, RuleError
from layerswap.formula import Formula, as_kind
from layerswap.importing import when_imported
from layerswap.layers import timm
from layerswap.layers.base import Swapped
from layerswap.layers.kind import LayerKind
from layerswap.layers.recipes import Recipe
from layerswap.layers.routing import needs_interception
from layerswap.runtime import Binding
from layerswap.text import suggest


def layer_class(
    stock: type[nn.Module], formula: Formula | str, *, backend: str = "auto", strict: bool = False
) -> type[Any]:
    """A subclass of `stock` whose layers run `formula`, which may be the name of a built-in one.

    It takes the arguments of `stock`, and the formula's options as keywords. `backend` and `strict` are
    those of `swap_layers`.
    """
    if not (isinstance(stock, type) and issubclass(stock, nn.Module)):
        what = stock.__name__ if isinstance(stock, type) else f"an instance of {type(stock).__name__}"
        raise RuleError(f"ls.layer_class takes a layer's class first, such as nn.BatchNorm2d, not {what}")
    formula = _formula(formula)
    kind = next((kind for kind in LayerKind.all() if issubclass(stock, tuple(kind.layers))), None)
    if kind is None or not (kind.name == formula.kind or kind.takes(formula)):
        raise RuleError(f"{formula.name} is a {formula.kind} formula, and does not fit {stock.__name__}")
    formula = as_kind(formula, kind.name)
    if issubclass(stock, Swapped):
        raise RuleError(f"{stock.__name__} has a formula already; give the stock class")
    if issubclass(stock, LazyModuleMixin):
        raise RuleError(f"{stock.__name__} is lazy, and a formula needs the sizes; give the class it becomes")
    needs_interception(stock, kind)
    Binding(formula, backend=backend)  # refuses an unknown back end now
    cls: type[Any] = Recipe(stock, formula, backend, strict).layer_class()
    cls._layerswap_source = None  # its next layer reads the formula's globals anew, as a new swap would
    return cls


def _formula(given: object) -> Formula:
    if isinstance(given, Formula):
        return given
    if not isinstance(given, str):
        raise FormulaError(
            f"{getattr(given, '__name__', given)!r} is not a formula; decorate it with its kind, "
            "as in @ls.batch_norm"
        )
    if given not in FORMULAS:
        raise FormulaError(f"{given!r} is not a built-in formula.{suggest(given, FORMULAS)}")
    return FORMULAS[given]


when_imported("timm.layers.create_norm_act", timm.adapt)
