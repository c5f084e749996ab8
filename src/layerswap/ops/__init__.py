"""The three operations that swapped layers call.

Each takes the layer's tensors by name, without those that it lacks. Parameters may have another float dtype
than `x`; results have that of `x`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from layerswap.ops import shapes
from layerswap.ops.binding import Binding
from layerswap.ops.execute import forced, intercepted, uncounted
from layerswap.ops.route import route
from layerswap.trace.program import read_once

__all__ = [
    "Binding",
    "batch_norm",
    "depthwise_conv",
    "forced",
    "intercepted",
    "lstm",
    "read_once",
    "uncounted",
]


def batch_norm(
    binding: Binding,
    x: Tensor,
    tensors: Mapping[str, Tensor],
    *,
    training: bool,
    eps: float,
    group: Any = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """`y`, and what the formula gave to `layer.track`, as `[chunks, C, *lead]`, for the layer to apply.

    `x` is `[N, C, *]` and side inputs are `[N, S]`. `group` is a process group to synchronise over.
    """
    outputs = route(binding, {"x": x, **tensors}, training, shapes.of_norm, (), eps, group)
    return outputs.pop("y"), outputs


def depthwise_conv(
    binding: Binding,
    x: Tensor,
    tensors: Mapping[str, Tensor],
    *,
    training: bool,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
) -> Tensor:
    """`x` is `[N, C, *]` and `weight` is `[C·m, 1, *k]`. `padding` holds the formula's `pad_value`."""
    windows = (tuple(stride), tuple(padding), tuple(dilation))
    return route(binding, {"x": x, **tensors}, training, shapes.of_conv, windows)["y"]


def lstm(
    binding: Binding,
    x: Tensor,
    state: Sequence[Tensor],
    tensors: Mapping[str, Tensor],
    *,
    training: bool,
    steps: int,
    batch_sizes: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """One layer in one direction: the output before any projection, `[rows, H]`, and the final state.

    `x` is `[rows, I]`, step by step. `tensors` holds `weight_ih`, `weight_hh`, `bias` (the two summed),
    `weight_hr`, extra parameters, noise (`[rows, H]`, or `[B, H]` per sequence) and side inputs (`[rows]`).
    """
    names = ("h", "c", *binding.formula.states)
    operands = {"x": x, **tensors, **{name: state[at] for at, name in enumerate(names)}}
    if batch_sizes is not None:
        operands["batch_sizes"] = batch_sizes
    outputs = route(binding, operands, training, shapes.of_cell, (steps, reverse))
    return outputs["y"], tuple(outputs[name] for name in names)
