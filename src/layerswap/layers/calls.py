"""Calls of the stock functions, in every spelling, and which of a model's tensors they are made with."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from layerswap.layers.kind import LayerKind, StockFunctions

# The kinds whose functional calls can take a formula, and the kind of each such function.
CALLABLE: dict[str, StockFunctions] = {
    kind.name: kind.functions for kind in LayerKind.all() if kind.functions
}
STOCK_FUNCTIONS = {
    function: kind for kind, functions in CALLABLE.items() for function in functions.positional
}

_TENSORS, _LISTS = (torch.Tensor, fx.Proxy, fx.Node), (list, tuple)
# These take only a shape, a dtype or a device from their other arguments.
_RESHAPING = {"to", "type_as", "view", "view_as", "reshape", "reshape_as", "expand", "expand_as", "repeat"}
_FRESH = {  # and these from all of them
    name for fill in ("zeros", "ones", "empty", "full") for name in (f"new_{fill}", f"{fill}_like")
}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "embedding"} | {
    f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)
}


def name_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind of one of `STOCK_FUNCTIONS`, and the arguments of a call to it by name."""
    functions = CALLABLE[STOCK_FUNCTIONS[func]]
    return STOCK_FUNCTIONS[func], {
        **functions.defaults,
        **dict(zip(functions.positional[func], args, strict=False)),
        **kwargs,
    }


def is_weight(owner: nn.Module, name: str) -> bool:
    return name in owner._parameters or name.startswith("weight")


def tensors_in(value: Any) -> list[Any]:
    """The tensors, or their stand-ins under fx, in a value or in nested lists and tuples."""
    if isinstance(value, _TENSORS):
        return [value]
    found = []
    if isinstance(value, _LISTS):
        for item in value:
            found += tensors_in(item)
    return found


class Lineage:
    """Follows tensors that are computed from a model's own tensors alone, such as `weight.squeeze(1)`.

    `origins` gives the labels of those that a tensor came from, and None for an activation. Nodes of an fx
    graph may stand for the tensors.
    """

    def __init__(self) -> None:
        self.given: dict[Any, tuple[Hashable, ...]] = {}
        self.derived: dict[Any, tuple[Hashable, ...]] = {}
        self.used: set[Hashable] = set()  # the labels of those from which any tensor was computed
        self.watched: Container[Hashable] = ()
        self.mixed: dict[Any, tuple[Hashable, ...]] = {}  # the `watched` labels that went into activations
        self.weights: set[Any] = set()  # those that come from a weight; a buffer may hold a stream's input
        self._generated: set[Any] = set()  # what layers made of fresh data, such as a zero state or noise

    def add(self, tensor: Any, label: Hashable, is_weight: bool = False) -> None:
        if tensor is not None:
            self.given[tensor] = (*self.given.get(tensor, ()), label)
            if is_weight:
                self.weights.add(tensor)

    def origins(self, tensor: Any) -> tuple[Hashable, ...] | None:
        return self.given.get(tensor) or self.derived.get(tensor)

    def follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = func if isinstance(func, str) else getattr(func, "__name__", "")
        results = tensors_in(args[0] if name == "__setitem__" else result)
        if not results:
            return
        sources = [] if name in _FRESH else args[:1] if name in _RESHAPING else [*args, *kwargs.values()]
        labels: list[Hashable] = []
        mixed: list[Hashable] = []
        from_input = from_weight = False
        generated = name in _PRODUCTS and any(self.origins(one) == () for one in tensors_in(args[:2]))
        for tensor in tensors_in(sources):
            origins = self.origins(tensor)
            from_input, from_weight = from_input or origins is None, from_weight or tensor in self.weights
            generated = generated or tensor in self._generated
            labels += [label for label in origins or () if label not in labels]
            mixed += [label for label in self.mixed.get(tensor, ()) if label not in mixed]
        self.used.update(labels)
        mixed += [label for label in labels if label in self.watched and label not in mixed]
        for tensor in results:
            if from_input and mixed:
                self.mixed[tensor] = tuple(mixed)
            if not from_input:
                self.derived[tensor] = tuple(labels)
                if generated:
                    self._generated.add(tensor)
                elif from_weight:
                    self.weights.add(tensor)
            elif tensor in self.derived:  # an activation was written to it in place
                del self.derived[tensor]
                self.weights.discard(tensor)
