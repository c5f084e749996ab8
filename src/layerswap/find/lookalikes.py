"""Modules that do a layer's job but cannot take a formula, each with the reason and the cure."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from layerswap.layers.kind import LayerKind

_QUANTISED = ("quantized", "quantizable", "qat")


def unswappable(module: nn.Module) -> tuple[str, str] | None:
    """The kind of a TorchScript, quantised or lazy layer, and why it cannot be swapped."""
    if isinstance(module, torch.jit.ScriptModule):
        names = str(getattr(module, "original_name", ""))
        reason = "it is TorchScript, whose code is compiled; swap the model before it is scripted or traced"
    elif is_quantised(module):
        names = " ".join(cls.__name__ for cls in type(module).__mro__)
        reason = "it is quantised, and formulas run in floating point; swap the float model"
    elif isinstance(module, LazyModuleMixin) and module.cls_to_become:
        names = module.cls_to_become.__name__
        reason = "it is lazy and has no sizes yet; run one forward first"
    else:
        return None
    return next(((kind.name, reason) for kind in LayerKind.all() if kind.is_named(names, module)), None)


def is_quantised(module: nn.Module) -> bool:
    homes = (cls.__module__.split(".") for cls in type(module).__mro__)
    return any(home[:2] == ["torch", "ao"] and any(word in home for word in _QUANTISED) for home in homes)


def resembles_a_layer(module: nn.Module) -> tuple[str, str] | None:
    """The kind of layer whose tensors `module` holds, as a frozen BatchNorm does, and why it is not one."""
    return next(((kind.name, why) for kind in LayerKind.all() if (why := kind.resemblance(module))), None)
