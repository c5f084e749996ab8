"""Calls of `F.group_norm`, `F.instance_norm`, `F.layer_norm` and `F.rms_norm`, as layers."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerswap import runtime
from layerswap.kinds.norm import per_sample
from layerswap.kinds.norm.batch import prepare
from layerswap.kinds.norm.geometry import STATISTICS
from layerswap.layers.kind import Arguments, StockFunctions
from layerswap.runtime import Binding, Run

aten = torch.ops.aten


class _Functions(StockFunctions):
    stock: ClassVar[type[nn.Module]]
    defaults: ClassVar[Arguments] = {"weight": None, "bias": None, "eps": 1e-5}
    may_lack_tensors = True

    def attributes(self, arguments: Arguments) -> dict[str, Any]:
        x, own = arguments["input"], self.anchor(arguments)
        like = own if isinstance(own, Tensor) else x
        found = {"eps": arguments["eps"], "bias": arguments["bias"] is not None}
        found |= {"dtype": like.dtype} if isinstance(like, Tensor) else {}
        channels = (
            own.numel() if isinstance(own, Tensor) else x.shape[1] if getattr(x, "ndim", 0) > 1 else None
        )
        return found | self._own_attributes(arguments, arguments["weight"] is not None, channels)

    def _own_attributes(self, arguments: Arguments, affine: bool, channels: int | None) -> dict[str, Any]:
        raise NotImplementedError

    def stock_class(self, arguments: Arguments) -> type[nn.Module] | None:
        return self.stock

    def prepare(self, binding: Binding, attributes: Arguments) -> None:
        names = ["weight"] * attributes.get("affine", attributes.get("elementwise_affine"))
        names += ["bias"] * attributes["bias"] + [*STATISTICS] * attributes.get("track_running_stats", False)
        prepare(binding, attributes.get("dtype", torch.float32), names)

    def run(self, owner: Any, arguments: Arguments, run: Run = runtime.run) -> Tensor:
        names = self.positional[getattr(F, self.label)]
        return getattr(per_sample, self.label)(owner, *[arguments[name] for name in names], {}, run)  # type: ignore[no-any-return]


class GroupNormFunctions(_Functions):
    label, stock = "group_norm", nn.GroupNorm
    positional = dict.fromkeys(
        (F.group_norm, torch.group_norm, aten.group_norm.default),
        ("input", "num_groups", "weight", "bias", "eps"),
    )

    def _own_attributes(self, arguments: Arguments, affine: bool, channels: int | None) -> dict[str, Any]:
        return {"affine": affine, "num_groups": arguments["num_groups"], "num_channels": channels}


class InstanceNormFunctions(_Functions):
    label = "instance_norm"
    positional = {
        F.instance_norm: ("input", *STATISTICS, "weight", "bias", "use_input_stats", "momentum", "eps"),
        **dict.fromkeys(
            (torch.instance_norm, aten.instance_norm.default),
            ("input", "weight", "bias", *STATISTICS, "use_input_stats", "momentum", "eps"),
        ),
    }
    defaults = {**_Functions.defaults, **dict.fromkeys(STATISTICS), "use_input_stats": True, "momentum": 0.1}

    def _own_attributes(self, arguments: Arguments, affine: bool, channels: int | None) -> dict[str, Any]:
        found = {"affine": affine, "num_features": channels, "momentum": arguments["momentum"]}
        return found | {"track_running_stats": arguments["running_mean"] is not None}

    def stock_class(self, arguments: Arguments) -> type[nn.Module] | None:
        x, by_rank = arguments["input"], {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}
        return by_rank.get(x.dim()) if isinstance(x, Tensor) else None


class LayerNormFunctions(_Functions):
    label = "layer_norm"
    stock: ClassVar[type[nn.Module]] = nn.LayerNorm
    positional = dict.fromkeys(
        (F.layer_norm, torch.layer_norm, aten.layer_norm.default),
        ("input", "normalized_shape", "weight", "bias", "eps"),
    )

    def _own_attributes(self, arguments: Arguments, affine: bool, channels: int | None) -> dict[str, Any]:
        shape, own = arguments["normalized_shape"], self.anchor(arguments)
        shape = own.shape if isinstance(own, Tensor) else shape
        known = isinstance(shape, list | tuple) and all(isinstance(size, int) for size in shape)
        sizes = {"normalized_shape": tuple(shape), "num_features": math.prod(shape)} if known else {}
        return {"elementwise_affine": affine, **sizes}


class RMSNormFunctions(LayerNormFunctions):
    label, stock = "rms_norm", nn.RMSNorm
    positional = dict.fromkeys(
        (F.rms_norm, torch.rms_norm, aten.rms_norm.default), ("input", "normalized_shape", "weight", "eps")
    )
    defaults = {**_Functions.defaults, "eps": None}
