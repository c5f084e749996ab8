"""Whether a rule applies to a layer, and if not, why."""

from __future__ import annotations

import builtins
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch

MATCH_KEYS = ("kind", "name", "type", "after", "before")


class Neighbour(Protocol):
    """A node next to a layer in the graph."""

    @property
    def name(self) -> str: ...
    @property
    def types(self) -> tuple[str, ...]:
        """The names of a module's class and its bases, or the name of a function."""


class Candidate(Protocol):
    """A module or functional call that a rule might match."""

    @property
    def name(self) -> str: ...
    @property
    def aliases(self) -> Sequence[str]:
        """The other names under which it is registered."""

    @property
    def kind(self) -> str | None: ...
    @property
    def module(self) -> object: ...
    @property
    def after(self) -> Sequence[Neighbour]:
        """What it comes after: the nodes whose results it reads."""

    @property
    def before(self) -> Sequence[Neighbour]:
        """What it comes before: the nodes that read its result."""

    def attribute(self, key: str) -> Any:
        """The value of an attribute, or `AttributeError`."""


@dataclass(frozen=True)
class Match:
    """Tests that must all hold. Each tuple lists alternatives, and an empty one tests nothing."""

    kind: str | None = None
    name: tuple[str, ...] = ()
    type: tuple[str | builtins.type, ...] = ()
    after: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def miss(self, candidate: Candidate) -> str | None:
        """The first reason why `candidate` does not match, or None if it does."""
        return next((reason for _, reason in self.failures(candidate)), None)

    def names_class(self, cls: builtins.type) -> bool:
        return any(_is_class(cls, wanted) for wanted in self.type)

    def failures(self, candidate: Candidate) -> Iterator[tuple[str, str]]:
        """The key and the reason of each test that `candidate` fails."""
        cls = type(candidate.module)
        if self.kind and candidate.kind != self.kind:
            yield "kind", f"it is a {candidate.kind or cls.__name__} layer, not {self.kind}"
        if self.type and not any(map(self.names_class, cls.__mro__)):
            yield "type", f"its type is {cls.__name__}, not {_either(self.type)}"
        names = (candidate.name, *candidate.aliases)
        if self.name and not any(_fits(name, glob) for name in names for glob in self.name):
            yield "name", f"its name does not fit {_either(self.name)}"
        for key, wanted in self.attributes.items():
            try:
                actual = candidate.attribute(key)
            except AttributeError:
                yield key, f"it has no attribute {key!r}"
                continue
            if not _equal(actual, wanted):
                shown = "a tensor" if isinstance(actual, torch.Tensor) else repr(actual)
                yield key, f"its {key} is {shown}, not {wanted!r}"
        for side, patterns in (("after", self.after), ("before", self.before)):
            if patterns and (reason := _neighbour_miss(side, patterns, getattr(candidate, side))):
                yield side, reason

    def __str__(self) -> str:
        tests = [f"kind: {self.kind}"] if self.kind else []
        tests += [f"{key}: {_either(getattr(self, key))}" for key in MATCH_KEYS[1:] if getattr(self, key)]
        tests += [f"{key}: {value!r}" for key, value in self.attributes.items()]
        return "{" + ", ".join(tests) + "}"


def _either(alternatives: Sequence[str | type]) -> str:
    return " or ".join(repr(getattr(one, "__name__", one)) for one in alternatives)


def _fits(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)  # a name may itself hold brackets


def _is_class(cls: type, wanted: str | type) -> bool:
    if not isinstance(wanted, str):
        return cls is wanted
    if wanted in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}"):
        return True
    # A public path such as torch.nn.ReLU. Nothing is imported: the class of a live layer is loaded already.
    home, _, name = wanted.replace(":", ".").rpartition(".")
    module = sys.modules.get("torch.nn" if home == "nn" else home)
    return name == cls.__name__ and getattr(module, name, None) is cls


def _neighbour_miss(side: str, patterns: Sequence[str], neighbours: Sequence[Neighbour]) -> str | None:
    # Case is ignored in types, so that ReLU stands for the module and the function alike.
    types = {re.sub(r"^(torch\.)?(nn\.)?(functional\.|F\.)?", "", pattern).lower() for pattern in patterns}
    for neighbour in neighbours:
        if types & {name.lower() for name in neighbour.types}:
            return None
        if any(_fits(neighbour.name, pattern) for pattern in patterns):
            return None
    if not neighbours:
        return f"it is not known to come {side} any layer or function"
    found = ", ".join(f"{one.name} ({one.types[0]})" if one.types else one.name for one in neighbours)
    return f"it comes {side} {found}, not {_either(patterns)}"


def _equal(actual: Any, wanted: Any) -> bool:
    """Equality as a rule means it: `7` is `(7, 7)`, and `bias: true` asks whether there is one."""
    if isinstance(actual, torch.Tensor):
        return wanted is True
    if actual is None:
        return wanted is None or wanted is False
    many, wants_many = isinstance(actual, list | tuple), isinstance(wanted, list | tuple)
    if many and wants_many:
        return len(actual) == len(wanted) and all(map(_equal, actual, wanted))
    if many:
        return bool(actual) and all(_equal(one, wanted) for one in actual)
    if wants_many:
        return bool(wanted) and all(_equal(actual, one) for one in wanted)
    if isinstance(actual, float) and isinstance(wanted, int | float):
        return math.isclose(actual, wanted, rel_tol=1e-9)  # momentum is often written 1 - 0.99
    return (actual == wanted) is True
