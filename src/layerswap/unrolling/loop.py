"""The Python loop that `ls.unroll` equals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from layerswap.unrolling.nests import cloned

# From one step's inputs and the state, to its outputs and the new state.
FlatStep = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def loop(
    step: FlatStep, xs: Sequence[Tensor], state: Sequence[Tensor], live: Tensor | None, reverse: bool
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """`live` is `[T, B]`. Where it is false, a sample keeps its state and gives zeros."""
    if live is not None:
        xs = [without_padding(live, x) for x in xs]
    steps, outputs = list(enumerate(zip(*(x.unbind() for x in xs), strict=True))), []
    # A step may work in place, as in `h += x`, so whatever is needed afterwards is copied.
    state = cloned(state)
    for time, x in reversed(steps) if reverse else steps:
        y, new = step(cloned(x), state if live is None else cloned(state))
        if live is not None:
            y = [where(live[time], one, one.new_zeros(())) for one in y]
            new = [where(live[time], one, old.to(one.dtype)) for one, old in zip(new, state, strict=True)]
        outputs.append(cloned(y))
        state = new
    return [torch.stack(ys[::-1] if reverse else ys) for ys in zip(*outputs, strict=True)], state


def without_padding(live: Tensor, xs: Tensor) -> Tensor:
    """Padding may hold NaN, and zeros may give some, which would reach the weights' gradients.

    So a sample's first step takes its place. A sample without steps borrows that of the first that has some.
    """
    first, has_steps = xs[0].detach(), live[0]
    lender = where(has_steps & (has_steps.cumsum(0) == 1), first, first.new_zeros(()))
    return where(live, xs, where(has_steps, first, lender.sum(0, dtype=first.dtype)))


def where(live: Tensor, value: Tensor, other: Tensor) -> Tensor:
    return torch.where(live.reshape(*live.shape, *[1] * (value.dim() - live.dim())), value, other)
