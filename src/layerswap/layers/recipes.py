"""The classes that build swapped layers: each is a stock class and a formula."""

from __future__ import annotations

import copyreg
import inspect
import itertools
import uuid
from dataclasses import dataclass
from typing import Any, get_overloads
from weakref import WeakValueDictionary

from torch import nn

from layerswap.errors import FormulaError, RuleError
from layerswap.formula import Formula
from layerswap.layers.attributes import option_namespace
from layerswap.layers.base import Settings, Swapped
from layerswap.layers.checkpoints import keep_off_meta
from layerswap.layers.classes import LayerClass, add_mixin, bases_for, restored_class, without
from layerswap.layers.conversion import check, convert
from layerswap.layers.extras import template_of
from layerswap.layers.intercept import Intercepting
from layerswap.layers.kind import LayerKind
from layerswap.layers.padding import check_padding, minds_padding
from layerswap.layers.routing import needs_interception
from layerswap.programs.formulas import source_of
from layerswap.runtime import Binding
from layerswap.text import suggest

_BY_RECIPE: WeakValueDictionary[Recipe, Any] = WeakValueDictionary()
_BY_NAME: WeakValueDictionary[str, Any] = WeakValueDictionary()  # in lower case
_BY_TOKEN: WeakValueDictionary[str, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class Recipe:
    stock: Any
    formula: Formula
    backend: str
    strict: bool

    def layer_class(self) -> Any:
        """The same class for as long as anything holds it."""
        cls = _BY_RECIPE.get(self)
        if cls is None:
            cls = _define(self)
            _BY_RECIPE[self] = _BY_NAME[cls.__name__.lower()] = _BY_TOKEN[cls._layerswap_token] = cls
        return cls


def recipe_of(cls: object) -> Recipe | None:
    """That of a layer class itself, not of a subclass."""
    return vars(cls).get("_layerswap_recipe") if isinstance(cls, LayerClass) else None


def named(name: str) -> Recipe | None:
    return recipe_of(_BY_NAME.get(name.lower()))


def _define(recipe: Recipe) -> Any:
    stock, formula, signature = recipe.stock, recipe.formula, _signature(recipe)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        _build(self, cls, signature, args, kwargs)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    name = _free_name(recipe)
    namespace = {
        **option_namespace(formula.defaults),
        "__module__": stock.__module__,  # so that torch.fx takes it for a leaf if it does the stock class
        "__doc__": f"A `{stock.__name__}` with the formula `{formula.name}`. {formula.summary}".strip(),
        "__init__": __init__,
        "_layerswap_recipe": recipe,
        "_layerswap_source": None,
        "_layerswap_token": uuid.uuid4().hex,
    }
    cls = LayerClass(name, bases_for(stock, LayerKind.named(formula.kind).mixin_for(stock)), namespace)
    return cls


def _free_name(recipe: Recipe) -> str:
    """Such as L1NormBatchNorm2d. No two classes share one, since timm looks a class up by its name."""
    words = "".join(c if c.isalnum() else " " for c in recipe.formula.name).split()
    name = ("".join(word[0].upper() + word[1:] for word in words) or "Formula") + recipe.stock.__name__
    names = (f"{name}_{number}" if number > 1 else name for number in itertools.count(1))
    return next(one for one in names if one.lower() not in _BY_NAME)


def _signature(recipe: Recipe) -> inspect.Signature:
    """That of the stock `__init__`, with the options as keywords."""
    stock, formula = recipe.stock, recipe.formula
    init = next(iter(get_overloads(stock.__init__)), stock.__init__)  # nn.LSTM's takes only *args, **kwargs
    own = inspect.signature(init).parameters
    for name in formula.defaults:
        if name in own or name == "options" or hasattr(stock, name):
            raise FormulaError(
                f"{formula.where}: {stock.__name__} has an argument or attribute {name!r} of its own; "
                f"rename that option of {formula.name}"
            )
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=type(value))
        for name, value in formula.defaults.items()
    ]
    return inspect.Signature(sorted([*own.values(), *options], key=lambda one: one.kind))


def _build(layer: Any, cls: Any, signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> None:
    recipe, own = cls._layerswap_recipe, type(layer)
    try:
        given = signature.bind(layer, *args, **kwargs).arguments
    except TypeError as error:
        unknown = next((name for name in kwargs if name not in signature.parameters), "")
        raise TypeError(f"{cls.__name__}() {error}.{suggest(unknown, signature.parameters)}") from None
    options = {name: kwargs.pop(name) for name in recipe.formula.defaults if name in kwargs}
    if hidden := [name for name in recipe.formula.defaults if getattr(own, name) is not getattr(cls, name)]:
        raise RuleError(f"{own.__name__}.{hidden[0]} hides that option; pass it to super().__init__ instead")
    if cls._layerswap_source is None:  # its layers share their traces, as those of one swap do
        cls._layerswap_source = source_of(recipe.formula)
    settings = Settings(Binding(cls._layerswap_source, options, recipe.backend, recipe.strict))
    intercepts = needs_interception(without(own, Swapped), settings.kind)

    super(cls, layer).__init__(*args, **kwargs)
    has_tensors = template_of(layer).numel()
    check(layer, settings)
    if minds_padding(recipe.formula):
        check_padding(recipe.formula, layer.padding, [layer])
    convert(layer, settings)
    if not has_tensors:  # from which the added ones would have taken these
        nn.Module.to(layer, device=given.get("device"), dtype=given.get("dtype"))
    if given.get("device") is None:
        keep_off_meta(layer)
    if intercepts:
        add_mixin(layer, Intercepting)


def _reduce_class(cls: Any) -> Any:
    """Models hold their `norm_layer`, so the class itself must pickle."""
    if recipe := recipe_of(cls):
        return load_class, (cls._layerswap_token, recipe.stock, recipe.formula, recipe.backend, recipe.strict)
    if original := vars(cls).get("_layerswap_restores"):
        return restored_class, (original,)
    return cls.__qualname__  # the user's subclass, by its name


# Saved models name this function: keep its name, module and arguments.
def load_class(token: str, stock: type, formula: Formula, backend: str, strict: bool) -> Any:
    """The token finds the class again in the process that saved it, though its formula is now a copy."""
    return _BY_TOKEN.get(token) or Recipe(stock, formula, backend, strict).layer_class()


copyreg.pickle(LayerClass, _reduce_class)
