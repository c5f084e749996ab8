"""The operations that can join the kernel of the layer before them, in every spelling."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each activation's name in torch.nn.functional, its module, and its arguments in order, with their defaults.
ACTIVATIONS: dict[str, tuple[type[nn.Module], dict[str, Any]]] = {
    "relu6": (nn.ReLU6, {}),
    "relu": (nn.ReLU, {}),
    "leaky_relu": (nn.LeakyReLU, {"negative_slope": 0.01}),
    "hardtanh": (nn.Hardtanh, {"min_val": -1.0, "max_val": 1.0}),
    "elu": (nn.ELU, {"alpha": 1.0}),
    "gelu": (nn.GELU, {"approximate": "none"}),
    "silu": (nn.SiLU, {}),
    "mish": (nn.Mish, {}),
    "hardswish": (nn.Hardswish, {}),
    "hardsigmoid": (nn.Hardsigmoid, {}),
    "sigmoid": (nn.Sigmoid, {}),
    "tanh": (nn.Tanh, {}),
}
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"add": torch.add, "maximum": torch.maximum}


# Saved models hold this class: keep the order of its fields.
class FoldStep(NamedTuple):
    """An activation, one of `BINARY`, or a norm that goes by the name of its formula."""

    name: str
    arguments: tuple[Any, ...] = ()
    is_norm: bool = False

    @property
    def is_binary(self) -> bool:
        return not self.is_norm and self.name in BINARY


ADD, RELU = FoldStep("add"), FoldStep("relu")
_RELU6 = FoldStep("hardtanh", (0, 6))  # as nn.ReLU6 spells it


def _spellings() -> dict[Any, tuple[str, bool]]:
    found: dict[Any, tuple[str, bool]] = {operator.add: ("add", False), operator.iadd: ("add", True)}
    for name in (*ACTIVATIONS, *BINARY, "max"):
        for home in (torch, F, Tensor):
            for suffix in ("", "_"):
                if function := getattr(home, name + suffix, None):
                    found[function] = "maximum" if name == "max" else name, bool(suffix)
    for name in (
        name + suffix for name in ACTIVATIONS for suffix in ("", "_")
    ):  # as exported graphs have them
        if hasattr(torch.ops.aten, name):
            found[getattr(torch.ops.aten, name).default] = name.rstrip("_"), name.endswith("_")
    return found


SPELLINGS = _spellings()  # each function's name, and whether it works in place


def step_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[FoldStep, bool] | None:
    """The step that a call is, if any, and whether it is in place. Its tensors are the first of `args`."""
    if (spelling := SPELLINGS.get(func)) is None or not args:
        return None
    name, in_place = spelling
    if name in BINARY:
        return (FoldStep(name), in_place) if len(args) == 2 and not kwargs else None
    defaults = ACTIVATIONS[name][1]
    given = dict(zip((*defaults, "inplace"), args[1:], strict=False), **kwargs)
    in_place = given.pop("inplace", in_place)
    if not (given.keys() <= defaults.keys() and all(type(v) in (int, float, str) for v in given.values())):
        return None
    step = FoldStep(name, tuple((defaults | given).values()))
    return FoldStep("relu6") if step == _RELU6 else step, bool(in_place)


def step_of_module(module: nn.Module) -> FoldStep | None:
    """Not for a subclass, which may compute anything."""
    if (bare := _MODULES.get(type(module))) is None or not ACTIVATIONS[bare.name][1]:
        return bare
    return FoldStep(bare.name, tuple([getattr(module, key) for key in ACTIVATIONS[bare.name][1]]))


def _code_of(name: str) -> tuple[tuple[Any, ...], ...]:
    """The homes, names and present values of all through which an activation reaches its kernel."""
    names = (name, name + "_", *["hardtanh"] * (name == "relu6"))
    places = [(ACTIVATIONS[name][0], "forward"), *((home, one) for home in (F, torch) for one in names)]
    found = [(home, one, getattr(home, one)) for home, one in places if hasattr(home, one)]
    return tuple(zip(*found, strict=True))


_MODULES = {cls: FoldStep(name) for name, (cls, _) in ACTIVATIONS.items()}
_CODE = {name: _code_of(name) for name in ACTIVATIONS}


def is_patched(step: FoldStep) -> bool:
    homes, names, originals = _CODE.get(step.name, ((), (), ()))
    return tuple(map(getattr, homes, names)) != originals


# Saved graphs name this function.
def activate(step: FoldStep, y: Tensor) -> Tensor:
    return getattr(F, step.name)(y, **dict(zip(ACTIVATIONS[step.name][1], step.arguments, strict=True)))  # type: ignore[no-any-return]
