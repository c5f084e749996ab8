"""The step that gets timed: a forward, and in training a backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from layerswap.errors import LayerSwapError

Run = Callable[[], None]


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in whatever a `forward` takes or returns."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return []
    return [tensor for item in value for tensor in tensors_of(item)]


def step_of(forward: Callable[[], object], leaves: Iterable[Tensor], training: bool) -> Run:
    """In training, fixed random gradients arrive at every output, and those of `leaves` are dropped."""
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    arriving: dict[tuple[int, torch.Size], Tensor] = {}

    def train() -> None:
        outputs = [output for output in tensors_of(forward()) if output.requires_grad]
        if not (outputs and wanted):
            raise LayerSwapError("no output depends on a trainable tensor; time the forward in eval mode")
        grads = []
        for at, output in enumerate(outputs):
            if (key := (at, output.shape)) not in arriving:
                arriving[key] = torch.randn_like(output)
            grads.append(arriving[key])
        torch.autograd.grad(outputs, wanted, grads, allow_unused=True)

    @torch.no_grad()
    def infer() -> None:
        forward()

    return train if training else infer


def within(block: Callable[[], AbstractContextManager[Any]], run: Callable[[], Any]) -> Callable[[], Any]:
    def wrapped() -> Any:
        with block():
            return run()

    return wrapped
