"""Compound reductions in terms of sums, added to PyTorch's core decompositions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from layerswap.torch_private import core_decompositions

aten = torch.ops.aten


def _count(x: Tensor, dim: Sequence[int] | None) -> Any:
    return math.prod(x.shape[d] for d in dim) if dim and x.ndim else x.numel()


def _mean(x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) / _count(x, dim)


def _var(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    centred = x - _mean(x, dim, True)
    freedom = x.new_full((), _count(x, dim)) - (1 if correction is None else correction)
    return (centred * centred).sum(dim, keepdim) / freedom.clamp(min=0)


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return _var(x, dim, correction=correction, keepdim=keepdim), _mean(x, dim, keepdim)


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


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = core_decompositions()
    table.pop(aten.select_scatter.default, None)
    return table | {
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.var.correction: _var,
        aten.var_mean.correction: _var_mean,
        aten._softmax.default: _softmax,
        aten._log_softmax.default: _log_softmax,
        aten.native_layer_norm.default: _layer_norm,
        aten.dot.default: lambda a, b: (a * b).sum(),
        aten.mv.default: lambda a, b: (a * b).sum(1),
        aten.mm.default: lambda a, b: (a[:, :, None] * b).sum(1),
        aten.select_backward.default: lambda g, size, dim, at: g.new_zeros(size).select_scatter(g, dim, at),
    }
