"""The modules in whose `forward` a layer may put off its work. Nothing pending outlives that call."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from layerswap.fold import sequences
from layerswap.fold.scopes import Scope
from layerswap.torch_private.compiling import dynamo_callback
from layerswap.torch_private.modes import function_modes_active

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
