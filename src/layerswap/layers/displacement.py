"""What happens when another module is registered in the place of a swapped layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap.errors import FormulaLostWarning, LayerSwapError, RuleError, warn
from layerswap.layers.attributes import show_options
from layerswap.layers.base import settings_of
from layerswap.layers.checkpoints import marker_of
from layerswap.layers.classes import add_mixin
from layerswap.text import printable

# What a swap leaves on a module: the record by which `report` knows it, and what it replaced by whose means.
_RECORD, _REPLACED = "_layerswap_record", "_layerswap_replaced"


def on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """torch's module registration hook. It runs before the old child is dropped."""
    old = parent._modules[name] if name in parent._modules else None  # noqa: SIM401 (TorchScript's has no get)
    if old is None or old is new or (new is not None and hand_on(old, new)):
        return
    if isinstance(new, nn.Identity):
        _refuse_absorbed_norm(parent, name)
    swapped = {path: layer for path, layer in old.named_modules() if _formula_of(layer)}
    if not swapped:
        return
    # A wrapper holds the layer, a copy has its formula, and one with two names keeps the other.
    after = dict(new.named_modules()) if new is not None else {}
    siblings = [child for key, child in parent._modules.items() if key != name]
    kept = {id(module) for module in (*after.values(), *siblings)}
    lost = [
        path
        for path, layer in swapped.items()
        if kept.isdisjoint((id(layer), id(old))) and _formula_of(after.get(path)) != _formula_of(layer)
    ]
    if not lost or any(new is part for part in old.modules() if _formula_of(part)):  # or it is unwrapped
        return
    unnoticed = [path for path in lost if _takes_over(after.get(path), swapped[path])]
    formulas = ", ".join(dict.fromkeys(str(_formula_of(swapped[path])) for path in unnoticed or lost))
    what, where = "None" if new is None else type(new).__name__, f"{type(parent).__name__}.{name}"
    cure = "Make this change before the swap, or call ls.restore on that part first if the formula is to go."
    if unnoticed and not any(new is sibling for sibling in siblings):  # which only reorders them
        message = f"{what} cannot take the place of {where}: other maths would run instead of {formulas}."
        raise LayerSwapError(printable(f"{message} {cure}"))
    message = f"{what} takes the place of {where}, so {formulas} no longer runs there."
    warn(printable(f"{message} {cure}"), FormulaLostWarning)


def _takes_over(new: nn.Module | None, layer: nn.Module) -> bool:
    """Whether other maths may come unawares. Whoever removes a layer, or gives another formula, means to."""
    is_absorbed = isinstance(layer, _BatchNorm)  # by the layer before it
    if new is None or (isinstance(new, nn.Identity) and not is_absorbed):
        return False
    return marker_of(layer) is not None and not any(map(marker_of, new.modules()))


def _refuse_absorbed_norm(parent: nn.Module, name: str) -> None:
    """Deployment tools fold a batch norm into the weights before it, and leave an Identity."""
    for layer in parent.children():
        if vars(layer).get(_RECORD, {}).get("norm") == name and marker_of(layer):
            raise LayerSwapError(
                printable(
                    f"Identity cannot take the place of {type(parent).__name__}.{name}: a norm cannot be "
                    f"folded into the weights of {_formula_of(layer)}. Use `fold: true` in the rules, or "
                    "remove the norm before the swap."
                )
            )


def _formula_of(module: nn.Module | None) -> str | None:
    """The name of its formula, or of the class or factory by which a rule put it there."""
    if module is None:
        return None
    settings = settings_of(module)
    return settings.binding.formula.name if settings else vars(module).get(_REPLACED, (None, None))[1]


def hand_on(old: Any, new: nn.Module) -> bool:
    """If `new` is the swapped `old` in another stock class, give it the formula and the added tensors."""
    settings = settings_of(old)
    if settings is None or settings_of(new) or not settings.kind.is_conversion(old, new):
        return False
    # These need every kind, and the kinds import this package.
    from layerswap.layers.intercept import Intercepting
    from layerswap.layers.routing import needs_interception

    kind, extras = settings.kind, old._own_extras()
    try:
        intercepts = needs_interception(type(new), kind)
    except RuleError:
        return False
    own = {**old._parameters, **old._buffers}
    if any(extra.name not in own or hasattr(new, extra.name) for extra in extras):
        return False
    for extra in extras:
        (new.register_buffer if extra.is_buffer else new.register_parameter)(extra.name, own[extra.name])
    if marker := marker_of(old):
        vars(new).pop(marker, None)  # a conversion by hand may have copied it as a plain attribute
        new.register_buffer(marker, own[marker])
    # Against `sync: false`, the conversion is the later wish.
    vars(new)["_layerswap"] = replace(settings, sync=None) if settings.sync is False else settings
    if _RECORD in vars(old):
        vars(new)[_RECORD] = vars(old)[_RECORD]
    add_mixin(new, kind.mixin_for(type(new)))
    if intercepts:
        add_mixin(new, Intercepting)
    show_options(new)
    return True
