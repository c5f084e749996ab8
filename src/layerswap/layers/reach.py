"""What a module's code can reach, read from its bytecode without running it.

This errs toward finding too much. It tells which few modules need a trace, and which methods need watching.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from inspect import getattr_static
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from layerswap.layers.base import Swapped
from layerswap.layers.classes import LayerClass, without
from layerswap.layers.kind import LayerKind

_NAMES = {name: kind.name for kind in LayerKind.all() for name in kind.function_names}
# Called as `nn.BatchNorm2d.forward(self, x)`, these go around the swapped class.
_STOCK_FORWARDS = [stock.forward for kind in LayerKind.all() if kind.hooks_forward for stock in kind.layers]
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "layerswap"}
_DEPTH = 8


@dataclass
class Reach:
    kinds: set[str] = field(default_factory=set)  # of the stock functions that are called
    attributes: set[tuple[str, ...]] = field(default_factory=set)  # ("a", "b") for self.a.b
    names: set[str] = field(default_factory=set)  # attributes read from anything else, and "super"
    defined: bool = False  # whether there is any code but torch's own
    callees: list[FunctionType] = field(default_factory=list)
    functions: set[FunctionType] = field(default_factory=set)  # all that were read
    held_kinds: set[str] = field(default_factory=set)  # those of `kinds` that attributes' functions call


def users_class(module: nn.Module) -> Any:
    """The class that `module` had before any swap, or would have without the formula it was built with."""
    cls: Any = type(module)
    while hasattr(cls, "_layerswap_parts"):
        cls = cls._layerswap_parts[0]
    return without(cls, Swapped) if isinstance(cls, LayerClass) else cls


def reach_of(module: nn.Module) -> Reach:
    """What `forward` reaches, through the class's methods and through functions that `module` holds."""
    cls = users_class(module)
    reach = method_reach(cls, "forward", "_conv_forward")
    plain = vars(module)  # which holds no children
    held = [plain[path[0]] for path in reach.attributes if callable(plain.get(path[0]))]
    if not held:
        return reach
    extra = Reach()
    for value in held:
        _note(value, extra)
    inner = _gather(cls, extra.callees)
    kinds, functions = extra.kinds | inner.kinds, reach.functions | inner.functions
    return replace(reach, kinds=reach.kinds | kinds, defined=True, functions=functions, held_kinds=kinds)


@lru_cache(maxsize=4096)
def method_reach(cls: type, *names: str) -> Reach:
    return _gather(cls, [function for name in names for function in _definitions(cls, name)])


@lru_cache(maxsize=4096)
def methods(cls: type) -> list[str]:
    """The plain methods that `cls` adds to torch's own."""
    bases = [base for base in cls.__mro__ if not (_is_stock(base) or _is_ours(base))]
    names = {name for base in bases for name in vars(base) if not name.startswith("__")}
    return sorted(name for name in names if isinstance(getattr_static(cls, name), FunctionType))


def methods_that_call(cls: type) -> list[str]:
    return [name for name in methods(cls) if method_reach(cls, name).kinds]


def _gather(cls: type, functions: list[FunctionType]) -> Reach:
    total, seen = Reach(defined=bool(functions)), set(functions)
    for _ in range(_DEPTH):
        found: list[FunctionType] = []
        for reach in map(_read, functions):
            total.kinds |= reach.kinds
            total.attributes |= reach.attributes
            total.names |= reach.names
            called = {path[0] for path in reach.attributes}
            called |= reach.names if "super" in reach.names else set()
            found += [*reach.callees, *(f for method in called for f in _definitions(cls, method))]
        functions = list(set(found) - seen)
        seen.update(functions)
    total.functions = seen
    return total


def _definitions(cls: type, name: str) -> list[FunctionType]:
    """The method, and those that it overrides for as long as each calls `super`."""
    found = []
    for base in cls.__mro__:
        value = vars(base).get(name)
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(value, FunctionType) and not _is_ours(base):
            if _is_stock(base):
                break
            found.append(value)
            if "super" not in _read(value).names and not hasattr(value, "__wrapped__"):
                break
    return found


def _is_ours(cls: type) -> bool:
    return "_layerswap_parts" in vars(cls) or cls.__module__.startswith(
        ("layerswap.layers.", "layerswap.kinds.")
    )


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith("torch.nn.modules.")


@lru_cache(maxsize=16384)
def _read(function: FunctionType) -> Reach:
    reach = Reach()
    scope = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            scope[name] = cell.cell_contents
    for value in (*scope.values(), *(function.__defaults__ or ()), getattr(function, "__wrapped__", None)):
        _note(value, reach)
    for root, *path in _chains(function.__code__):
        if root == "self":
            reach.attributes.update([tuple(path)] if path else [])
            continue
        reach.names.update(["super"] if root == "super" else [], path)
        value = scope.get(root, function.__globals__.get(root))
        if value is None and root in ("F", "torch", "nn", "functional") and path:  # imported in the function
            value = getattr(nn.functional, path.pop(), None)
        for name in path:
            if isinstance(value, ModuleType | type):
                value = _peek(value, name)
        _note(value, reach)
    return reach


def _peek(owner: ModuleType | type, name: str) -> object:
    if owner is getattr(torch, "_VF", None):
        return getattr(torch, name, None)
    # Not getattr: a lazy package would import whatever is asked of it.
    return next((vars(o)[name] for o in getattr(owner, "__mro__", [owner]) if name in vars(o)), None)


def _note(value: object, reach: Reach) -> None:
    value = value.func if isinstance(value, partial) else value
    if isinstance(value, nn.Module):  # transformers wraps functions in modules, to exchange them for kernels
        value = _peek(type(value), "forward")
    elif isinstance(value, MethodType):
        value = value.__func__
    elif callable(value) and not isinstance(value, FunctionType | BuiltinFunctionType | type):
        value = getattr_static(value, "__wrapped__", None) or _peek(type(value), "__call__")
    if isinstance(value, FunctionType | BuiltinFunctionType):
        package = (value.__module__ or "torch").partition(".")[0]
        if package == "torch" and value.__name__ in _NAMES:
            reach.kinds.add(_NAMES[value.__name__])
        elif isinstance(value, FunctionType) and (package not in _LIBRARIES or value in _STOCK_FORWARDS):
            reach.callees.append(value)


def _chains(code: CodeType) -> Iterator[list[str]]:
    """Each dotted name in the code, as its parts. One that starts from an expression starts with ''."""
    chain = [""]
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(value)
        elif op != "EXTENDED_ARG":
            if chain != [""]:
                yield chain
            if op == "LOAD_SUPER_ATTR":
                chain = ["", value]
            elif "LOAD_FAST" in op or op in ("LOAD_GLOBAL", "LOAD_DEREF"):
                chain = [value[-1] if isinstance(value, tuple) else value]
            else:
                chain = [""]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)
