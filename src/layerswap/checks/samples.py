"""A single layer with a made-up input, for when there is a formula but no model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from layerswap.errors import LayerSwapError
from layerswap.kinds.samples import Sizing, samples_of
from layerswap.layers import feed
from layerswap.swap import swap_layers


@dataclass(frozen=True)
class Sample(Sizing):
    options: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kind, rank = self.formula.kind, len(self.shape)
        if rank not in (ranks := samples_of(kind).ranks):
            raise LayerSwapError(
                f"the input of a {kind} formula has {' or '.join(map(str, ranks))} sizes, not {rank}"
            )
        if self.channels_last and rank < 4:
            raise LayerSwapError("only images and volumes have a channels-last layout")

    def __str__(self) -> str:
        return " ".join(
            [*samples_of(self.formula.kind).describe(self), *["channels-last"] * self.channels_last]
        )

    def stock(self, device: torch.device | str) -> nn.Module:
        return samples_of(self.formula.kind).stock_layer(self).to(device, self.dtype)

    def swapped(self, device: torch.device | str, backend: str = "auto") -> nn.Module:
        rule = {"use": self.formula, "with": dict(self.options)}
        return swap_layers(self.stock(device), [rule], backend=backend, strict=True)

    def input(self, device: torch.device | str) -> Tensor:
        x = torch.randn(self.shape, device=device).to(self.dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else x

    def fed(self, layer: nn.Module, device: torch.device | str) -> AbstractContextManager[None]:
        """A block in which each side input of `layer` is a random mask."""
        shape = samples_of(self.formula.kind).side_shape(self.shape)
        return feed(layer, **{name: torch.rand(shape, device=device) < 0.6 for name in self.formula.inputs})
