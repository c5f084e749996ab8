"""Read a formula's globals and closures once, so that later traces and the eager back end see the same."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import dis
from collections import OrderedDict, defaultdict
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from layerswap.bytecode import instructions_of
from layerswap.formula import Formula

_STORES = {"STORE_SUBSCR", "STORE_ATTR"}
_CHANGING = {"append", "extend", "insert", "update", "setdefault", "pop", "clear"}


def freeze(formula: Formula) -> Formula:
    """A copy whose function, and the helpers it calls from its own module, keep today's values."""
    return _frozen(formula, None, {})  # type: ignore[no-any-return]


def _snapshot(value: Any, home: dict[str, Any] | None, done: dict[Any, Any]) -> Any:
    """Like `_frozen`, but also copies the containers that settings are kept in."""
    if id(value) in done:
        return done[id(value)]
    if type(value) is tuple:
        return tuple(_snapshot(item, home, done) for item in value)
    if type(value) in (dict, OrderedDict, defaultdict) or (type(value) is list and value):
        done[id(value)] = twin = entries = copy.copy(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | Formula):
        done[id(value)] = twin = copy.copy(value)
        for name in {*getattr(value, "__dict__", ()), *(field.name for field in dataclasses.fields(value))}:
            if hasattr(value, name):
                object.__setattr__(twin, name, _snapshot(getattr(value, name), home, done))
        return twin
    elif isinstance(value, SimpleNamespace | argparse.Namespace):
        done[id(value)] = twin = copy.copy(value)
        entries = vars(twin)
    else:
        return _frozen(value, home, done)
    for key in list(entries) if isinstance(entries, dict) else range(len(entries)):
        entries[key] = _snapshot(entries[key], home, done)
    return twin


def _needed(scope: dict[str, Any], steps: list[dis.Instruction]) -> dict[str, Any]:
    """A copy without the data that the code does not name, which it would keep alive for ever."""
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    return {
        name: value
        for name, value in scope.items()
        if name in names
        or name.startswith("__")
        or isinstance(value, ModuleType | FunctionType | type)
        or not names.isdisjoint({"globals", "eval"})
    }


def _frozen(value: Any, home: dict[str, Any] | None, done: dict[Any, Any]) -> Any:
    if isinstance(value, Formula):
        return dataclasses.replace(value, fn=_frozen(value.fn, getattr(value.fn, "__globals__", None), done))
    is_apply = isinstance(value, MethodType | BuiltinMethodType) and value.__name__ == "apply"
    owner = value.__self__ if is_apply else None
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        # `ste = Round.apply` would slip past the eager back end, which adapts `Round` while it runs.
        return lambda *args, **kwargs: owner.apply(*args, **kwargs)
    if not isinstance(value, FunctionType) or value.__globals__ is not home:
        return value
    if value in done:
        return done[value]
    code, steps = value.__code__, instructions_of(value)
    written = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    # A function that assigns to an outer name must keep sharing it.
    shares = any(step.opname == "STORE_GLOBAL" for step in steps)
    scope = value.__globals__ if shares else _needed(value.__globals__, steps)
    # So must one that writes to a container, such as a log of what it saw.
    writes = any(step.opname in _STORES for step in steps) or not _CHANGING.isdisjoint(code.co_names)
    read = _frozen if writes else _snapshot
    old = value.__closure__ or ()
    cells = tuple(c if name in written else CellType() for name, c in zip(code.co_freevars, old, strict=True))
    done[value] = twin = FunctionType(code, scope, value.__name__, value.__defaults__, cells)
    twin.__kwdefaults__, twin.__doc__ = value.__kwdefaults__, value.__doc__
    vars(twin).update(vars(value))
    for before, cell in zip(old, cells, strict=True):
        if cell is not before and before != CellType():
            cell.cell_contents = read(before.cell_contents, home, done)
    if not shares:
        for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & scope.keys():
            scope[name] = read(scope[name], home, done)
    return twin
