"""Tensors within nested containers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from layerswap.torch_private import private

T = TypeVar("T")

tree_leaves: Callable[[Any], list[Any]] = private("torch.utils._pytree.tree_leaves")
tree_flatten: Callable[[Any], tuple[list[Any], Any]] = private("torch.utils._pytree.tree_flatten")


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: T) -> T:
    """`tree` with `fn` applied to each tensor in it."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, fn, tree)  # type: ignore[no-any-return]
