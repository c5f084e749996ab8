"""Undo what a step changes while it is traced.

A kernel would not change it at each step, as the loop does.
"""

from __future__ import annotations

import dis
import gc
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerswap.frames import is_library
from layerswap.kinds.recurrent.unroll.nests import leaves

_MOST_OBJECTS = 200_000
_LONGEST = 1000  # containers with more items are watched, but their items are not
_MISSING = object()
_LAZY = ("__annotations__", "__slotnames__")  # Python adds them to a class that is inspected or copied
_CACHED: Any = type(cache(len))
_HOLDERS = (tuple, MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)


class Change(NamedTuple):
    name: str  # of the attribute or variable
    in_module: bool
    was_tensor: bool = False


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


class Snapshot:
    """A shallow copy of every container that `roots` lead to, nearest first."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.copies: list[tuple[Any, Any, Change]] = []
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self.registries: set[int] = set()  # the dicts of installed packages, which fill them as they are used
        self.caches: list[tuple[Any, int]] = []
        queue, seen = deque((root, Change("", False)) for root in roots), dict[int, Any]()
        while queue and len(seen) < _MOST_OBJECTS:
            value, owner = queue.popleft()
            if id(value) not in seen and not isinstance(value, Tensor | str | int | float | CodeType):
                seen[id(value)] = value
                queue.extend(self._inside(value, owner))

    def _inside(self, value: Any, owner: Change) -> Iterator[tuple[Any, Change]]:
        if isinstance(value, FunctionType):
            yield getattr(value, "__wrapped__", None), owner
            if is_library(str(value.__globals__.get("__name__"))):
                return
            yield from self._globals(value)
            yield from zip(
                value.__closure__ or (), (Change(n, False) for n in value.__code__.co_freevars), strict=True
            )
            yield (value.__defaults__, value.__kwdefaults__), owner
        elif isinstance(value, _CACHED):
            self.caches.append((value, value.cache_info().misses))
            yield value.__wrapped__, owner
        elif isinstance(value, type | ModuleType):
            if isinstance(value, type) and not is_library(value.__module__):
                self.copies.append((value, _contents(value), owner))
                yield from ((item, Change(name, False)) for name, item in vars(value).items())
                yield value.__bases__, owner
        elif isinstance(value, dict | list | set | deque | CellType):
            self.copies.append((value, items := _contents(value), owner))
            if len(items) <= _LONGEST:
                named = items.items() if isinstance(items, dict) else (("", item) for item in items)
                yield from ((item, owner._replace(name=owner.name or str(key))) for key, item in named)
        elif isinstance(value, nn.Module | SimpleNamespace | Namespace) or not is_library(
            type(value).__module__
        ):
            yield getattr(value, "__dict__", None), Change("", isinstance(value, nn.Module))
            yield from ((item, owner) for item in gc.get_referents(value))  # its class and its slots
        elif isinstance(value, _HOLDERS) and len(parts := gc.get_referents(value)) <= _LONGEST:
            yield from ((item, owner) for item in parts)

    def _globals(self, function: FunctionType) -> Iterator[tuple[Any, Change]]:
        """Those that it names, in its own module and in the user's others."""
        names, scopes = _names(function.__code__), [function.__globals__]
        for scope in scopes:
            for name in names:
                self.globals.append((scope, name, found := scope.get(name, _MISSING)))
                if isinstance(found, dict) and _is_installed(scope):
                    self.registries.add(id(found))
                yield found, Change(name, False)
                is_users = isinstance(found, ModuleType) and not is_library(found.__name__)
                if is_users and all(vars(found) is not known for known in scopes):
                    scopes.append(vars(found))

    def restore(self) -> list[Change]:
        changes = []
        for cached, misses in self.caches:
            if cached.cache_info().misses != misses:  # it may now hold a fake tensor
                cached.cache_clear()
        for scope, name, before in self.globals:
            if scope.get(name, _MISSING) is not before:
                changes.append(Change(name, False))
                scope.pop(name) if before is _MISSING else scope.update({name: before})
        for container, before, owner in self.copies:
            now = _contents(container)
            if isinstance(before, dict):
                keys = [
                    key for key in {*before, *now} if before.get(key, _MISSING) is not now.get(key, _MISSING)
                ]
                if id(container) in self.registries and not any(
                    key in before or _has_tensor(now[key]) for key in keys
                ):
                    continue
                own = [
                    Change(str(key), owner.in_module, isinstance(before.get(key), Tensor) and not owner.name)
                    if owner.name in ("", "_buffers", "_parameters", "_modules")
                    else owner
                    for key in keys
                ]
            else:
                own = [owner] * ([*map(id, before)] != [*map(id, now)])
            if own:
                changes += own
                _refill(container, before)
        return changes


def _is_installed(scope: dict[str, Any]) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(scope.get("__file__") or "").parts)


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor | nn.Module) for leaf in leaves(value))


def _contents(container: Any) -> Any:
    if isinstance(container, CellType):
        return [] if container == CellType() else [container.cell_contents]
    if isinstance(container, type):
        return {name: item for name, item in vars(container).items() if name not in _LAZY}
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, type):
        for name in _contents(container).keys() - items.keys():
            delattr(container, name)
        for name in (name for name, item in items.items() if vars(container).get(name, _MISSING) is not item):
            setattr(container, name, items[name])
    elif not isinstance(container, CellType):
        container.clear()
        container.update(items) if isinstance(container, dict | set) else container.extend(items)
    elif items:
        container.cell_contents = items[0]
    else:
        del container.cell_contents


def line_of(name: str, codes: Iterable[CodeType]) -> tuple[bool, str] | None:
    """Whether `codes` assign to `name`, and where; or failing that, where they use it."""
    uses = [
        (
            one.opname.startswith("STORE") or one.opname == "LOAD_CONST",
            f"{code.co_filename}:{one.positions.lineno}",
        )
        for code in codes
        for one in dis.get_instructions(code)
        if one.argval == name and one.positions
    ]
    return max(uses, key=lambda use: use[0], default=None)
