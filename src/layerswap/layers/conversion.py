"""Turning a stock layer into a swapped one, and back."""

from __future__ import annotations

from collections.abc import Container, MutableMapping
from typing import Any

from torch import Tensor, nn

from layerswap.errors import RuleError
from layerswap.formula import Formula, unfolded_name
from layerswap.layers.attributes import hide_options, show_options
from layerswap.layers.base import Settings, Swapped, settings_of
from layerswap.layers.checkpoints import mark
from layerswap.layers.classes import add_mixin, remove_mixin
from layerswap.layers.extras import Exchange, Extra, add_extras, check_extras, remove_extras, template_of
from layerswap.layers.kind import LayerKind


def kind_of(module: nn.Module) -> str | None:
    """The kind of formula that `module` can take, if any."""
    return next((kind.name for kind in LayerKind.all() if kind.accepts(module)), None)


def check(module: nn.Module, settings: Settings) -> None:
    """Raise if `convert` could not give `module` these settings. Changes nothing."""
    formula, kind = settings.binding.formula, settings.kind
    if not kind.accepts(module):
        why = f": {kind.requirement}" if isinstance(module, tuple(kind.layers)) else ""
        raise RuleError(
            f"{formula.name} is a {formula.kind} formula, and does not fit {type(module).__name__}{why}"
        )
    if "options" in {*vars(module), *module._modules, *module._parameters, *module._buffers}:
        raise RuleError(f"{type(module).__name__} has an attribute 'options', which a swapped layer needs")
    leaving, coming = extra_changes(module, formula, kind.mixin_for(type(module))._extras(module, formula))
    _check_replaceable(module, kind.resized(module, formula), leaving, adding=bool(coming))
    check_extras(module, formula, coming, leaving)
    kind.prepare(settings.binding, module)


def convert(module: nn.Module, settings: Settings, like: Tensor | None = None) -> list[Exchange]:
    """Swap `module` in place, after `check`. Returns `(old, new)` for each parameter that came or went.

    Added tensors take the dtype and device of `like`, or else of the module's own.
    """
    formula, kind = settings.binding.formula, settings.kind
    leaving, coming = extra_changes(module, formula, kind.mixin_for(type(module))._extras(module, formula))
    exchanged = remove_extras(module, leaving) + kind.convert(module, formula)
    hide_options(module)
    recipe = getattr(module, "_layerswap_recipe", None)
    if recipe and (recipe.formula.name, recipe.formula.defaults) != (formula.name, formula.defaults):
        remove_mixin(module, Swapped)  # its class stands for another formula
    like = template_of(module) if like is None else like
    exchanged += add_extras(module, coming, like)
    mark(module, formula, like.device)
    add_mixin(module, kind.mixin_for(type(module)))
    vars(module)["_layerswap"] = settings
    show_options(module)
    return exchanged


def overwritten(module: Any, settings: Settings, given: Container[str]) -> str | None:
    """What a second swap, which sets the `given` options, takes that the user may not mean to lose."""
    if (before := settings_of(module)) is None:
        return None
    old, new = before.binding.formula, settings.binding.formula
    name, is_same = unfolded_name(old), unfolded_name(old) == unfolded_name(new)
    lost = [extra.name for extra in extra_changes(module, new, module._extras(module, new))[0]]
    lost += [
        f"the gate {gate}" for gate in old.gates if gate not in new.gates and name != f"stock_{old.kind}"
    ]
    lost += [
        f"{option}={value!r}"
        for option, value in before.binding.options.items()
        if is_same and option not in given and value != old.defaults[option]
    ]
    if not is_same and unfolded_name(new) == f"stock_{new.kind}":
        drops = f", and drops {', '.join(lost)}" if lost else ""
        return (
            f"{new.name} takes the place of {name}{drops}; to fold {name}, swap it in again with `fold: true`"
        )
    return f"{new.name} drops {', '.join(lost)}, which the layer had with {name}" if lost else None


def check_revert(module: Any) -> None:
    """Raise if `revert` would fail on the swapped `module`."""
    _check_replaceable(
        module, module._layerswap.kind.resized(module, None), module._own_extras(), adding=False
    )


def revert(module: Any) -> list[Exchange]:
    """Make `module` a stock layer again. Gates that the formula had dropped start afresh."""
    if (settings := settings_of(module)) is None:
        return []
    check_revert(module)
    exchanged = remove_extras(module, module._own_extras())
    mark(module, None)
    hide_options(module)
    remove_mixin(module, Swapped)
    exchanged += settings.kind.convert(module, None)
    del vars(module)["_layerswap"]
    return exchanged


def adapt_stock_state(module: nn.Module, prefix: str, state_dict: MutableMapping[str, Tensor]) -> None:
    """Make a stock layer's entries fit the swapped `module`. What they lack keeps its present value."""
    if isinstance(module, Swapped):
        module._layerswap.kind.adapt_stock_state(module, prefix, state_dict)
        for extra in module._own_extras():
            state_dict.setdefault(prefix + extra.name, getattr(module, extra.name).detach())


def extra_changes(module: Any, formula: Formula, new: list[Extra]) -> tuple[list[Extra], list[Extra]]:
    """The tensors to remove and to add. Swapping the same formula in again keeps what they have learned."""
    if settings_of(module) is None:
        return [], new
    old, same_name = (
        module._own_extras(),
        unfolded_name(formula) == unfolded_name(module._layerswap.binding.formula),
    )
    kept = {*map(_layout, old)} & {*map(_layout, new)} if same_name else set()
    return [one for one in old if _layout(one) not in kept], [one for one in new if _layout(one) not in kept]


def _layout(extra: Extra) -> tuple[object, ...]:
    return extra.name, extra.shape, extra.is_buffer


def _check_replaceable(module: nn.Module, resized: list[str], leaving: list[Extra], adding: bool) -> None:
    names = [extra.name for extra in leaving if not extra.is_buffer] + resized
    for name in names:
        if module._parameters.get(name) is None:
            raise RuleError(
                f"{name} must be resized or removed, but is computed from other tensors (a parametrization, "
                "pruning or weight dropout); take that off first and apply it again afterwards"
            )
    if (names or adding) and hasattr(template_of(module), "placements"):
        raise RuleError("tensors must be added or resized, but the layer is sharded; swap before sharding")
