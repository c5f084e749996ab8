"""Changing a module's class in place, in a way that survives copying and pickling."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from layerswap.errors import LayerSwapError

_FORMAT = 1


@cache
def swapped_class(base: type, mixin: type) -> type:
    """A subclass of `base` with the methods of `mixin`.

    A mixin that derives from a stock layer goes just above that layer in the MRO, so a subclass's own
    `forward` still runs and its `super().forward` reaches the mixin. Any other mixin goes first.
    """
    shared = next(cls for cls in mixin.__mro__ if issubclass(base, cls))
    bases = (mixin, base) if shared in (base, nn.Module, object) else (base, mixin)
    # Under the base's name and module, torch.fx and code that tests class names treat it as they did before.
    namespace = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_layerswap_parts": (base, mixin),
    }
    return type(base.__name__, bases, namespace)


def add_mixin(module: nn.Module, mixin: type) -> None:
    """Give `module` the methods of `mixin`, unless it has them."""
    cls: Any = type(module)
    if issubclass(cls, mixin):
        return
    if parametrize.is_parametrized(module):
        # Parametrizations are properties of the topmost class, and are removed from there.
        module.__class__ = _with_bases(cls, (swapped_class(cls.__bases__[0], mixin),))
    else:
        module.__class__ = swapped_class(cls, mixin)


def remove_mixin(module: nn.Module, mixin: type) -> None:
    """Take away `mixin`, or a mixin derived from it, and keep what has been put on top since."""
    module.__class__ = _without(type(module), mixin)


def _without(cls: type, mixin: type) -> type:
    if not issubclass(cls, mixin):
        return cls
    if parts := vars(cls).get("_layerswap_parts"):
        base, own = parts
        return base if issubclass(own, mixin) else swapped_class(_without(base, mixin), own)
    return _with_bases(cls, tuple(_without(base, mixin) for base in cls.__bases__))


def _with_bases(cls: type, bases: tuple[type, ...]) -> type:
    """A copy of a class that torch made at run time, for a parametrization or for FSDP."""
    return type(cls.__name__, bases, dict(vars(cls)))


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    base, mixins = type(module), []
    while hasattr(base, "_layerswap_parts"):
        base, mixin = base._layerswap_parts
        mixins.append(mixin)
    return rebuild, (_FORMAT, base, *reversed(mixins)), module.__getstate__()


# Saved models name this function and the mixins: keep their names, modules and arguments.
def rebuild(version: int, base: type, *mixins: type) -> Any:
    """An empty swapped module, for pickle to fill."""
    if version > _FORMAT:
        raise LayerSwapError(
            f"this model was saved in format {version}, and this layerswap reads up to {_FORMAT}; upgrade it"
        )
    for mixin in mixins:
        base = swapped_class(base, mixin)
    return object.__new__(base)
