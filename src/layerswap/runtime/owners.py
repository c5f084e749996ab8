"""The bindings of programs that belong to no swapped layer, listed under the modules that run them."""

from __future__ import annotations

import weakref

from torch import nn

from layerswap.runtime.binding import Binding
from layerswap.trace.program import Source

_MOST = 256  # for each module
_Bindings = dict[tuple[Source, str, bool], Binding]
_by_owner: weakref.WeakKeyDictionary[nn.Module, _Bindings] = weakref.WeakKeyDictionary()
_without_owner: _Bindings = {}


def binding(owner: nn.Module | None, source: Source, backend: str, strict: bool) -> Binding:
    known = _without_owner if owner is None else _by_owner.get(owner) or _by_owner.setdefault(owner, {})
    if (key := (source, backend, strict)) not in known:
        if len(known) >= _MOST:
            del known[next(iter(known))]
        known[key] = Binding(source, None, backend, strict)
    return known[key]


def bindings_of(module: nn.Module) -> dict[str, list[Binding]]:
    """By the name of their formula, oldest first."""
    found: dict[str, list[Binding]] = {}
    for one in list(_by_owner.get(module, {}).values()):
        found.setdefault(one.formula.name, []).append(one)
    return found
