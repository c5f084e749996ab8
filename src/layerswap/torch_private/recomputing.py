"""Autograd's engine and activation checkpointing, which calls a layer again within backward."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from layerswap.errors import LayerSwapError
from layerswap.torch_private import private

_saved_tensor_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")


def _innermost_checkpoint() -> object:
    hooks = _saved_tensor_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint" else None


def in_checkpoint() -> bool:
    """Whether what is saved now goes to a non-reentrant checkpoint, in its forward or its recomputation."""
    return _innermost_checkpoint() is not None


def recomputed_region() -> tuple[object, bool]:
    """A value that changes on entering a checkpoint, reentrant or not, or an `autograd.Function`."""
    return _innermost_checkpoint(), torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()


def entered_recomputed_region(since: str) -> bool:
    """Whether such a region began within the innermost call of the function `since`, compiled or not."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == since or f"resume_in_{since}_at" in frame.f_code.co_name:
            break
        if frame.f_globals.get("__name__") in ("torch.utils.checkpoint", "torch.autograd.function"):
            return True
    return False


class Checkpoints(NamedTuple):
    """Those around the running call. Each is an object that lives as long as its backward can still run.

    Any `autograd.Function` counts as one, since its backward may call a layer again.
    """

    running: Sequence[object] = ()  # whose forward is
    recomputed: object = None
    recomputation: object = None  # differs each time that checkpoint is recomputed


def checkpoints() -> Checkpoints:
    running, recomputed, recomputation = list[object](), None, None
    for pack in _pack_hooks():
        held = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals
        if "target_frame_ref" in held:
            recomputed, recomputation = held["target_frame_ref"](), pack
            break
        if "frame" not in held:
            raise LayerSwapError(f"the checkpoints of torch {torch.__version__} cannot be told apart")
        running.append(held["frame"])
    if recomputed is None and isinstance(node := torch._C._current_autograd_node(), BackwardCFunction):
        recomputed, recomputation = node, torch._C._current_graph_task_id()
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):  # within a Function
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
        contexts = (frame.f_locals.get(name) for frame in frames for name in frame.f_code.co_varnames[:1])
        running += dict.fromkeys(ctx for ctx in contexts if isinstance(ctx, BackwardCFunction))
    return Checkpoints(running, recomputed, recomputation)


def _pack_hooks() -> list[Any]:
    """Those of non-reentrant checkpoints, innermost first."""
    stack, autograd = [], torch._C._autograd
    while hooks := _saved_tensor_hooks(True):  # only the innermost can be read
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack if getattr(pack, "__module__", "") == "torch.utils.checkpoint"]


def is_compiled_graph(checkpoint: object) -> bool:
    """Whether it is the Function that runs a graph of `torch.compile`, which may hold checkpoints."""
    return type(checkpoint).__name__ == "CompiledFunctionBackward"
