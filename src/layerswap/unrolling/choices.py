"""Choosing among a sample's features, by `argmax`, `gather` or `scatter`, as comparisons and sums.

Each rule leaves tensors without a batch axis alone, since any operation can run on those.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerswap.unrolling.batch import varies

aten = torch.ops.aten


def _along_features(x: Tensor, dim: int | None) -> bool:
    return dim is not None and any(map(varies, x.shape)) and not varies(x.shape[dim])


def _positions(x: Tensor, dim: int) -> Tensor:
    positions = torch.arange(x.shape[dim], dtype=torch.float32, device=x.device)
    return positions.view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _extreme(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The value, and the first place that holds it. As in torch, NaN counts as the extreme."""
    if dim is None or not _along_features(x, dim) or not x.is_floating_point():
        return NotImplemented
    value = reduce(x, dim, True)
    index = torch.where((x == value) | (x != x), _positions(x, dim), x.shape[dim]).amin(dim, keepdim).long()
    return value if keepdim else value.squeeze(dim), index


def _place_of(reduce: Any, *args: Any, **kwargs: Any) -> Any:
    found = _extreme(reduce, *args, **kwargs)
    return found if found is NotImplemented else found[1]


def _chosen(x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """Where `index` points, if it picks one feature of each run."""
    shape = [1 if at == dim % x.dim() else size for at, size in enumerate(x.shape)]
    is_one_each = _along_features(x, dim) and list(index.shape) == shape
    return index.float() == _positions(x, dim) if is_one_each else None


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    chosen = _chosen(x, dim, index)
    if chosen is None or not x.is_floating_point():
        return NotImplemented
    # A kernel cannot raise, so an index that is out of range gives NaN.
    return torch.where(chosen.any(dim, True), torch.where(chosen, x, 0).sum(dim, True), torch.nan)


def _scatter(adds: bool, x: Tensor, dim: int, index: Tensor, source: Any) -> Any:
    chosen = _chosen(x, dim, index)
    if chosen is None or getattr(source, "shape", index.shape) != index.shape:
        return NotImplemented
    return torch.where(chosen, x + source if adds else source, x).to(x.dtype)


RULES: dict[Any, Callable[..., Any]] = {
    aten.max.dim: partial(_extreme, torch.amax),
    aten.min.dim: partial(_extreme, torch.amin),
    aten.argmax.default: partial(_place_of, torch.amax),
    aten.argmin.default: partial(_place_of, torch.amin),
    aten.gather.default: _gather,
    aten.scatter.value: partial(_scatter, False),
    aten.scatter.src: partial(_scatter, False),
    aten.scatter_add.default: partial(_scatter, True),
}
