"""`rules_of`: the rules that repeat a swap."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping

from torch import nn

from layerswap import layers
from layerswap.errors import LayerSwapError
from layerswap.swap import factories
from layerswap.swap.arguments import class_of
from layerswap.swap.recipes import RuleData, fingerprint, formula_rule
from layerswap.swap.tables import require_model
from layerswap.text import printable


def rules_of(model: nn.Module) -> list[RuleData]:
    """Rules that give a stock model the formulas, options and replacements that `model` has now.

    They are plain data, for JSON or YAML, unless a formula or factory has no name to be loaded by: then its
    rule holds the object. Each names one layer, so a model that lacks the layer is an error.
    """
    require_model(model, "rules_of")
    return list(_rules(model, "", {}, set()))


def _rules(
    module: nn.Module, name: str, built_with: Mapping[str, str], seen: set[nn.Module]
) -> Iterator[RuleData]:
    if module in seen:
        return
    if name and factories.replaced(module):
        yield _replacement_rule(module, name, seen)
        return
    seen.add(module)
    # Children first: a rule for a module's name also matches the call sites in it.
    for child_name, child in module.named_children():
        yield from _rules(child, f"{name}.{child_name}" if name else child_name, built_with, seen)
    if (settings := layers.settings_of(module)) and built_with.get(name) != fingerprint(module):
        match = {"kind": settings.binding.formula.kind, "name": glob.escape(name)}
        yield {"match": match, **formula_rule(module)}


def _replacement_rule(module: nn.Module, name: str, seen: set[nn.Module]) -> RuleData:
    was, recipe = factories.replaced(module), factories.recipe_of(module)
    assert was is not None
    if recipe is None or recipe.rule is None:
        raise LayerSwapError(
            printable(
                f"{name} was built by {was[1]}, whose rule was not saved with the model. Use the rules of "
                "the swap itself, or define the factory at the top of a module and give it only plain data"
            )
        )
    rule = {"match": {"type": class_of(was[0]).__name__, "name": glob.escape(name)}, **recipe.rule}
    if "with" in rule:
        rule["with"] = dict(rule["with"])  # the caller may edit it
    if inner := list(_rules(module, "", recipe.built_with, seen)):
        rule["then"] = inner
    return rule
