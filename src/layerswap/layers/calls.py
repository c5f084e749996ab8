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

_TENSORS, _LISTS = (torch.Tensor, fx.Proxy), (list, tuple)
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
    if isinstance(value, _TENSORS):
        return [value]
    found = []
    if isinstance(value, _LISTS):
        for item in value:
            found += tensors_in(item)
    return found


class Lineage:
    """Follows tensors that are computed from a model's own tensors alone, such as `weight.squeeze(1)`.

    `origins` gives the labels of those that a tensor came from, and None for an activation.
    """

    def __init__(self) -> None:
        self.given: dict[Any, tuple[Hashable, ...]] = {}
        self.derived: dict[Any, tuple[Hashable, ...]] = {}
        self.used: set[Hashable] = set()  # the labels of those from which any tensor was computed

    def add(self, tensor: Any, label: Hashable) -> None:
        if tensor is not None:
            self.given[tensor] = (*self.given.get(tensor, ()), label)

    def origins(self, tensor: Any) -> tuple[Hashable, ...] | None:
        return self.given.get(tensor) or self.derived.get(tensor)

    def follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        results = tensors_in(result)
        if not results:
            return
        reshaping = getattr(func, "__name__", "") in _RESHAPING
        sources = tensors_in(args[:1] if reshaping else [*args, *kwargs.values()])
        labels: list[Hashable] = []
        from_input = False
        for tensor in sources:
            origins = self.origins(tensor)
            if origins is None:
                from_input = True
            else:
                labels += [label for label in origins if label not in labels]
        self.used.update(labels)
        for tensor in results:
            if not from_input:
                self.derived[tensor] = tuple(labels)
            elif tensor in self.derived:  # an activation was added to it in place
                del self.derived[tensor]
