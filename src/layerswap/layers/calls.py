"""Calls of the stock functions, in every spelling, and which of a model's tensors they are made with."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from layerswap.formula import Kind

aten = torch.ops.aten

_NORM = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
_F_NORM = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_CONV = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_CONVOLUTION = (*_CONV[:-1], "transposed", "output_padding", "groups")
_DEFAULTS: dict[Kind, dict[str, Any]] = {
    "batch_norm": {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5},
    "depthwise_conv": {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
}

# Each function's kind, and the names of its positional arguments.
STOCK_FUNCTIONS: dict[Any, tuple[Kind, tuple[str, ...]]] = {
    F.batch_norm: ("batch_norm", _F_NORM),
    torch.batch_norm: ("batch_norm", (*_NORM, "cudnn_enabled")),
    aten.batch_norm.default: ("batch_norm", (*_NORM, "cudnn_enabled")),
    aten._native_batch_norm_legit.default: ("batch_norm", _NORM),
    aten._native_batch_norm_legit.no_stats: ("batch_norm", (*_NORM[:3], *_NORM[5:])),
    aten._native_batch_norm_legit_functional.default: ("batch_norm", _NORM),
    aten._native_batch_norm_legit_no_training.default: ("batch_norm", (*_NORM[:5], *_NORM[6:])),
    torch.convolution: ("depthwise_conv", _CONVOLUTION),
    aten.convolution.default: ("depthwise_conv", _CONVOLUTION),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), ("depthwise_conv", _CONV)),
    **{
        overload: ("depthwise_conv", _CONV)
        for packet in (aten.conv1d, aten.conv2d, aten.conv3d)
        for overload in (packet.default, packet.padding)
    },
}

# These take only a shape, a dtype or a device from their other arguments.
_RESHAPING = {"to", "type_as", "view", "view_as", "reshape", "reshape_as", "expand", "expand_as", "repeat"}


def name_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Kind, dict[str, Any]]:
    """The kind of one of `STOCK_FUNCTIONS`, and the arguments of a call to it by name."""
    kind, names = STOCK_FUNCTIONS[func]
    return kind, {**_DEFAULTS[kind], **dict(zip(names, args, strict=False)), **kwargs}


def anchor(arguments: Mapping[str, Any]) -> Any:
    """The tensor by which a call is recognised, or None for a norm that is given none."""
    for name in ("weight", "running_mean", "bias"):
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def tensors_in(value: Any) -> list[Any]:
    """The tensors, or their stand-ins under fx, in a value or in nested lists and tuples."""
    if isinstance(value, torch.Tensor | fx.Proxy):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


class Lineage:
    """Follows tensors that are computed from a model's own tensors alone, such as `weight.squeeze(1)`.

    `origins` maps each to the labels of those it came from. Activations are never in it.
    """

    def __init__(self) -> None:
        self.origins: dict[Any, tuple[Hashable, ...]] = {}
        self.used: set[Hashable] = set()  # the labels of those from which any tensor was computed

    def add(self, tensor: Any, *labels: Hashable) -> None:
        if tensor is not None:
            self.origins[tensor] = (*self.origins.get(tensor, ()), *labels)

    def follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        results = tensors_in(result)
        if not results:
            return
        reshaping = getattr(func, "__name__", "") in _RESHAPING
        sources = tensors_in(args[:1] if reshaping else [*args, *kwargs.values()])
        known = [self.origins[tensor] for tensor in sources if tensor in self.origins]
        labels = tuple(dict.fromkeys([label for labels in known for label in labels]))
        self.used.update(labels)
        if len(known) == len(sources):
            for tensor in results:
                self.origins[tensor] = labels
