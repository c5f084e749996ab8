"""A state dict's metadata names each layer's formula, and loading compares that with the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from layerswap.errors import FormulaLostWarning, warn
from layerswap.formula import unfolded_name
from layerswap.text import first_few, printable
from layerswap.torch_private.modules import metadata_of

if TYPE_CHECKING:
    from layerswap.runtime import Binding

# Checkpoints hold this key, with plain values that `weights_only=True` accepts: keep both.
_KEY = "layerswap"


def record(binding: Binding, state_dict: object, prefix: str, is_call: bool) -> None:
    if (metadata := metadata_of(state_dict).get(prefix[:-1])) is not None:
        metadata[_KEY] = {**_maths(binding), "call": is_call}


def _maths(binding: Binding) -> dict[str, Any]:
    name = unfolded_name(binding.formula)  # a folded activation is in the model either way
    return {"kind": binding.formula.kind, "formula": name, "options": dict(binding.options)}


def compare(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Warn once if any layer was saved with other maths than it has in `model`."""
    metadata = metadata_of(state_dict)
    saved = {path: one[_KEY] for path, one in metadata.items() if isinstance(one, dict) and _KEY in one}
    if not saved:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    loaded = {"", *(key.rpartition(".")[0] for key in state_dict)}
    lines = []
    for path, was in saved.items():
        layer = modules.get(path)
        if layer is None and not (was["call"] and path.rpartition(".")[0] in modules):
            continue
        if layer is not None and path not in loaded and any(True for _ in layer.parameters(recurse=False)):
            continue  # its entries were taken out on purpose
        settings = vars(layer).get("_layerswap") if layer is not None else None
        stock = {"formula": f"stock_{was['kind']}", "options": {}}
        then, now = _spelled(was), _spelled(_maths(settings.binding) if settings else stock)
        if then != now:
            here = now if settings else "no formula"
            lines.append(printable(f"{path or 'the layer'} was saved with {then}, and has {here}"))
    if lines:
        warn(
            f"The checkpoint comes from other maths than this model's: {first_few(lines, separator='; ')}. "
            "Loading sets no formula or option. Swap first, with the rules that ls.rules_of gives for the "
            "saved model.",
            FormulaLostWarning,
        )


def _spelled(maths: Mapping[str, Any]) -> str:
    options = ", ".join(f"{name}={value!r}" for name, value in sorted(maths["options"].items()))
    return f"{maths['formula']}({options})" if options else str(maths["formula"])
