"""The part of a step that has no batch axis. It runs once a call, as plain ATen operations.

Before the loop that is the work on weights. After it, that is autograd's way back to them from sums over all
rows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from layerswap.backends.eager import without_autocast


@dataclass(frozen=True)
class Named:
    """Among an operation's arguments: an input, a sum, or the result of an earlier operation."""

    name: str


class Operation(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    reads: tuple[str, ...]


@dataclass
class Once:
    operations: dict[str, Operation] = field(default_factory=dict)

    def add(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Named:
        reads: list[str] = []
        map_aggregate((args, kwargs), lambda arg: reads.append(arg.name) if isinstance(arg, Named) else None)
        self.operations[name := f"once {len(self.operations)}"] = Operation(
            function, args, kwargs, tuple(reads)
        )
        return Named(name)

    def plan(self, wanted: Collection[str]) -> tuple[list[str], list[str]]:
        """The operations that `wanted` take, in order, and what those read from outside."""
        needed = set(wanted)
        for name in reversed(self.operations):
            needed.update(self.operations[name].reads if name in needed else ())
        return [name for name in self.operations if name in needed], sorted(needed - self.operations.keys())

    def evaluate(
        self, order: Sequence[str], wanted: Sequence[str], given: Mapping[str, Tensor], device: torch.device
    ) -> list[Tensor]:
        values = dict(given)

        def actual(arg: Any) -> Any:
            return values[arg.name] if type(arg) is Named else device if type(arg) is torch.device else arg

        with without_autocast(device.type):
            for name in order:
                function, args, kwargs, _ = self.operations[name]
                values[name] = function(*map_aggregate(args, actual), **map_aggregate(kwargs, actual))
        return [values[name].contiguous() for name in wanted]
