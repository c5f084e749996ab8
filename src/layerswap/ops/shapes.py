"""Check a call's operands and work out its geometry. The kernels index by these sizes, unchecked."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layerswap.backends.call import Tensors
from layerswap.errors import LayerSwapError
from layerswap.ops.binding import Binding

Geometry = tuple[int, ...]


def _expect(binding: Binding, tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
    if name in tensors and tensors[name].shape != shape:
        raise LayerSwapError(
            f"{binding.formula.name} needs {name!r} of the shape {list(shape)} for this input, "
            f"not {list(tensors[name].shape)}"
        )


def of_norm(binding: Binding, tensors: Tensors) -> Geometry:
    formula, (samples, channels, *positions) = binding.formula, tensors["x"].shape
    for name in tensors:
        if name in formula.inputs:
            _expect(binding, tensors, name, (samples, math.prod(positions)))
        elif name != "x":
            if tensors[name].shape[0] != channels:  # the stock layer's error
                raise RuntimeError(f"{name} should contain {channels} elements not {tensors[name].shape[0]}")
            declared = formula.params.get(name) or formula.buffers.get(name)
            _expect(binding, tensors, name, (channels, *declared.lead) if declared else (channels,))
    return (int(binding.options.current["chunk_size"]) if formula.chunk_size else 0,)


def of_conv(
    binding: Binding,
    tensors: Tensors,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
) -> Geometry:
    x = tensors["x"]
    shape = tensors["weight"].shape
    size = tuple(map(int, shape[2:]))
    _expect(binding, tensors, "weight", (shape[0] - shape[0] % x.shape[1], 1, *size[: x.ndim - 2]))
    _expect(binding, tensors, "bias", (shape[0],))
    for name, param in binding.formula.params.items():
        _expect(binding, tensors, name, (shape[0], *param.lead))
    geometry: Geometry = ()
    for axis in range(x.ndim - 2):
        before, after = padding[axis]
        if min(before, after) < 0 or min(stride[axis], dilation[axis]) < 1:
            raise LayerSwapError(f"bad stride, padding or dilation: {stride}, {padding}, {dilation}")
        if x.shape[2 + axis] + before + after <= (size[axis] - 1) * dilation[axis]:
            raise LayerSwapError(f"the kernel {list(size)} is larger than the padded input {list(x.shape)}")
        geometry += (size[axis], stride[axis], before, after, dilation[axis])
    return geometry


def of_cell(binding: Binding, tensors: Tensors, steps: int, reverse: bool) -> Geometry:
    formula, x = binding.formula, tensors["x"]
    (batch, hidden), rows = tensors["c"].shape, x.shape[0]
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
    if "batch_sizes" not in tensors:
        shapes["x"] = (steps * batch, x.shape[1])
    for name, shape in shapes.items():
        _expect(binding, tensors, name, shape)
    return (int(reverse),)
