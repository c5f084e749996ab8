"""Opacus looks up the layers that it must refuse by their exact class. A swapped one counts as its base."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from layerswap.errors import FormulaLostWarning, LayerSwapError, warn
from layerswap.layers.base import Swapped
from layerswap.layers.checkpoints import marker_of


class _ByStockClass(dict[type, Any]):
    def _stock(self, cls: Any) -> type | None:
        bases = cls.__mro__ if isinstance(cls, type) and issubclass(cls, Swapped) else ()
        return next((base for base in bases if base in set(self)), None)

    def __contains__(self, cls: object) -> bool:
        return super().__contains__(cls) or self._stock(cls) is not None

    def __missing__(self, cls: type) -> Any:
        if (stock := self._stock(cls)) is None:
            raise KeyError(cls)
        return self[stock]


class _Fixers(_ByStockClass):
    def __missing__(self, cls: type) -> Any:
        stock_fix = super().__missing__(cls)

        def fix(layer: Swapped, **settings: Any) -> Any:
            formula = layer._layerswap.binding.formula.name
            if marker_of(layer):
                raise LayerSwapError(
                    f"Opacus would replace a {cls.__name__}, and other maths would run instead of {formula}. "
                    "Fix the model before the swap."
                )
            warn(f"Opacus replaces a {cls.__name__}, so {formula} no longer runs there", FormulaLostWarning)
            return stock_fix(layer, **settings)

        return fix


def _buffers_with_data(layer: Swapped, recurse: bool = True) -> Iterator[Tensor]:
    """Opacus refuses a layer with any buffer, which could leak the data. A formula's marker holds none."""
    return (tensor for name, tensor in layer.named_buffers(recurse=recurse) if name != marker_of(layer))


def adapt(module_validator: Any) -> None:
    validator = module_validator.ModuleValidator
    validator.VALIDATORS, validator.FIXERS = _ByStockClass(validator.VALIDATORS), _Fixers(validator.FIXERS)
    Swapped.buffers = _buffers_with_data  # type: ignore[method-assign, assignment]
