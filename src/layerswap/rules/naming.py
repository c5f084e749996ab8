"""The text by which a rule file names a formula, a class or a factory."""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from layerswap.builtin import FORMULAS
from layerswap.formula import Formula
from layerswap.loading import load_attribute, split_spec

LOCAL = "<local>"  # in a saved config, before the name of what cannot be imported
NAMESAKE = "'"  # after such a name, once for each other object that took it earlier
_loaded: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def load_named(spec: str, base: Path) -> object:
    """`load_attribute`, remembering the name in a form that holds in any folder."""
    found = load_attribute(spec, base)
    source, attribute = split_spec(spec)
    if source.endswith(".py"):
        source = (base / Path(source).expanduser()).resolve().as_posix()
    with suppress(TypeError):  # it has no hash, or takes no weak reference
        _loaded[found] = f"{source}:{attribute}"
    return found


def loaded_as(spec: str) -> object:
    """What `load_named` last gave for this name, or None."""
    return next((found for found, name in reversed(list(_loaded.items())) if name == spec), None)


def look_up(found: object, path: str) -> object:
    """The attribute at a dotted `path`, or None. Not by getattr, for which a lazy package would import."""
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def name_of(use: Any) -> str | None:
    """What `use:` takes to mean this very object. None for a lambda, or what a function defined."""
    if isinstance(use, Formula) and use.origin and use.origin.fn is use.fn:  # `match:` gives the kind
        use = use.origin
    if isinstance(use, Formula) and FORMULAS.get(use.name) is use:
        return use.name
    with suppress(TypeError, KeyError):
        return _loaded[use]
    defined = use.fn if isinstance(use, Formula) else use
    home = getattr(defined, "__module__", None) or ""
    if (module := sys.modules.get(home)) is None:
        return None
    for path in (getattr(defined, "__qualname__", ""), *vars(module)):
        if look_up(module, path) is use:
            return f"{home}:{path}"
    return None
