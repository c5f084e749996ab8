"""Adapting another package when it is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, adapt: Callable[[Any], object]) -> None:
    """Call `adapt` with the module `name`: now if it is loaded, or else as soon as it has run."""
    if (module := sys.modules.get(name)) is not None:
        adapt(module)
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder:
    def __init__(self, name: str, adapt: Callable[[Any], object]) -> None:
        self.name, self.adapt = name, adapt

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            return None
        stock = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            stock(module)
            if module.__name__ == name:  # one loader may serve a whole archive
                self.adapt(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]
