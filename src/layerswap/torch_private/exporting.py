"""What exporting needs beyond the exporters' public arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def assume_size(condition: Any) -> None:
    """Tell the exporter a fact about sizes that it cannot derive."""
    torch._check(condition)


def below_autograd() -> Any:
    """A context in which an op's autograd kernel can call the op again, to reach its other kernels."""
    return torch._C._AutoDispatchBelowAutograd()


def aten_op(name: str) -> Any:
    """The overload that is named like `add.Tensor`, or None."""
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
    return found if isinstance(found, torch._ops.OpOverload) else None


@contextmanager
def closing_transforms() -> Iterator[None]:
    """A traced graph opens and closes `vmap` in separate nodes, so an error between them leaves it open."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        for _ in range(torch._C._functorch.get_dynamic_layer_stack_depth() - depth):
            torch._C._functorch._vmap_decrement_nesting()
