"""Scan functions that a layer can reach by a way which its copied methods do not follow.

The formula would run in one of its scans and the stock maths in another, so the layer is skipped.
"""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerswap.kinds.scan.published import package_of
from layerswap.kinds.scan.redirect import (
    LIBRARIES,
    Reached,
    inner_of,
    instructions_of,
    is_code,
    names_in,
    wraps_a_function,
)
from layerswap.kinds.scan.table import FORMS

# A replaced `forward` is audited.
# The `kernels` package only looks up its tables for a global, which is copied.
_HANDLED = {"forward", "_kernel_funcs"}
_CALLED_UNNAMED = {"__init__", "__call__", "__getitem__", "forward", "backward"}


class Stray(NamedTuple):
    scan: str  # the function's name
    why: str


def _stray(scan: str, place: str) -> Stray:
    return Stray(scan, f"it reaches {scan} through {place}; call it as a global")


def stray_in_code(reached: Reached) -> Stray | None:
    """One behind a default argument, a class, a container or an object in that code."""
    for function in reached.refers:
        if isinstance(function, FunctionType) and package_of(function) not in LIBRARIES | {"kernels"}:
            if texts := _names_and_texts(function) - names_in(function):
                return _stray(min(texts), f"getattr in {function.__name__}")
            for place, value in _unfollowed(function):
                if stray := stray_behind(value, names_in(function), f"{place} in {function.__name__}"):
                    return stray
    return None


def stray_in_attributes(module: nn.Module, names: set[str], is_layer: bool) -> Stray | None:
    """One behind an attribute of these `names`. Unless the module has other scans, only callables count."""
    for name in sorted(vars(module).keys() & names - _HANDLED):
        value = vars(module)[name]
        is_searched = is_layer or isinstance(value, FunctionType | MethodType | partial)
        if is_searched and (stray := stray_behind(value, names, f"its attribute {name!r}")):
            return stray
    return None


def _unfollowed(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield "a default argument", (function.__defaults__, function.__kwdefaults__)
    steps = [step for step in instructions_of(function) if step.opname != "EXTENDED_ARG"]
    # `super(Layer, self)` finds the copies, but `Layer.forward(self, x)` does not.
    used = {step.argval for before, step in pairwise(steps) if before.argval != "super"}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = {name: cell.cell_contents for name, cell in cells if cell != CellType() and name != "__class__"}
    scope |= {name: function.__globals__[name] for name in names_in(function) & function.__globals__.keys()}
    waiting = [(name, value) for name, value in scope.items() if name in used]
    for name, value in waiting:
        if isinstance(value, ModuleType) and name.count(".") < 3:
            waiting += [(f"{name}.{n}", one) for n, one in _members(value, names_in(function)).items()]
        elif isinstance(value, partial):
            yield name, (value.args, value.keywords)
        elif not is_code(value):
            yield name, value


def stray_behind(start: Any, names: set[str], place: str) -> Stray | None:
    """A scan function to which `start` leads, by attributes of these `names`."""
    waiting, seen = [(start, names)], dict[int, Any]()
    while waiting:
        value, names = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            if value.__name__ in FORMS:
                return _stray(value.__name__, place)
            names = names if package_of(value) in LIBRARIES else _names_and_texts(value)
        waiting += [(one, names) for one in _within(value, names)]
    return None


def _within(value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        scope = {} if package_of(value) in LIBRARIES else value.__globals__
        return [*cells, value.__defaults__, value.__kwdefaults__, *map(scope.get, names)]
    if isinstance(value, nn.Module):  # any other is a layer of its own
        return [inner_of(value)] if wraps_a_function(value) else []
    if isinstance(value, type | ModuleType):
        is_layer = isinstance(value, type) and issubclass(value, nn.Module)
        return [*_members(value, names if is_layer else names | _CALLED_UNNAMED).values()]
    # Containers, partials, methods, properties, caches and the user's own objects.
    return [] if isinstance(value, Tensor | FrameType) else gc.get_referents(value)


def _members(owner: type | ModuleType, names: set[str]) -> dict[str, Any]:
    home = owner.__name__ if isinstance(owner, ModuleType) else str(owner.__module__)
    if home.partition(".")[0] in LIBRARIES:
        return {}
    return {name: one for name in names if (one := inspect.getattr_static(owner, name, None)) is not None}


def _names_and_texts(function: FunctionType) -> set[str]:
    """`getattr` takes a name as a text."""
    texts = {step.argval for step in instructions_of(function) if isinstance(step.argval, str)}
    return names_in(function) | (texts & FORMS.keys() if "getattr" in names_in(function) else set())
