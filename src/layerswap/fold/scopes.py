"""One call of a host: the layers' calls that it has put off, and those that have run."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn

from layerswap.fold.routes import Route
from layerswap.programs.call import Tensors
from layerswap.runtime import Binding
from layerswap.torch_private.recomputing import autograd_context


class LayerCall(NamedTuple):
    """The arguments of `runtime.run`."""

    binding: Binding
    tensors: Tensors
    training: bool
    settings: tuple[Hashable, ...]
    numbers: tuple[float, ...]


class Finished(NamedTuple):
    """A fold that ran to the end of its route."""

    route: Route
    call: LayerCall  # of the composed formula
    layers: tuple[Binding, ...]  # whose calls it stood for


class Scope:
    """One call of a host."""

    __slots__ = ("context", "finished", "host", "made", "outer", "waiting")

    def __init__(self, host: nn.Module, outer: Scope | None) -> None:
        self.host, self.outer, self.context = host, outer, autograd_context()
        self.waiting: dict[Any, None] = {}  # the `Work` that has not run yet, in order
        self.made: list[weakref.ref[Any]] = []  # each `Pending`
        self.finished: list[Finished] | None = None  # for a host that asks what ran

    def close(self) -> None:
        """What the `forward` kept gets its value, and a result that it dropped still moves buffers."""
        for made in self.made:
            if (kept := made()) is not None and "work" in vars(kept):
                kept.settle("the forward keeps the value between")
        for work in list(self.waiting):
            work.pending().settle("nothing reads its result")
