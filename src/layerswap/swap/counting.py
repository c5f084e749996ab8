"""Counting the calls of a module that replaced a layer. Its class stays the user's, so a hook does it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from layerswap.runtime.overrides import overrides

_COUNT = "_layerswap_count"
_SCRIPTING = "__prepare_scriptable__"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


# Saved models name `Count`, its method and `count_call`: keep their names and arguments.
class Count:
    def __init__(self, module: nn.Module | None) -> None:
        self.calls = 0
        self.module = weakref.ref(self if module is None else module)  # a cycle would hold its memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Count, (self.module(),)  # a copy has not run, as with a formula

    def for_scripting(self) -> Any:
        """TorchScript would try to compile the hook."""
        module: Any = self.module()
        stop(module)
        return getattr(module, _SCRIPTING, lambda: module)()


def count_call(module: nn.Module, args: tuple[Any, ...]) -> None:
    # In a compiled graph the count would be a constant, and each call would compile again.
    if torch.compiler.is_compiling() or (args and isinstance(args[0], fx.Proxy)):
        return
    if overrides().counting and (count := vars(module).get(_COUNT)):
        count.calls += 1


def start(module: nn.Module) -> None:
    stop(module)
    count = Count(module)
    vars(module).update({_COUNT: count, _SCRIPTING: count.for_scripting})
    module.register_forward_pre_hook(count_call)


def stop(module: nn.Module) -> None:
    if vars(module).pop(_COUNT, None):
        del vars(module)[_SCRIPTING]
        remove_pre_hooks(module, lambda hook: hook is count_call)


def calls(module: nn.Module) -> int | None:
    """None if they are not counted."""
    count = vars(module).get(_COUNT)
    return count.calls if count else None


def remove_pre_hooks(module: nn.Module, test: Callable[[Any], bool]) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if test(hook)]:
        del hooks[key]


def users_hooks(module: object) -> list[Any]:
    hooks = [hook for table in _HOOKS for hook in getattr(module, table, {}).values()]
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("layerswap.")]
