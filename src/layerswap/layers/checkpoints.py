"""A layer with changed maths has one more buffer, such as `formula_l1_norm`, so its checkpoints say so.

PyTorch's own check of the keys then refuses them for other maths, in any process and format. The value is
always 0, the one number that every way of averaging or summing models leaves as it is.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from layerswap.errors import FormulaLostWarning, warn
from layerswap.formula import Formula, without_fold
from layerswap.text import printable
from layerswap.torch_private.modules import is_assigning, metadata_of

if TYPE_CHECKING:
    from layerswap.runtime import Binding

_PREFIX = "formula_"
# A state dict's metadata holds this key, with plain values that `weights_only=True` accepts: keep both.
_RECORD = "layerswap"


def marker_for(formula: Formula) -> str | None:
    """The name of the buffer. None for the stock maths, folded or not."""
    plain = without_fold(formula)
    return None if plain.is_stock else _marker_named(plain.name)


def _marker_named(name: str) -> str:
    return _PREFIX + re.sub(r"\W", "", name)


def marker_of(module: nn.Module) -> str | None:
    """None unless `module` is a layer or call site with changed maths."""
    settings = vars(module).get("_layerswap")
    return marker_for(settings.binding.formula) if settings else None


def is_marker(key: str) -> bool:
    return key.rpartition(".")[2].startswith(_PREFIX)


def mark(module: nn.Module, formula: Formula | None, device: torch.device | None = None) -> None:
    """Exchange the marker of the module's present formula for that of `formula`."""
    old, new = marker_of(module), formula and marker_for(formula)
    if old and old != new:
        module._buffers.pop(old, None)
    if new and new not in module._buffers:
        module.register_buffer(new, torch.zeros((), dtype=torch.long, device=device))


def keep_off_meta(model: nn.Module) -> None:
    """Accelerate builds only the parameters on the meta device, and expects every buffer to have a value."""
    if not any(buffer.is_meta and not is_marker(name) for name, buffer in model.named_buffers()):
        for layer in model.modules():
            if (marker := marker_of(layer)) and layer.get_buffer(marker).is_meta:
                layer._buffers[marker] = torch.zeros((), dtype=torch.long)


def record(binding: Binding, state_dict: MutableMapping[str, Any], prefix: str) -> None:
    """Note the options too, for the formats that keep metadata."""
    metadata = metadata_of(state_dict).get(prefix[:-1])
    if metadata is not None and marker_for(binding.formula):
        metadata[_RECORD] = {"options": dict(binding.options)}


def with_markers(state_dict: MutableMapping[str, Any]) -> None:
    """Give a checkpoint from an earlier release the markers that its metadata stands for."""
    for path, metadata in metadata_of(state_dict).items():
        _add_old_marker(state_dict, f"{path}." if path else "", metadata)


def _add_old_marker(state_dict: MutableMapping[str, Any], prefix: str, metadata: Mapping[str, Any]) -> None:
    was = metadata.get(_RECORD, {})
    if "formula" not in was or was["formula"] == f"stock_{was['kind']}":
        return
    if was["call"] or any(key.startswith(prefix) for key in state_dict):  # or it was left out on purpose
        state_dict[prefix + _marker_named(was["formula"])] = torch.tensor(0, device="cpu")


def admit(layer: Any, state_dict: dict[str, Any], prefix: str, metadata: Mapping[str, Any]) -> list[str]:
    """Ready a layer's entries for PyTorch's check, and return more keys that are unexpected.

    Weights without any marker are stock ones or an earlier release's, and are welcome.
    """
    _add_old_marker(state_dict, prefix, metadata)
    if (marker := marker_of(layer)) is None:
        return []
    if prefix + marker in state_dict:
        saved = metadata.get(_RECORD, {}).get("options", {})
        return _other_options(layer._layerswap.binding, saved, prefix + marker)
    device = layer._buffers[marker].device
    if device.type == "meta" and is_assigning(metadata):  # it goes where the weights are
        own = (value for key, value in state_dict.items() if key.startswith(prefix))
        device = next(filter(torch.is_tensor, own), torch.empty(0, device="cpu")).device
    state_dict[prefix + marker] = torch.zeros((), dtype=torch.long, device=device)
    return []


def _other_options(binding: Binding, saved: Mapping[str, Any], key: str) -> list[str]:
    """A bool, int or string chooses the maths. A float may follow a schedule, as a learning rate does."""
    unexpected = []
    for name, value in saved.items():
        if (now := binding.options.get(name, value)) == value:
            continue
        if isinstance(now, float):
            message = (
                f"The checkpoint was saved with {name}={value!r}, and {binding.formula.name} has "
                f"{name}={now!r} here. Loading sets no option."
            )
            warn(printable(message), FormulaLostWarning)
        else:
            unexpected.append(printable(f"{key}({name}={value!r})"))
    return unexpected
