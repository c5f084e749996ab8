"""The three operations that swapped layers call.

Each takes the layer's tensors by name, without those that it lacks. Parameters may have another float dtype
than `x`; results have that of `x`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from layerswap.errors import LayerSwapError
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


def _expect(binding: Binding, tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> None:
    # The kernels index by these sizes, so a wrong one must never reach them.
    if name in tensors and tensors[name].shape != shape:
        raise LayerSwapError(
            f"{binding.formula.name} needs {name!r} of the shape {list(shape)} for this input, "
            f"not {list(tensors[name].shape)}"
        )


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
    formula, channels = binding.formula, x.shape[1]
    for name in tensors:
        if name in formula.inputs:
            _expect(binding, tensors, name, (x.shape[0], math.prod(x.shape[2:])))
        else:
            declared = formula.params.get(name) or formula.buffers.get(name)
            _expect(binding, tensors, name, (channels, *declared.lead) if declared else (channels,))
    chunk = int(binding.options.current["chunk_size"]) if formula.chunk_size else 0
    outputs = route(binding, {"x": x, **tensors}, training, (chunk,), eps=eps, group=group)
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
    shape = tensors["weight"].shape
    size = tuple(map(int, shape[2:]))
    _expect(binding, tensors, "weight", (shape[0] - shape[0] % x.shape[1], 1, *size[: x.ndim - 2]))
    _expect(binding, tensors, "bias", (shape[0],))
    for name, param in binding.formula.params.items():
        _expect(binding, tensors, name, (shape[0], *param.lead))
    geometry: tuple[int, ...] = ()
    for axis in range(x.ndim - 2):
        before, after = padding[axis]
        if min(before, after) < 0 or min(stride[axis], dilation[axis]) < 1:
            raise LayerSwapError(f"bad stride, padding or dilation: {stride}, {padding}, {dilation}")
        if x.shape[2 + axis] + before + after <= (size[axis] - 1) * dilation[axis]:
            raise LayerSwapError(f"the kernel {list(size)} is larger than the padded input {list(x.shape)}")
        geometry += (size[axis], stride[axis], before, after, dilation[axis])
    return route(binding, {"x": x, **tensors}, training, geometry, size)["y"]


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
    formula = binding.formula
    names = ("h", "c", *formula.states)
    operands = {"x": x, **tensors, **{name: state[at] for at, name in enumerate(names)}}
    (batch, hidden), rows = state[1].shape, x.shape[0]
    fed_back = tensors["weight_hr"].shape[0] if "weight_hr" in tensors else hidden
    width = len(formula.gates) * hidden
    shapes = {"h": (batch, fed_back), "weight_hr": (fed_back, hidden), "bias": (width,)}
    shapes |= {"weight_ih": (width, x.shape[1]), "weight_hh": (width, fed_back)}
    shapes |= dict.fromkeys(formula.states, (batch, hidden))
    shapes |= {name: (*param.lead, hidden) for name, param in formula.params.items()}
    shapes |= {
        name: (rows if noise.per == "step" else batch, hidden) for name, noise in formula.noise.items()
    }
    shapes |= dict.fromkeys(formula.inputs, (rows,))
    if batch_sizes is None:
        shapes["x"] = (steps * batch, x.shape[1])
    else:
        operands["batch_sizes"] = batch_sizes
    for name, shape in shapes.items():
        _expect(binding, operands, name, shape)
    outputs = route(binding, operands, training, (int(reverse),))
    return outputs["y"], tuple(outputs[name] for name in names)
