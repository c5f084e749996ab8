"""Resizing a layer's weights for a formula with other gates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.kinds.recurrent.decorator import STOCK_GATES
from layerswap.kinds.recurrent.layers import suffixes
from layerswap.layers.base import settings_of
from layerswap.layers.extras import Exchange


def of_formula(kind: str, formula: Formula | None) -> tuple[str, ...]:
    return STOCK_GATES[kind] if formula is None else formula.gates


def of_layer(kind: str, layer: nn.Module) -> tuple[str, ...]:
    settings = settings_of(layer)
    return of_formula(kind, settings.binding.formula if settings else None)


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
    """Replace the gated parameters. New blocks start as the stock layer starts them."""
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


def from_stock(kind: str, layer: nn.Module, name: str, stock: Tensor, prefix: str) -> Tensor:
    """The parameter `name` of `layer`, with the blocks that a stock layer's has too."""
    own, gates = getattr(layer, name).detach(), of_layer(kind, layer)
    shape = [len(STOCK_GATES[kind]) * len(own) // len(gates), *own.shape[1:]]
    if list(stock.shape) != shape:
        raise LayerSwapError(
            f"{prefix + name} has shape {list(stock.shape)}, but the stock layer's is {shape}; "
            "load a checkpoint of a swapped model with load_state_dict"
        )
    return inherit(own.clone(), gates, stock, STOCK_GATES[kind])
