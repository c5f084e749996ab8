"""Compound reductions in terms of sums, added to PyTorch's core decompositions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.torch_private.tracing import core_decompositions
from layerswap.trace.arrays import Unsupported

aten = torch.ops.aten


def _count(x: Tensor, dim: Sequence[int] | None) -> Any:
    return math.prod(x.shape[d] for d in dim) if dim and x.ndim else x.numel()


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return x.sum(dim, keepdim, dtype=dtype) / _count(x, dim)


def _var(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False, scale: float = 1
) -> Tensor:
    centred = x - _mean(x, dim, True)
    centred = centred if scale == 1 else centred * scale
    freedom: Tensor = x.new_full((), _count(x, dim)) - (1 if correction is None else correction)
    return torch.div((centred * centred).sum(dim, keepdim), freedom.clamp(min=0))


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return _var(x, dim, correction=correction, keepdim=keepdim), _mean(x, dim, keepdim)


def _std(x: Tensor, dim: Any = None, **how: Any) -> Tensor:
    """torch sums the squares of float32 values in float64. Scaled sums, in the same sweep, reach as far."""
    std = _var(x, dim, **how).sqrt()
    if x.dtype != torch.float32:
        return std
    tiny, huge = (_var(x, dim, scale=scale, **how).sqrt() / scale for scale in (2.0**75, 2.0**-75))
    return torch.where(std < 2.0**-50, tiny, torch.where(std > 2.0**50, huge, std))


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    raised = (x - x.amax(dim, True)).exp()
    return raised / raised.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    var, mean = _var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    scale = (var + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    size = x.to(dtype or x.dtype).abs()
    if ord == 0:
        return (size != 0).to(size.dtype).sum(dim, keepdim)
    if ord in (math.inf, -math.inf):
        return (size.amax if ord > 0 else size.amin)(() if dim is None else dim, keepdim)
    return (size**ord).sum(dim, keepdim) ** (1 / ord)


def _eye(rows: int, columns: int | None = None, *, dtype: Any = None, **_: Any) -> Tensor:
    return (torch.arange(rows)[:, None] == torch.arange(columns or rows)).to(
        dtype or torch.get_default_dtype()
    )


def _layer_norm_of(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    if tuple(input.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        raise ValueError(f"normalized_shape {list(normalized_shape)} does not end {list(input.shape)}")
    return _layer_norm(input, normalized_shape, weight, bias, eps)[0]


def _rms_norm_of(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None) -> Any:
    if not isinstance(eps, Tensor):
        return F.rms_norm(input, list(normalized_shape), weight, eps)
    y = input * (_mean(input * input, [*range(-len(normalized_shape), 0)], True) + eps).rsqrt()
    return y if weight is None else y * weight


def _standardised(x: Tensor, first: int, eps: Any) -> Any:
    return _layer_norm(x, x.shape[first:], None, None, eps)[0]


def _per_channel(y: Tensor, weight: Any, bias: Any) -> Tensor:
    shape = (-1, *[1] * (y.ndim - 2))
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    grouped = input[:, None] if num_groups == 1 else input.unflatten(1, (num_groups, -1))
    return _per_channel(_standardised(grouped, 2, eps).flatten(1, 2), weight, bias)


def normalised(x: Tensor, mean: Tensor, var: Tensor, weight: Any, bias: Any, eps: Any) -> Tensor:
    """A batch norm, given its statistics. They and the weights are `[C]`, or are one number each."""
    shape = () if mean.ndim == 0 else (-1, *[1] * (x.ndim - 2))
    scale = torch.rsqrt(var + eps).reshape(shape)
    y = (x - mean.reshape(shape)) * (scale if weight is None else weight.reshape(shape) * scale)
    return y if bias is None else y + bias.reshape(shape)


def _instance_norm_of(input: Tensor, **how: Any) -> Any:
    if input.ndim < 3 or how["running_mean"] is not None or not how["use_input_stats"]:
        return F.instance_norm(input, **how)
    return _per_channel(_standardised(input, 2, how["eps"]), how["weight"], how["bias"])


def _batch_norm_of(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only the calls that a norm's kind has not turned into plain maths get here."""
    if input.ndim > 1 and isinstance(input.shape[1], torch.SymInt):
        raise Unsupported(
            "F.batch_norm takes axis 1 for the channels, and so normalises each entry along it apart; "
            "for one channel, pass x[:, None]"
        )
    return F.batch_norm(input, *args, **kwargs)


# ATen wants these functions' `eps` as a Python number, which `layer.eps` is not.
WITH_TENSOR_EPS: dict[Any, Callable[..., Any]] = {
    F.layer_norm: _layer_norm_of,
    F.rms_norm: _rms_norm_of,
    F.group_norm: group_norm,
    F.instance_norm: _instance_norm_of,
    F.batch_norm: _batch_norm_of,
}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = core_decompositions()
    for kept in (aten.select_scatter.default, aten.roll.default):
        table.pop(kept, None)
    return table | {
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.var.correction: _var,
        aten.var_mean.correction: _var_mean,
        aten.std.correction: _std,
        aten.std_mean.correction: lambda x, dim=None, **how: (
            _std(x, dim, **how),
            _mean(x, dim, how.get("keepdim", False)),
        ),
        aten._softmax.default: _softmax,
        aten._log_softmax.default: _log_softmax,
        aten.native_layer_norm.default: _layer_norm,
        aten.linalg_vector_norm.default: _vector_norm,
        aten.addmm.default: lambda c, a, b, beta=1, alpha=1: alpha * (a[:, :, None] * b).sum(1) + beta * c,
        aten.bmm.default: lambda a, b: (a[..., None] * b[:, None]).sum(2),
        aten.new_empty_strided.default: lambda x, size, stride, **how: x.new_empty(size, **how),
        aten.eye.default: _eye,
        aten.eye.m: _eye,
        aten.dot.default: lambda a, b: (a * b).sum(),
        aten.mv.default: lambda a, b: (a * b).sum(1),
        aten.mm.default: lambda a, b: (a[:, :, None] * b).sum(1),
        aten.select_backward.default: lambda g, size, dim, at: g.new_zeros(size).select_scatter(g, dim, at),
    }
