"""A formula's options as attributes of its layer.

They are properties of a class for each set of names. A `__getattr__` would slow every read of a weight.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

from torch import nn

from layerswap.layers.classes import OptionAttributes, add_mixin, remove_mixin


def option_namespace(names: Collection[str]) -> dict[str, Any]:
    """What a class needs to show these options. `Swapped.__setattr__` sets them."""
    return {"_layerswap_options": tuple(names), **{name: _reader(name) for name in names}}


def _reader(name: str) -> property:
    return property(lambda layer: layer._layerswap.binding.options.current[name], doc="A formula's option.")


@cache
def _mixin(names: tuple[str, ...]) -> type:
    return type(OptionAttributes.__name__, (OptionAttributes,), option_namespace(names))


def shown_options(module: object) -> tuple[str, ...]:
    """The attributes of `module` that are its formula's options, and not the layer's own."""
    return getattr(type(module), "_layerswap_options", ())


def show_options(module: Any) -> None:
    """Make an attribute of each option, unless the layer has one of that name."""
    hide_options(module)
    taken = {*dir(type(module)), *vars(module), *module._parameters, *module._buffers, *module._modules}
    if names := tuple(name for name in module._layerswap.binding.options if name not in taken):
        add_mixin(module, _mixin(names))


def hide_options(module: nn.Module) -> None:
    remove_mixin(module, OptionAttributes)
