"""Changing a module's class in place, in a way that survives copying and pickling."""

from __future__ import annotations

from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from layerswap.errors import LayerSwapError

_FORMAT = 1
PREFIX = "Swapped"
TORCH_PREFIXES = ("Parametrized", "FSDP")  # of the subclasses that torch makes at run time


class OptionAttributes(nn.Module):
    """Marks the mixins that show a formula's options as attributes."""


class LayerClass(type):
    """The type of what `layer_class` returns, and so of its subclasses."""

    def mro(cls) -> list[type]:
        order = super().mro()
        if "_layerswap_restores" not in vars(cls):
            return order
        return [cls, *(base for base in order[1:] if not _gives_formula(base))]


def _gives_formula(cls: type) -> bool:
    is_ours = cls.__module__.startswith(("layerswap.layers.", "layerswap.kinds."))
    return is_ours or "_layerswap_recipe" in vars(cls)


def bases_for(base: type, mixin: type) -> tuple[type, ...]:
    """A mixin that derives from a stock layer goes just above that layer in the MRO, so a subclass's own
    `forward` still runs and its `super().forward` reaches the mixin. Any other mixin goes first.
    """
    if hasattr(mixin, "_bases_for"):
        return mixin._bases_for(base)  # type: ignore[no-any-return]
    shared = next(cls for cls in mixin.__mro__ if issubclass(base, cls))
    return (mixin, base) if shared in (base, nn.Module, object) else (base, mixin)


@cache
def swapped_class(base: type, mixin: type) -> type:
    """A subclass of `base` with the methods of `mixin`."""
    # In the base's module, torch.fx takes it for a leaf if it took the base for one.
    name, namespace = base.__name__, _namespace_like(base)
    namespace |= {"__reduce_ex__": _reduce, "_layerswap_parts": (base, mixin)}
    if hasattr(mixin, "_extras"):  # it changes the layer's maths
        # An exported graph notes each layer's qualified name, and rules read the last part of that.
        name, namespace["__qualname__"] = PREFIX + name, f"{PREFIX}.{base.__qualname__}"
        namespace["__init__"] = _building(base)
    return type(name, bases_for(base, mixin), namespace)


def _namespace_like(cls: type) -> dict[str, Any]:
    return {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}


def _building(cls: Any) -> Any:
    """An `__init__` that builds a `cls`. Tools call `type(layer)(...)` for helpers, as LoRA's convolutions.

    `__new__` cannot do this: DataParallel and parametrizations copy a layer through it.
    """

    @wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__class__ = cls
        cls.__init__(self, *args, **kwargs)

    return __init__


def add_mixin(module: nn.Module, mixin: type) -> None:
    """Give `module` the methods of `mixin`, unless it has them."""
    cls: Any = type(module)
    if issubclass(cls, mixin):
        return
    if parametrize.is_parametrized(module):
        # Parametrizations are properties of the topmost class, and are removed from there.
        _become(module, _with_bases(cls, (_with(cls.__bases__[0], mixin),)))
    else:
        _become(module, _with(cls, mixin))


def remove_mixin(module: nn.Module, mixin: type) -> None:
    """Take away `mixin`, or a mixin derived from it, and keep what has been put on top since."""
    _become(module, without(type(module), mixin))


def _with(cls: type, mixin: type) -> type:
    base, own = vars(cls).get("_layerswap_parts", (None, object))
    if issubclass(own, OptionAttributes):  # it stays on top, where loading puts it
        return swapped_class(swapped_class(base, mixin), own)
    return swapped_class(cls, mixin)


def without(cls: type, mixin: type) -> type:
    if not issubclass(cls, mixin):
        return cls
    if parts := vars(cls).get("_layerswap_parts"):
        base, own = parts
        return base if issubclass(own, mixin) else swapped_class(without(base, mixin), own)
    if isinstance(cls, LayerClass) and not _is_made_by_torch(cls):
        return restored_class(cls)
    return _with_bases(cls, tuple(without(base, mixin) for base in cls.__bases__))


def restored_class(cls: Any) -> type:
    """A layer class, or a subclass of one, with the stock maths."""
    if "_layerswap_recipe" in vars(cls):
        return cls._layerswap_recipe.stock  # type: ignore[no-any-return]
    return _restored_subclass(cls)


@cache
def _restored_subclass(cls: type) -> type:
    # `super()` in the user's methods needs their class in the MRO, so the formula's classes leave it instead.
    namespace = {**_namespace_like(cls), "__init__": _building(cls), "_layerswap_restores": cls}
    return type(cls.__name__, (cls,), namespace)


def _is_made_by_torch(cls: type) -> bool:
    return cls.__name__.startswith(TORCH_PREFIXES) and cls.__module__.startswith("torch.")


def _with_bases(cls: type, bases: tuple[type, ...]) -> type:
    """A copy of a class that torch made at run time, for a parametrization or for FSDP."""
    return type(cls.__name__, bases, dict(vars(cls)))


def is_plain_forward(module: nn.Module, value: object) -> bool:
    """Whether `value` is what `module.forward` gives by its class, as Accelerate leaves on the instance."""
    is_bound = isinstance(value, MethodType) and value.__self__ is module
    return is_bound and value.__func__ is type(module).forward  # type: ignore[attr-defined]


def _become(module: nn.Module, cls: Any) -> None:
    """A `forward` that the module keeps bound to itself would stay that of the old class."""
    if cls is type(module):
        return
    kept = [name for name, value in vars(module).items() if is_plain_forward(module, value)]
    module.__class__ = cls
    for name in kept:
        if name == "forward":
            del vars(module)[name]
        else:
            vars(module)[name] = MethodType(cls.forward, module)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    base, mixins = type(module), []
    while hasattr(base, "_layerswap_parts"):
        base, mixin = base._layerswap_parts
        if not issubclass(mixin, OptionAttributes):
            mixins.append(mixin)
    return rebuild, (_FORMAT, base, *reversed(mixins)), module.__getstate__()


# Saved models name this function, `restored_class` and the mixins: keep their names, modules and arguments.
def rebuild(version: int, base: type, *mixins: type) -> Any:
    """An empty swapped module, for pickle to fill."""
    if version > _FORMAT:
        raise LayerSwapError(
            f"this model was saved in format {version}, and this layerswap reads up to {_FORMAT}; upgrade it"
        )
    for mixin in mixins:
        base = swapped_class(base, mixin)
    return object.__new__(base)
