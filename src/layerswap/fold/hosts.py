"""The modules in whose `forward` a layer may put off its work. Nothing pending outlives that call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from layerswap.fold import sequences
from layerswap.torch_private import autograd_context, dynamo_callback, function_modes_active

if TYPE_CHECKING:
    from layerswap.fold.pending import Pending, Work


class Scope:
    """One call of a host."""

    __slots__ = ("context", "finished", "host", "made", "outer", "waiting")

    def __init__(self, host: nn.Module, outer: Scope | None) -> None:
        self.host, self.outer, self.context = host, outer, autograd_context()
        self.waiting: dict[Work, None] = {}  # what has not run yet, in order
        self.made: list[weakref.ref[Pending]] = []
        self.finished: list[sequences.Finished] | None = None  # for a host that asks what ran

    def close(self) -> None:
        """What the `forward` kept gets its value, and a result that it dropped still moves buffers."""
        for made in self.made:
            if (kept := made()) is not None and "work" in vars(kept):
                kept.settle("the forward keeps the value between")
        for work in list(self.waiting):
            work.pending().settle("nothing reads its result")


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)
_enabled = ContextVar("enabled", default=True)
innermost = _scope.get


@contextmanager
def unfolded() -> Iterator[None]:
    """Run each layer in this block on its own."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


# Saved models name this class: keep its name and module.
class Host(nn.Module):
    """A mixin that opens a `Scope` around the module's own `forward`. It holds no state."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        base, mixin = vars(cls).get("_layerswap_parts", (None, None))
        if mixin is Host:
            cls.forward = _scoped(base)


def _scoped(base: Any) -> Any:
    is_sequence = sequences.runs_in_turn(base)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or dynamo_callback() is not None or not _enabled.get():
            return base.forward(self, *args, **kwargs)
        token = _scope.set(scope := Scope(self, _scope.get()))
        try:
            if is_sequence and len(args) == 1 and not (kwargs or function_modes_active()):
                result = sequences.forward(self, scope, args[0])
            else:
                result = base.forward(self, *args, **kwargs)
        finally:
            _scope.reset(token)
        if scope.made:
            scope.close()
        return result

    forward.__code__ = forward.__code__.replace()  # Dynamo limits the graphs of each code object
    return functools.update_wrapper(forward, base.forward)
