"""A single layer with a made-up input, for when there is a formula but no model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.layers import feed
from layerswap.swap import swap_layers

_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_CONVS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
_RANKS = {"batch_norm": tuple(_NORMS), "depthwise_conv": tuple(_CONVS), "lstm": (3,)}


@dataclass(frozen=True)
class Sample:
    """`shape` is that of the input: `[N, C, *]`, or `[T, B, H]` for a cell with `H` inputs and units."""

    formula: Formula
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    kernel_size: int = 3
    stride: int = 1
    dilation: int = 1
    options: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kind, rank = self.formula.kind, len(self.shape)
        if rank not in _RANKS[kind]:
            ranks = " or ".join(map(str, _RANKS[kind]))
            raise LayerSwapError(f"the input of a {kind} formula has {ranks} sizes, not {rank}")
        if self.channels_last and rank < 4:
            raise LayerSwapError("only images and volumes have a channels-last layout")
        if kind == "depthwise_conv" and self.shape[1] < 2:
            raise LayerSwapError("a depthwise convolution has at least 2 channels")

    def __str__(self) -> str:
        parts = ["×".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")]
        if self.formula.kind == "lstm":
            parts[0] = "T{} B{} H{}".format(*self.shape)
        if self.formula.kind == "depthwise_conv":
            parts.append("k" + "×".join([str(self.kernel_size)] * (len(self.shape) - 2)))
        return " ".join([*parts, *["channels-last"] * self.channels_last])

    def stock(self, device: torch.device | str) -> nn.Module:
        rank, channels = len(self.shape), self.shape[1]
        layer: nn.Module
        if self.formula.kind == "lstm":
            layer = nn.LSTM(self.shape[2], self.shape[2])
        elif self.formula.kind == "batch_norm":
            layer = _NORMS[rank](channels)
        else:
            padding = self.kernel_size // 2 * self.dilation
            geometry = (self.kernel_size, self.stride, padding, self.dilation)
            layer = _CONVS[rank](channels, channels, *geometry, groups=channels)
        return layer.to(device, self.dtype)

    def swapped(self, device: torch.device | str, backend: str = "auto") -> nn.Module:
        rule = {"use": self.formula, "with": dict(self.options)}
        return swap_layers(self.stock(device), [rule], backend=backend, strict=True)

    def input(self, device: torch.device | str) -> Tensor:
        x = torch.randn(self.shape, device=device).to(self.dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x

    def fed(self, layer: nn.Module, device: torch.device | str) -> AbstractContextManager[None]:
        """A block in which each side input of `layer` is a random mask."""
        shape = self.shape[:2] if self.formula.kind == "lstm" else (self.shape[0], *self.shape[2:])
        return feed(layer, **{name: torch.rand(shape, device=device) < 0.6 for name in self.formula.inputs})
