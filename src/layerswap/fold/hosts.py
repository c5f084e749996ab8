"""The modules whose methods hold folds. Each call chooses between the method and its rewritten copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from layerswap.fold.rewriting import rewritten
from layerswap.fold.running import Folder, runs_in_turn
from layerswap.fold.watchers import decider, is_watched
from layerswap.layers.classes import without
from layerswap.layers.intercept import Intercepting, intercepted
from layerswap.layers.reach import method_reach, methods
from layerswap.runtime.overrides import NO_OVERRIDES, overrides


# Saved models name this class: keep its name and module.
class Host(nn.Module):
    """A mixin that holds no state."""

    _layerswap_sequence: type  # its own class, if that is a plain sequence

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        base, mixin = vars(cls).get("_layerswap_parts", (None, None))
        if mixin is not Host:
            return
        users = without(base, Intercepting)
        if runs_in_turn(users) and users is base:
            cls._layerswap_sequence = base
        for name, copy in folding_methods(users).items():
            method = _choosing(users, name, copy)
            is_intercepted = getattr(base, name) is not getattr(users, name)
            setattr(cls, name, intercepted(method, name == "forward") if is_intercepted else method)


def folding_methods(cls: Any) -> dict[str, Callable[..., Any]]:
    """The copies of `forward` and of the methods that it calls, by name."""
    if runs_in_turn(cls):
        return {"forward": _in_turn}
    reached = method_reach(cls, "forward").functions
    own: dict[str, FunctionType] = {name: getattr(cls, name) for name in methods(cls)}
    copies = {name: rewritten(cls, method) for name, method in own.items() if method in reached}
    return {name: copy for name, copy in copies.items() if copy is not None}


def _in_turn(self: nn.Sequential, input: Any, *, _layerswap_folder: Folder) -> Any:
    return _layerswap_folder.done(_layerswap_folder.in_turn(self, input))


def _choosing(cls: type, name: str, copy: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(cls, name)
    code = original.__code__

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current, decide = getattr(cls, name), decider()
        folds = current is original and current.__code__ is code and not is_watched()  # it may be patched
        if folds if decide is None else decide((self, name), folds):
            replays = decide is None and not is_dynamo_compiling() and overrides() is NO_OVERRIDES
            return copy(self, *args, **kwargs, _layerswap_folder=Folder(decide, replays))
        return current(self, *args, **kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo limits the graphs of each code object
    return functools.update_wrapper(method, original)
