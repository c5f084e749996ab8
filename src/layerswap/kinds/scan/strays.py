"""Scan functions that a layer can reach by a way which its copied methods do not follow.

The formula would run in one of its scans and the stock maths in another, so the layer is skipped.
"""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerswap.bytecode import closure_of, instructions_of, names_in
from layerswap.kinds.scan.published import package_of
from layerswap.kinds.scan.redirect import LIBRARIES, Reached, inner_of, is_code, wraps_a_function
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
            names = names_in(function)
            if texts := _scans_by_text(function, names) - names:
                return _stray(min(texts), f"getattr in {function.__name__}")
            for place, value in _unfollowed(function, names):
                if stray := stray_behind(value, names, f"{place} in {function.__name__}"):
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


def _unfollowed(function: FunctionType, names: set[str]) -> Iterator[tuple[str, Any]]:
    yield "a default argument", (function.__defaults__, function.__kwdefaults__)
    steps = [step for step in instructions_of(function) if step.opname != "EXTENDED_ARG"]
    # `super(Layer, self)` finds the copies, but `Layer.forward(self, x)` does not.
    used = {step.argval for before, step in pairwise(steps) if before.argval != "super"}
    scope = {name: value for name, value in closure_of(function).items() if name != "__class__"}
    scope |= {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    waiting = [(name, value) for name, value in scope.items() if name in used]
    for name, value in waiting:
        if isinstance(value, ModuleType) and name.count(".") < 3:
            waiting += [(f"{name}.{n}", one) for n, one in _members(value, names).items()]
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
            if package_of(value) not in LIBRARIES:
                names = names_in(value)
                names |= _scans_by_text(value, names)
        waiting += [(one, names) for one in _within(value, names)]
    return None


def _within(value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, FunctionType):
        scope = {} if package_of(value) in LIBRARIES else value.__globals__
        return [*closure_of(value).values(), value.__defaults__, value.__kwdefaults__, *map(scope.get, names)]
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


def _scans_by_text(function: FunctionType, names: set[str]) -> set[str]:
    """`getattr` takes a name as a text."""
    if "getattr" not in names:
        return set()
    return {step.argval for step in instructions_of(function) if isinstance(step.argval, str)} & FORMS.keys()
