"""`feed`: handing side inputs to layers without editing any `forward`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from layerswap.errors import LayerSwapError
from layerswap.layers.base import Settings, Swapped
from layerswap.layers.side_inputs import Feed, Sides
from layerswap.text import suggest


@contextmanager
def feed(model: nn.Module, /, **values: Tensor | PackedSequence) -> Iterator[None]:
    """Within the block, give `values` to each layer of `model` whose formula declares them in `inputs=`.

    A value broadcasts against the layer's input, or has that shape without the channels or features. Blocks
    nest, and the inner one wins.
    """
    layers = _takers(model, values)
    if torch.compiler.is_compiling():  # the graph holds the values, for recomputation too
        before = [(settings.fed.own.values, settings.fed.own.traced) for settings in layers]
        for settings in layers:
            settings.fed.own.values = {**settings.fed.now, **values}
            settings.fed.own.traced = (*settings.fed.own.traced, *values)
        try:
            yield
        finally:
            for settings, was in zip(layers, before, strict=True):
                settings.fed.own.values, settings.fed.own.traced = was
        return
    block = Feed(values)
    takers = [settings.fed for settings in layers]
    for fed in takers:
        fed.enter(block)
    try:
        yield
    finally:
        for fed in takers:
            fed.leave(block)


def _takers(model: nn.Module, values: Sides) -> list[Settings]:
    if not isinstance(model, nn.Module):
        raise LayerSwapError(f"ls.feed takes a model first, not a {type(model).__name__}")
    layers = [module._layerswap for module in model.modules() if isinstance(module, Swapped)]
    known = sorted({name for settings in layers for name in settings.binding.formula.inputs})
    for name, value in values.items():
        if name not in known:
            listed = f"they take {', '.join(known)}" if known else "none declares inputs="
            raise LayerSwapError(
                f"no formula in this model takes a side input {name!r}; {listed}.{suggest(name, known)}"
            )
        if not isinstance(value, (Tensor, PackedSequence)):
            raise LayerSwapError(f"the side input {name!r} must be a tensor, not a {type(value).__name__}")
    return [
        settings for settings in layers if any(name in values for name in settings.binding.formula.inputs)
    ]
