"""Tensors within tuples, lists and dicts, and how a step's result splits into its output and its state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from layerswap.errors import FormulaError


def leaves(nest: Any) -> list[Any]:
    if isinstance(nest, tuple | list | dict):
        return [leaf for item in (nest.values() if isinstance(nest, dict) else nest) for leaf in leaves(item)]
    return [nest]


def outline(nest: Any) -> Hashable:
    """All of `nest` but its leaves."""
    if isinstance(nest, dict):
        return type(nest), tuple([outline(item) for item in nest.values()]), tuple(nest)
    return (type(nest), tuple([outline(item) for item in nest])) if isinstance(nest, tuple | list) else None


def rebuilt(shape: Any, items: Iterator[Any]) -> Any:
    """The nest with the outline `shape`, whose leaves are the next `items`."""
    if shape is None:
        return next(items)
    kind, children = shape[0], [rebuilt(child, items) for child in shape[1]]
    if len(shape) > 2:
        return kind(zip(shape[2], children, strict=True))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)


def cloned(nest: Any) -> Any:
    copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves(nest)]
    return rebuilt(outline(nest), iter(copies))


def _in_order_of(like: Any, nest: Any) -> list[Tensor] | None:
    """The tensors of `nest`, if it has the structure of `like`. A list may stand for a tuple."""
    if isinstance(like, Tensor):
        return [nest] if isinstance(nest, Tensor) else None
    if isinstance(like, dict):
        if not isinstance(nest, dict) or nest.keys() != like.keys():
            return None
        like, nest = list(like.values()), [nest[key] for key in like]
    if not isinstance(nest, tuple | list) or len(nest) != len(like):
        return None
    parts = [_in_order_of(*pair) for pair in zip(like, nest, strict=True)]
    return None if any(part is None for part in parts) else [leaf for part in parts for leaf in part or ()]


def sketch(nest: Any) -> str:
    """Such as `([8, 64], [8, 64])`."""
    if isinstance(nest, Tensor):
        return str(list(nest.shape))
    if isinstance(nest, dict):
        return f"{{{', '.join(f'{key!r}: {sketch(item)}' for key, item in nest.items())}}}"
    if isinstance(nest, tuple | list):
        return f"({', '.join(sketch(item) for item in nest)})"
    return "None" if nest is None else type(nest).__name__


def split_result(result: Any, state: Any, who: str) -> tuple[Any, list[Tensor]]:
    """The output, and the tensors of the new state. `who` starts an error's message."""
    old = leaves(state)
    if (new := _in_order_of(state, result)) is not None:
        y = leaves(result)[0]
    elif isinstance(result, tuple | list) and len(result) == 2 and (new := _in_order_of(state, result[1])):
        y = result[0]
    else:
        raise FormulaError(
            f"{who} returns {sketch(result)}, but its state is {sketch(state)}; "
            "return the new state, or a pair of the output and the new state"
        )
    if any(a.shape != b.shape for a, b in zip(old, new, strict=True)):
        raise FormulaError(
            f"{who} turns a state of the shape {sketch(state)} into one of "
            f"{sketch(rebuilt(outline(state), iter(new)))}; a state must keep its shape"
        )
    if not all(isinstance(one, Tensor) and one.shape[:1] == old[0].shape[:1] for one in leaves(y)):
        raise FormulaError(
            f"{who} gives the output {sketch(y)}, which must be tensors that start with the batch axis"
        )
    return y, new
