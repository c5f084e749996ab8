"""LSTM weights that several modules share, where a formula with other gates resizes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch import nn

from layerswap.layers.extras import Exchange
from layerswap.layers.kind import LayerKind
from layerswap.runtime import Binding


def broken(model: nn.Module, bindings: Mapping[nn.Module, Binding]) -> Iterator[tuple[nn.Module, str]]:
    """Each layer that cannot get its formula's gates, since another holder of a weight would not."""
    for layer, binding in bindings.items():
        resized = {
            layer._parameters[name]
            for name in LayerKind.named(binding.kind.name).resized(layer, binding.formula)
        }
        for name, other in model.named_modules() if resized else ():
            alike = other in bindings and bindings[other].formula.gates == binding.formula.gates
            if not alike and resized.intersection(other._parameters.values()):
                yield (
                    layer,
                    f"its weights must be resized, but {name or 'the model'} shares one; swap both alike",
                )
                break


def keep(model: nn.Module, exchanged: list[Exchange]) -> list[Exchange]:
    """Give all holders of a resized weight the first of its successors. Returns the exchanges that remain."""
    first: dict[nn.Parameter, nn.Parameter] = {}
    spare = {
        new: first[old]
        for old, new in exchanged
        if old is not None and new is not None and first.setdefault(old, new) is not new
    }
    for module in model.modules() if spare else ():
        for name, parameter in list(module._parameters.items()):
            if parameter in spare:
                setattr(module, name, spare[parameter])
    return [(old, new) for old, new in exchanged if new not in spare]
