"""The rules in a transformers config: writing them, and applying them to the model that is being loaded."""

from __future__ import annotations

import glob
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from layerswap.builtin import FORMULAS
from layerswap.errors import LayerSwapError, RuleError
from layerswap.formula import Formula, unfolded_name
from layerswap.layers import settings_of
from layerswap.layers.base import Swapped
from layerswap.layers.checkpoints import is_marker, marker_of
from layerswap.rules.naming import LOCAL, NAMESAKE
from layerswap.rules.untrusted import vetted
from layerswap.swap import factories
from layerswap.swap.apply import swap_layers
from layerswap.swap.arguments import name_of_factory
from layerswap.swap.planning import plan
from layerswap.swap.recipes import RuleData, is_data
from layerswap.swap.repeating import rules_of
from layerswap.text import first_few, printable

_CALL_SITE = re.compile(r"_call(_\d+)?$")
_WRAPPED = re.compile(r"\._(fsdp|checkpoint)_wrapped_module")  # which the keys of the weights leave out too
_COPIED = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")  # a layer that PEFT trains whole


def rules_to_save(model: nn.Module) -> list[RuleData]:
    """`rules_of`, as JSON can hold them. What cannot be named fails to load, never to save a training run."""
    names: dict[str, list[int]] = {}
    try:
        return [_as_data(rule, names) for rule in rules_of(model)]
    except LayerSwapError:
        return [{"use": f"__main__:{LOCAL}factory"}]


def _as_data(rule: RuleData, names: dict[str, list[int]]) -> RuleData:
    """`names` has the objects that have taken each name so far."""
    rule, use = dict(rule), rule["use"]
    rule["match"] = {**rule["match"], "name": _WRAPPED.sub("", rule["match"]["name"])}
    if "then" in rule:
        rule["then"] = [_as_data(inner, names) for inner in rule["then"]]
    if not is_data(rule.get("with")):
        del rule["with"]
        rule["use"] = f"__main__:{LOCAL}{str(use).rpartition(':')[2]}"
    elif not isinstance(use, str):
        use = use.origin or use if isinstance(use, Formula) else use
        name = use.name if isinstance(use, Formula) else name_of_factory(use)
        if id(use) not in (takers := names.setdefault(name, [])):
            takers.append(id(use))
        rule["use"] = f"__main__:{LOCAL}{name}" + NAMESAKE * takers.index(id(use))
    return rule


def apply_saved(model: Any, rules: object, is_trusted: bool) -> None:
    """Swap `model`, which is new and has no weights yet."""
    modules = {glob.escape(name): module for name, module in model.named_modules(remove_duplicate=False)}
    if isinstance(rules, list):
        rules = [rule for saved in rules if (rule := _fitted(saved, model, modules)) is not None]
    rules = vetted(rules, is_trusted)
    try:
        swap_layers(model, rules)
    except RuleError as error:
        if not rules or _swap_nothing(model, rules):
            return
        raise RuleError(
            f"the rules in the model's config do not fit it. If they need example_inputs, build the model "
            f"from its config, swap it, and then load the weights. {error}"
        ) from None
    _refuse_unsaved_buffers(model)
    markers = {re.escape(marker) + "$" for marker in map(marker_of, model.modules()) if marker}
    model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *markers}


def _swap_nothing(model: nn.Module, rules: list[Any]) -> bool:
    is_optional = all(isinstance(rule, Mapping) and rule.get("optional") is True for rule in rules)
    return is_optional and all(row.action in ("keep", "skip") for row in plan(model, rules))


def _fitted(rule: Any, model: Any, modules: Mapping[str, nn.Module]) -> Any:
    """`rule` for `model`, which may have another head than the saved one. None if it has no use for it."""
    match = rule.get("match") if isinstance(rule, Mapping) else None
    name = match.get("name") if isinstance(match, Mapping) else None
    if not isinstance(name, str) or (name not in modules and set(name) & set("*?")):
        return rule
    assert match is not None
    if (place := _place_of(name, model, modules)) is None:
        return rule if model.config.architectures == [type(model).__name__] else None
    rule, layer = {**rule, "match": {**match, "name": place}}, modules.get(place, nn.Module())
    if "kind" not in match:
        return None if factories.replaced(layer) else rule
    formula = str(rule.get("use"))
    # The model's own constructor may have swapped it, with a formula that has no other name.
    own = settings.binding.formula if (settings := settings_of(layer)) else None
    if own and formula.rstrip(NAMESAKE).endswith(LOCAL + unfolded_name(own)):
        rule["use"] = own
    elif formula in FORMULAS and FORMULAS[formula].is_stock and FORMULAS[formula].kind == match["kind"]:
        rule["optional"] = True  # a call that only example_inputs show has the same maths without it
    return rule


def _place_of(name: str, model: Any, modules: Container[str]) -> str | None:
    """The name in `model` of a saved layer or call site. A head puts its base model under a prefix."""
    prefix = getattr(model, "base_model_prefix", "") + "."
    names = [name, prefix + name, name.removeprefix(prefix)]
    sites = (one for one in names if _CALL_SITE.search(one) and one.rpartition(".")[0] in modules)
    return next((one for one in names if one in modules), None) or next(sites, None)


def _refuse_unsaved_buffers(model: nn.Module) -> None:
    """transformers builds a model without values, and knows how to fill such buffers only for its own."""
    for name, module in model.named_modules():
        if was := factories.replaced(module):
            kept = {*map(id, was[0].buffers()), *map(id, module.state_dict(keep_vars=True).values())}
            if unsaved := [key for key, buffer in module.named_buffers(name) if id(buffer) not in kept]:
                raise RuleError(
                    printable(
                        f"from_pretrained cannot fill {first_few(unsaved)}, which no checkpoint holds. Make "
                        "it persistent; or build the model, swap it, and then load the weights"
                    )
                )


def start_missing(model: nn.Module, missing: Container[str]) -> None:
    """transformers leaves what the checkpoint lacks uninitialised, if a formula added it."""
    for name, layer in model.named_modules():
        if isinstance(layer, Swapped):
            for extra in layer._own_extras():
                if f"{name}.{extra.name}" in missing:
                    extra.fill(getattr(layer, extra.name))
            if marker := marker_of(layer):
                layer.get_buffer(marker).zero_()


def misplaced_markers(model: nn.Module, unexpected: Iterable[str]) -> list[str]:
    """The markers among `unexpected` whose layer is in `model`, with other maths."""
    modules = {_unwrapped(name): module for name, module in model.named_modules(remove_duplicate=False)}
    found = []
    for key in filter(is_marker, unexpected):
        path, _, marker = _unwrapped(key).rpartition(".")
        place = _place_of(path, model, modules)
        if place is not None and (place not in modules or marker_of(modules[place]) != marker):
            found.append(key)
    return found


def _unwrapped(name: str) -> str:
    """PEFT moves the layers that it adapts into wrappers."""
    return re.sub(r"\.base_layer\b", "", _COPIED.sub("", name))


def adapter_markers(model: nn.Module) -> dict[str, Tensor]:
    """The markers of `model`, under the keys that an adapter's file has for them."""
    return {
        _COPIED.sub("", f"{name}.{marker}"): torch.zeros((), dtype=torch.long, device="cpu")
        for name, layer in model.named_modules()
        if (marker := marker_of(layer))
    }
