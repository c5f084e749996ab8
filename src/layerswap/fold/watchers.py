"""What could tell a fold from the separate calls: hooks, modes and tracers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from layerswap.layers.intercept import is_interceptor
from layerswap.runtime.recall import note, recall
from layerswap.torch_private.modes import (
    function_modes,
    function_modes_active,
    is_exporting,
    is_traced_or_transformed,
)
from layerswap.torch_private.modules import global_module_hooks
from layerswap.torch_private.recomputing import checkpoints, in_checkpoint

_GLOBAL_HOOKS = global_module_hooks()
_enabled = ContextVar("enabled", default=True)


@contextmanager
def unfolded() -> Iterator[None]:
    """Run each layer in this block on its own."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_watched() -> bool:
    """Whether anything expects to see every module or every operation."""
    if is_exporting() if is_dynamo_compiling() else is_traced_or_transformed() or not _enabled.get():
        return True
    return any(_GLOBAL_HOOKS) or (function_modes_active() and not all(map(is_interceptor, function_modes())))


def is_hooked(module: nn.Module, entered: bool = True) -> bool:
    """Pre-hooks see only what enters. Ours, which count calls, read nothing."""
    own = module.__dict__  # a module's attributes are slow to read
    if own["_forward_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    if "forward" in own or own.get("_compiled_call_impl") is not None:
        return True
    if not (entered and own["_forward_pre_hooks"]):
        return False
    homes = [str(getattr(hook, "__module__", "")) for hook in own["_forward_pre_hooks"].values()]
    return not all(home.startswith("layerswap.") for home in homes)


def decider() -> Callable[[Hashable, bool], bool] | None:
    """Within a checkpoint, what makes each answer of a recomputation that of its forward. Otherwise None.

    The recomputation must save the same tensors, though a hook or a mode may have come or gone since.
    """
    if is_dynamo_compiling() or not in_checkpoint():
        return None
    around = checkpoints()

    def decide(key: Hashable, answer: bool) -> bool:
        earlier = recall(around, key)
        answer = answer if earlier is None else earlier
        for checkpoint in around.running:
            note(checkpoint, key, answer)
        return answer

    return decide
