"""A tensor that stands for a result until it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from layerswap.torch_private import private
from layerswap.torch_private.recomputing import AutogradContext, autograd_context, recomputed_region

as_subclass: Callable[[type, torch.Tensor, bool], Any] = private(
    "torch.Tensor._make_subclass"
)  # with `requires_grad`


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, which refuses weak references. `value` ends as a detached alias."""
    alias = value.detach()  # a saved-tensor hook may be holding `value`
    torch._C._swap_tensor_impl(tensor, value)
    torch._C._swap_tensor_impl(value, alias)
    tensor.__class__ = torch.Tensor


def in_autograd_function() -> bool:
    return not recomputed_region()[1]


@contextmanager
def within_autograd_context(context: AutogradContext) -> Iterator[None]:
    records, infers, hooks, _ = context
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(infers))
        stack.enter_context(torch.set_grad_enabled(records))
        if hooks != autograd_context()[2]:  # the innermost pair alone counts, and none can be taken off
            pair = hooks or (torch.Tensor.detach, lambda tensor: tensor)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*pair))
        yield
