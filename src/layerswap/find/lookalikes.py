"""Modules that do a layer's job but cannot take a formula, each with the reason and the cure."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin

from layerswap.formula import Kind

_QUANTISED = ("quantized", "quantizable", "qat")


def unswappable(module: nn.Module) -> tuple[Kind, str] | None:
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
    if "Conv" in names:
        return ("depthwise_conv", reason) if "Transpose" not in names and _is_depthwise(module) else None
    if "BatchNorm" in names:
        return "batch_norm", reason
    return ("lstm", reason) if {"LSTM", "LSTMCell"} & set(names.split()) else None


def is_quantised(module: nn.Module) -> bool:
    homes = (cls.__module__.split(".") for cls in type(module).__mro__)
    return any(home[:2] == ["torch", "ao"] and any(word in home for word in _QUANTISED) for home in homes)


def _is_depthwise(module: nn.Module) -> bool:
    groups, channels = getattr(module, "groups", None), getattr(module, "in_channels", None)
    if groups is not None and channels is not None:
        return bool(groups > 1 and channels in (0, groups))  # a lazy one has 0, and may turn out to be
    weight = getattr(module, "weight", None)  # torch.jit.trace keeps only the tensors
    return isinstance(weight, torch.Tensor) and weight.dim() > 2 and weight.shape[1] == 1 < weight.shape[0]


def resembles_a_layer(module: nn.Module) -> tuple[Kind, str] | None:
    """The kind of layer whose tensors `module` holds, as a frozen BatchNorm does, and why it is not one."""
    names = {*module._buffers, *module._parameters}
    if {"running_mean", "running_var"} <= names and not isinstance(module, _InstanceNorm):
        return "batch_norm", (
            "it keeps running statistics but does its own maths, as a frozen BatchNorm does; "
            "to swap it, build the model with nn.BatchNorm layers and keep them in eval mode"
        )
    recurrent = module._parameters.get("weight_hh_l0", module._parameters.get("weight_hh"))
    if recurrent is not None and recurrent.dim() == 2 and len(recurrent) == 4 * recurrent.shape[1]:
        return "lstm", "it holds an LSTM's weights but does its own maths; use an nn.LSTM or nn.LSTMCell"
    return None
