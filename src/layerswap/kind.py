"""A kind of layer, such as `batch_norm`, and how to find one by its name.

Each part of the package says what it asks of a kind in a subclass of its own, such as `TracedKind` for the
tracer. The families in `kinds/` implement those, so no part has to import a family.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence
from functools import cache
from typing import ClassVar, Self

from layerswap.errors import FormulaError

FIRST_KINDS = ("batch_norm", "lstm", "depthwise_conv")  # stored programs and rules treat these apart

_providers: list[Callable[[], Sequence[Kind]]] = []


def provide(kinds: Callable[[], Sequence[Kind]]) -> None:
    """`kinds` is called when a kind is first asked for, so that `import layerswap` need not import torch."""
    _providers.append(kinds)


@cache
def _by_name() -> dict[str, Kind]:
    return {kind.name: kind for kinds in _providers for kind in kinds()}


class Kind(ABC):
    name: ClassVar[str]
    numbers: ClassVar[tuple[str, ...]] = ()  # the run-time numbers that a layer passes

    @classmethod
    def all(cls) -> list[Self]:
        """The kinds that serve this part of the package."""
        return [kind for kind in _by_name().values() if isinstance(kind, cls)]

    @classmethod
    def named(cls, name: str) -> Self:
        if not isinstance(kind := _by_name().get(name), cls):
            names = ", ".join(known.name for known in cls.all())
            raise FormulaError(f"unknown kind {name!r}; the kinds are {names}")
        return kind
