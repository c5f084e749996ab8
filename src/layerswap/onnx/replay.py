"""A custom op's definition run as PyTorch operations, which torch's own exporters translate at any opset.

Sizes and axes are Python values here, not tensors, so that they stay symbolic in the exporter's trace.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from onnx import AttributeProto, helper, numpy_helper
from torch import Tensor

from layerswap.onnx.body import END, TYPES
from layerswap.onnx.custom_op import CustomOp

_DTYPES: dict[int, torch.dtype] = {number: dtype for dtype, number in TYPES.items()}


def replay(op: CustomOp) -> Tensor:
    """The output `y` of a definition without a loop."""
    function, device = op.function(op.outputs()), op.call.x.device
    passed = {key: helper.make_attribute(key, value) for key, value in op.attributes.items()}
    values: dict[str, Any] = {name: op.call.tensors[name] for name in op.inputs}
    literals: dict[str, Any] = {}
    for node in function.node:
        attributes = {one.name: _value(passed.get(one.ref_attr_name, one)) for one in node.attribute}
        inputs, (output,) = [values[name] for name in node.input], node.output
        if node.op_type == "Constant":
            (literals[output],) = attributes.values()
            values[output] = _constant(literals[output], op.body.dtype, device)
        elif node.op_type == "Pad":
            values[output] = _pad(inputs[0], inputs[1], literals[node.input[2]], *inputs[3:])
        elif node.op_type in ("Cast", "Range"):
            values[output] = _OPS[node.op_type](*inputs, **attributes, device=device)
        else:
            values[output] = _OPS[node.op_type](*inputs, **attributes)
    return values["y"]  # type: ignore[no-any-return]


def _value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return numpy_helper.to_array(value).tolist() if attribute.type == AttributeProto.TENSOR else value


def _constant(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if not isinstance(value, float | bool):
        return value
    if isinstance(value, float) and dtype == torch.float64:  # the exporter would round a fill to 32 bits
        return torch.tensor(value, dtype=dtype, device=device)
    # torch 2.11 loses a tensor that is made from data while it decomposes a program.
    return torch.full((), value, dtype=dtype if isinstance(value, float) else torch.bool, device=device)


def _scalar(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def _arithmetic(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` for tensors, and for the lists that hold one size."""
    return lambda *values: fn(*map(_scalar, values))


def _cast(value: Any, to: int, device: torch.device) -> Tensor:
    if isinstance(value := _scalar(value), Tensor):  # as a size is under `torch.jit.trace`
        return value.to(_DTYPES[to])
    return torch.scalar_tensor(value, dtype=_DTYPES[to], device=device)


def _concat(*parts: Any, axis: int) -> list[Any]:
    return [size for part in parts for size in (part if isinstance(part, list) else [part])]


def _gather(data: Any, index: Any, axis: int = 0) -> Any:
    if isinstance(data, list):
        return data[index]
    if isinstance(index, int):
        return data.select(axis, index)
    return data.index_select(axis, index)


def _slice(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int], steps: Sequence[int] = ()
) -> Tensor:
    cuts = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        cuts[axis] = slice(start, None if end == END else end, step)
    return x[tuple(cuts)]


def _pad(x: Tensor, pads: list[Any], value: float, axes: Sequence[int] = ()) -> Tensor:
    axes = axes or range(x.ndim)
    sides = {axis: (pads[at], pads[at + len(axes)]) for at, axis in enumerate(axes)}
    return F.pad(
        x, [side for axis in reversed(range(x.ndim)) for side in sides.get(axis, (0, 0))], value=value
    )


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    strides: list[int],
    dilations: list[int],
    pads: Sequence[int] = (),
) -> Tensor:
    rank = len(strides)
    if pads[:rank] != pads[rank:]:
        x, pads = _pad(x, list(pads), 0.0, range(2, x.ndim)), ()
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return convolve(x, weight, bias, strides, pads[:rank] or 0, dilations, group)


def _expand(x: Tensor, shape: list[Any]) -> Tensor:
    """ONNX broadcasts both ways."""
    kept = [
        at >= len(shape) - x.ndim and isinstance(size, int) and size == 1 for at, size in enumerate(shape)
    ]
    return x.expand([-1 if keep else size for keep, size in zip(kept, shape, strict=True)])


def _reduction(fn: Callable[..., Tensor], x: Tensor, axes: list[int], keepdims: int = 1) -> Tensor:
    return fn(x, axes, keepdim=bool(keepdims))


_SAME = ("Abs", "Atan", "Cos", "Erf", "Exp", "Floor", "Log", "Pow", "Relu", "Round", "Sigmoid", "Sin")
_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in (*_SAME, "Sqrt", "Tanh", "Where")},
    **{name: _arithmetic(getattr(operator, name.lower())) for name in ("Add", "Sub", "Mul", "Mod", "Neg")},
    "Div": lambda a, b: a // b if isinstance(b, int) else a / b,
    "Max": lambda *values: reduce(torch.maximum, values),
    "Min": lambda a, *rest: (
        a.clamp(max=rest[0]) if isinstance(rest[0], int) else reduce(torch.minimum, rest, a)
    ),
    "Clip": torch.clamp,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Equal": torch.eq,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "ReduceSum": partial(_reduction, torch.sum),
    "ReduceMax": partial(_reduction, torch.amax),
    "ReduceMin": partial(_reduction, torch.amin),
    "ReduceProd": lambda sizes: [math.prod(sizes)],
    "Identity": lambda x: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: list(x.shape[start:end]),
    "Range": lambda start, end, step, device: torch.arange(start, end, step, device=device),
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Expand": _expand,
    "Reshape": lambda x, shape: x.reshape(shape),
    "Flatten": lambda x: x.flatten(1),
    "Transpose": lambda x, perm: x.permute(perm),
    "Conv": _conv,
    "InstanceNormalization": lambda x, scale, offset, epsilon: torch.instance_norm(
        x, scale, offset, None, None, True, 0.0, epsilon, False
    ),
    "LayerNormalization": lambda x, scale, offset, axis, epsilon: F.layer_norm(
        x, scale.shape, scale, offset, epsilon
    ),
    "BatchNormalization": lambda x, scale, offset, mean, var, epsilon: F.batch_norm(
        x, mean, var, scale, offset, eps=epsilon
    ),
}
