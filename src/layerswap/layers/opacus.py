"""Opacus looks up the layers that it must refuse by their exact class. A swapped one counts as its base."""

from __future__ import annotations

from typing import Any

from layerswap.errors import FormulaLostWarning, warn
from layerswap.layers.base import Swapped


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
            message = f"Opacus replaces a {cls.__name__}, so {formula} no longer runs there"
            warn(message, FormulaLostWarning)
            return stock_fix(layer, **settings)

        return fix


def adapt(module_validator: Any) -> None:
    validator = module_validator.ModuleValidator
    validator.VALIDATORS, validator.FIXERS = _ByStockClass(validator.VALIDATORS), _Fixers(validator.FIXERS)
