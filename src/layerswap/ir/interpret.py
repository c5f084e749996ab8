"""Evaluate IR with whole-tensor PyTorch operations, for the small work outside the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from layerswap.ir.graph import POINTWISE, REDUCTIONS, Node, walk

_RENAMED = {
    "max": "maximum",
    "min": "minimum",
    "and": "logical_and",
    "or": "logical_or",
    "not": "logical_not",
}
_OPS = {op: getattr(torch, _RENAMED.get(op, op)) for op in (*POINTWISE, *REDUCTIONS)}


def _reduce(op: str, value: Tensor, dims: list[int]) -> Any:
    if op != "sum" and not value.numel():  # a rank with no samples, in a synchronised norm
        return value.sum(dims, keepdim=True).fill_(-torch.inf if op == "amax" else torch.inf)
    return _OPS[op](value, dims, keepdim=True)


def evaluate(
    roots: Iterable[Node],
    values: dict[Node, Tensor],
    leaf: Callable[[Node], Tensor | float],
    dims: Mapping[str, int],
    like: Tensor,
    after_reduction: Callable[[Node, Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """The values of `roots`, in the dtype and on the device of `like`.

    Each axis lies along `dims[axis]`. `leaf` gives inputs, sizes and the index. `values` holds what is
    known already, and gains all that is computed.
    """
    roots = list(roots)
    for node in walk(roots, stop=values):
        if node in values:
            continue
        args = [values[arg] for arg in node.args]
        if node.op in POINTWISE:
            value = _OPS[node.op](*args)
        elif node.op in REDUCTIONS:
            value = _reduce(node.op, args[0], [dims[axis] for axis in node.attr])
            value = after_reduction(node, value) if after_reduction else value
        elif node.op == "tap":
            value = args[0].narrow(dims["K"], node.attr, 1)
        else:
            value = node.attr if node.op == "const" else leaf(node)
            if not isinstance(value, Tensor):
                value = like.new_full((), value, dtype=torch.bool if node.boolean else None)
        values[node] = value
    return [values[root] for root in roots]
