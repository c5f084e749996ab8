"""`rules_of`: the rules that repeat a swap."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Mapping

from torch import fx, nn

from layerswap import layers
from layerswap.errors import LayerSwapError
from layerswap.find import find
from layerswap.find.calls import join
from layerswap.swap import factories
from layerswap.swap.arguments import class_of
from layerswap.swap.recipes import RuleData, fingerprint, formula_rule
from layerswap.swap.tables import require_model
from layerswap.text import printable

_FURTHER_CALL = re.compile(r"_call(_\d+)?$")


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
    children = dict(module.named_children())
    if isinstance(module, fx.GraphModule):  # where it also matches the further calls with that one's tensors
        for child_name in filter(_FURTHER_CALL.search, list(children)):
            yield from _rules(children.pop(child_name), join(name, child_name), built_with, seen)
        yield from _kept_calls(module, name)
    for child_name, child in children.items():
        yield from _rules(child, join(name, child_name), built_with, seen)
    if (settings := layers.settings_of(module)) and built_with.get(name) != fingerprint(module):
        match = {"kind": settings.binding.formula.kind, "name": glob.escape(name)}
        yield {"match": match, **formula_rule(module)}


def _kept_calls(graph: fx.GraphModule, name: str) -> Iterator[RuleData]:
    """For the stock calls that a rule for a swapped site would match too."""
    kinds = {
        path: one.binding.formula.kind for path, m in graph.named_modules() if (one := layers.settings_of(m))
    }
    calls = [one for one in find(graph) if one.site and one.kind in map(kinds.get, one.aliases)]
    for kind, stem in dict.fromkeys((one.kind, _FURTHER_CALL.sub("_call", one.name)) for one in calls):
        yield {"match": {"kind": kind, "name": glob.escape(join(name, stem)) + "*"}, "use": "keep"}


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
