"""Resizing an LSTM's weights for a formula with other gates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from layerswap.layers.extras import Exchange
from layerswap.layers.lstm import suffixes


def gated_names(layer: nn.Module) -> list[str]:
    """The parameters that hold one block of rows for each gate."""
    stems = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if layer.bias else 2]
    return [stem + suffix for suffix in suffixes(layer) for stem in stems]


@torch.no_grad()
def inherit(target: Tensor, gates: Sequence[str], source: Tensor, source_gates: Sequence[str]) -> Tensor:
    """Copy into `target` the blocks of the gates that `source` has too."""
    blocks = dict(zip(source_gates, source.chunk(len(source_gates)), strict=True))
    for gate, block in zip(gates, target.chunk(len(gates)), strict=True):
        if gate in blocks:
            block.copy_(blocks[gate])
    return target


def resize(layer: nn.Module, before: Sequence[str], after: Sequence[str]) -> list[Exchange]:
    """Replace the gated parameters. New blocks start as `nn.LSTM` starts them."""
    if before == after:
        return []
    exchanged: dict[nn.Parameter, nn.Parameter] = {}  # by identity, so that tied weights stay tied
    for name in gated_names(layer):
        old = getattr(layer, name)
        if old not in exchanged:
            size = len(old) // len(before)
            bound = 1 / math.sqrt(size)
            fresh = old.new_empty(len(after) * size, *old.shape[1:]).uniform_(-bound, bound)
            exchanged[old] = nn.Parameter(inherit(fresh, after, old, before), old.requires_grad)
        setattr(layer, name, exchanged[old])
    return list(exchanged.items())
