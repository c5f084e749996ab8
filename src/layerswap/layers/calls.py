"""Calls of the stock functions, in every spelling, and which of a model's tensors they are made with."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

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

_TENSORS, _LISTS = (torch.Tensor, fx.Proxy, fx.Node), (list, tuple)
# These take only a shape, a dtype or a device from their other arguments.
_RESHAPING = {"to", "type_as", "view", "view_as", "reshape", "reshape_as", "expand", "expand_as", "repeat"}
_FRESH = {  # and these from all of them
    name for fill in ("zeros", "ones", "empty", "full") for name in (f"new_{fill}", f"{fill}_like")
}


def name_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Kind, dict[str, Any]]:
    """The kind of one of `STOCK_FUNCTIONS`, and the arguments of a call to it by name."""
    kind, names = STOCK_FUNCTIONS[func]
    return kind, {**_DEFAULTS[kind], **dict(zip(names, args, strict=False)), **kwargs}


def may_be_layer(kind: str, arguments: Mapping[str, Any]) -> bool:
    """False for a convolution that is known not to be depthwise."""
    if kind == "batch_norm":
        return True
    weight, groups = arguments["weight"], arguments["groups"]
    if arguments.get("transposed") or (isinstance(groups, int) and groups == 1):
        return False
    return not isinstance(weight, torch.Tensor) or weight.shape[1] == 1


def anchor(arguments: Mapping[str, Any]) -> Any:
    """The tensor by which a call is recognised, or None for a norm that is given none."""
    for name in ("weight", "running_mean", "bias"):
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def is_weight(owner: nn.Module, name: str) -> bool:
    return name in owner._parameters or name.startswith("weight")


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

    `origins` gives the labels of those that a tensor came from, and None for an activation. Nodes of an fx
    graph may stand for the tensors.
    """

    def __init__(self) -> None:
        self.given: dict[Any, tuple[Hashable, ...]] = {}
        self.derived: dict[Any, tuple[Hashable, ...]] = {}
        self.used: set[Hashable] = set()  # the labels of those from which any tensor was computed
        self.weights: set[Any] = set()  # those that come from a weight; a buffer may hold a stream's input

    def add(self, tensor: Any, label: Hashable, is_weight: bool = False) -> None:
        if tensor is not None:
            self.given[tensor] = (*self.given.get(tensor, ()), label)
            if is_weight:
                self.weights.add(tensor)

    def origins(self, tensor: Any) -> tuple[Hashable, ...] | None:
        return self.given.get(tensor) or self.derived.get(tensor)

    def follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = func if isinstance(func, str) else getattr(func, "__name__", "")
        results = tensors_in(args[0] if name == "__setitem__" else result)
        if not results:
            return
        sources = [] if name in _FRESH else args[:1] if name in _RESHAPING else [*args, *kwargs.values()]
        labels: list[Hashable] = []
        from_input = from_weight = False
        for tensor in tensors_in(sources):
            origins = self.origins(tensor)
            from_input, from_weight = from_input or origins is None, from_weight or tensor in self.weights
            labels += [label for label in origins or () if label not in labels]
        self.used.update(labels)
        for tensor in results:
            if not from_input:
                self.derived[tensor] = tuple(labels)
                if from_weight:
                    self.weights.add(tensor)
            elif tensor in self.derived:  # an activation was written to it in place
                del self.derived[tensor]
                self.weights.discard(tensor)
