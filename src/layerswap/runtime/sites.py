"""The bindings of programs that belong to no swapped layer, listed under the modules that run them."""

from __future__ import annotations

import weakref

from torch import nn

from layerswap.runtime.binding import Binding
from layerswap.trace.program import Source

_MOST = 256  # for each module
Site = dict[tuple[Source, str, bool], Binding]
_sites: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()
_homeless: Site = {}


def binding(owner: nn.Module | None, source: Source, backend: str, strict: bool) -> Binding:
    site = _homeless if owner is None else _sites.get(owner) or _sites.setdefault(owner, {})
    if (key := (source, backend, strict)) not in site:
        if len(site) >= _MOST:
            del site[next(iter(site))]
        site[key] = Binding(source, None, backend, strict)
    return site[key]


def bindings_of(module: nn.Module) -> dict[str, list[Binding]]:
    """By the name of their formula, oldest first."""
    found: dict[str, list[Binding]] = {}
    for one in list(_sites.get(module, {}).values()):
        found.setdefault(one.formula.name, []).append(one)
    return found
