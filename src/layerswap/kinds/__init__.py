"""The kinds of layer. Each family has a package here, which holds all that is particular to it."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from layerswap.errors import FormulaError
from layerswap.kinds.base import Kind, Operand

__all__ = ["FAMILIES", "WITHOUT_LAYERS", "Kind", "Operand", "all_kinds", "kind_named"]

# Each kind's family, whose module `kind` lists it in `KINDS`. It is imported late, as it uses all the rest.
FAMILIES = {
    "batch_norm": "norm",
    "lstm": "recurrent",
    "depthwise_conv": "depthwise",
    **dict.fromkeys(("group_norm", "instance_norm", "layer_norm", "rms_norm"), "norm"),
    **dict.fromkeys(("gru", "rnn"), "recurrent"),
}
# These have programs and kernels, but replace no layer, so no rule can name them.
WITHOUT_LAYERS = {"unroll": "recurrent.unroll"}


@cache
def kind_named(name: str) -> Kind:
    if not (family := FAMILIES.get(name) or WITHOUT_LAYERS.get(name)):
        raise FormulaError(f"unknown kind {name!r}; the kinds are {', '.join(FAMILIES)}")
    kinds: tuple[Kind, ...] = import_module(f"{__name__}.{family}.kind").KINDS
    return next(kind for kind in kinds if kind.name == name)


def all_kinds() -> list[Kind]:
    return [kind_named(name) for name in FAMILIES]
