"""How a swapped layer or a replacement was made, in the words of a rule."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from layerswap import layers
from layerswap.rules.naming import name_of
from layerswap.swap import graph_folds

RuleData = dict[str, Any]


# Saved models name this class: keep its name, and the order of its fields.
@dataclass(frozen=True)
class Recipe:
    """`rule` is all but the `match`. It is None in a model that was saved, if it was not plain data."""

    rule: RuleData | None
    carried: dict[str, str]  # the name of each tensor that the original shares, and its name there
    built_with: dict[str, str]  # the swapped layers that the factory itself made, and their fingerprints

    def __deepcopy__(self, memo: dict[int, Any]) -> Recipe:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A lambda in a rule must not keep the model from being pickled.
        saved = self if is_data(self.rule) else replace(self, rule=None)
        return Recipe, (saved.rule, saved.carried, saved.built_with)


def is_data(value: object) -> bool:
    if isinstance(value, dict):
        return is_data([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(is_data, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str)


def formula_rule(layer: nn.Module) -> RuleData:
    """All but the `match` of the rule that gives a stock layer what the swapped `layer` has now."""
    settings = layers.settings_of(layer)
    assert settings is not None
    formula, folded = settings.binding.formula, graph_folds.is_folded(layer)
    rule: RuleData = {"use": graph_folds.unfolded(formula) if folded else name_of(formula) or formula}
    if options := dict(settings.binding.options):
        rule["with"] = options
    if settings.restart_states:
        rule["restart_states"] = True
    if settings.keep_cuda_kernel:
        rule["keep_cuda_kernel"] = True
    if settings.sync is not None:
        rule["sync"] = settings.sync
    if folded or settings.binding.fold:
        rule["fold"] = True
    return rule


def fingerprint(layer: nn.Module) -> str:
    """Changes with the formula, an option or a switch, and not by pickling."""
    settings = layers.settings_of(layer)
    assert settings is not None
    binding = settings.binding
    parts = (binding.formula.name, dict(binding.options), settings.restart_states, settings.sync)
    return repr(parts) + " folded" * bool(binding.fold)
