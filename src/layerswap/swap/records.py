"""A record of each swap, kept outside the layer too, so that `report` can tell when the layer is lost.

The layer, its parent and the swapped model hold the same plain dict, and copies and pickles keep that so.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap import layers

_OWN = "_layerswap_record"
_BELOW = "_layerswap_records"

MODULE = "module"  # the kind of a replacement

Record = dict[str, Any]


def note(model: nn.Module, name: str, layer: nn.Module, warning: str | None) -> None:
    settings = layers.settings_of(layer)
    assert settings is not None
    formula = settings.binding.formula
    record = _keep(model, name, layer, {"kind": formula.kind, "formula": formula.name, "warning": warning})
    if name and settings.kind.absorbs_norm:
        path, _, child = name.rpartition(".")
        siblings = model.get_submodule(path)._modules
        following = dict(pairwise(siblings)).get(child, "")
        if isinstance(siblings.get(following), _BatchNorm):
            record["norm"] = following


def note_replacement(
    model: nn.Module, name: str, module: nn.Module, factory: str, warning: str | None
) -> None:
    _keep(model, name, module, {"kind": MODULE, "formula": factory, "warning": warning})


def _keep(model: nn.Module, name: str, layer: nn.Module, record: Record) -> Record:
    forget(layer)
    vars(layer)[_OWN] = record
    if name:
        path, _, child = name.rpartition(".")
        vars(model).setdefault(_BELOW, {})[name] = record
        vars(model.get_submodule(path)).setdefault(_BELOW, {})[child] = record
    return record


def of(layer: nn.Module) -> Record:
    return vars(layer).get(_OWN, {})  # type: ignore[no-any-return]


def forget(layer: nn.Module) -> None:
    """The layer is stock again, or gone, on purpose. Emptying the record tells all who hold it."""
    vars(layer).pop(_OWN, {}).clear()


def forget_below(module: nn.Module) -> None:
    for record in vars(module).pop(_BELOW, {}).values():
        record.clear()


def lost(model: nn.Module) -> Iterator[tuple[str, Record]]:
    """The name and record of each layer that was swapped or put in, and is no longer in the model as such."""
    seen = {id(of(module)) for module in model.modules() if _is_ours(module)}
    for prefix, module in model.named_modules():
        for name, record in vars(module).get(_BELOW, {}).items():
            name = f"{prefix}.{name}" if prefix else name
            if record and id(record) not in seen and not _is_swapped(model, name):
                seen.add(id(record))
                yield name, record


def _is_ours(module: nn.Module) -> bool:
    return layers.settings_of(module) is not None or of(module).get("kind") == MODULE


def _is_swapped(model: nn.Module, name: str) -> bool:
    try:
        return _is_ours(model.get_submodule(name))
    except AttributeError:
        return False
