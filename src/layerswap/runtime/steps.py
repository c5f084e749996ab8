"""The runners of `ls.unroll`'s steps, listed under the modules that run them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

from layerswap.errors import warn
from layerswap.programs.call import CallKind
from layerswap.runtime.runner import Runner

_MOST = 256  # for each module


class StepRunner(Runner):
    layers: Sequence[int] = ()  # the ids of the swapped layers that are fused into the step

    def __init__(self, kind: CallKind[Any], name: str, backend: str, strict: bool) -> None:
        super().__init__(name, backend, strict)
        self.kind, self.warned = kind, set[str]()

    def warn(self, message: str, topic: str | None) -> None:
        if (topic or message) not in self.warned:
            self.warned.add(topic or message)
            warn(message)


_by_owner: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, StepRunner]] = weakref.WeakKeyDictionary()
_without_owner: dict[Hashable, StepRunner] = {}


def runners_under(owner: nn.Module | None) -> dict[Hashable, StepRunner]:
    known = _without_owner if owner is None else _by_owner.get(owner) or _by_owner.setdefault(owner, {})
    if len(known) > _MOST:
        del known[next(iter(known))]
    return known


def steps_of(module: nn.Module) -> dict[str, list[StepRunner]]:
    """By the name of their step, oldest first."""
    found: dict[str, list[StepRunner]] = {}
    for runner in list(_by_owner.get(module, {}).values()):
        found.setdefault(runner.name, []).append(runner)
    return found
