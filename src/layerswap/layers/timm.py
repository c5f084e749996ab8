"""Most of timm's models exchange `norm_layer` for a class with the activation inside, found by its name.

For a layer class, that is the layer class of the same formula on timm's own.
"""

from __future__ import annotations

from typing import Any

from layerswap.layers.recipes import Recipe, named, recipe_of


class _Classes(set[Any]):
    def __contains__(self, cls: object) -> bool:
        recipe = recipe_of(cls)
        return super().__contains__(recipe.stock if recipe else cls)


class _WithActivation(dict[str, Any]):
    def get(self, name: str, default: Any = None) -> Any:
        if (recipe := named(name)) and (fused := super().get(recipe.stock.__name__.lower())):
            return Recipe(fused, recipe.formula, recipe.backend, recipe.strict).layer_class()
        return super().get(name, default)


def adapt(create_norm_act: Any) -> None:
    tables = vars(create_norm_act)
    for name, adapted in (
        ("_NORM_ACT_TYPES", _Classes),
        ("_NORM_ACT_REQUIRES_ARG", _Classes),
        ("_NORM_TO_NORM_ACT_MAP", _WithActivation),
    ):
        if name in tables:  # without it, timm refuses the class
            tables[name] = adapted(tables[name])
