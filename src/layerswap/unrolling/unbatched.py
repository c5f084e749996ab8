"""Lower the operations on tensors without a batch axis, which run once a call.

Such a tensor is a weight, or in the backward a sum over the batch, which the engine takes over all steps too.
That is right only while all that follows the sum is linear.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from layerswap.trace.arrays import Unsupported
from layerswap.unrolling.batch import BATCH_AS_NUMBER, batch_multiple, shape_of
from layerswap.unrolling.once import Named, Once

RESHAPES = {"view", "_unsafe_view", "reshape"}
COPIES = {"alias", "detach", "clone", "lift_fresh"}
_VIEWS = {
    *RESHAPES,
    *COPIES,
    "permute",
    "squeeze",
    "unsqueeze",
    "expand",
    "slice",
    "select",
    "split_with_sizes",
}
MOVES = {
    *_VIEWS,
    "cat",
    "flip",
    "roll",
    "repeat",
    "diagonal",
    "slice_scatter",
    "select_scatter",
    "constant_pad_nd",
}


@dataclass(frozen=True)
class Whole:
    value: Named
    base: str  # the contiguous tensor of which it is a view
    view: Tensor  # on the meta device
    summed: bool = False
    fill: float | None = None  # if all its elements are known to be this


def whole(value: Named, fake: Any, summed: bool = False, fill: float | None = None) -> Whole:
    return Whole(value, value.name, torch.empty(shape_of(fake), device="meta"), summed, fill)


def without_batch(
    once: Once, node: Any, name: str, values: Mapping[fx.Node, Any], checks_linearity: bool
) -> Whole | list[Whole]:
    """Adds `node` to `once`. A view keeps its base, so that a kernel reads it where it lies."""

    def arguments(pick: Callable[[Whole], Any]) -> Any:
        return fx.map_arg(
            (node.args, node.kwargs),
            lambda arg: pick(value) if isinstance(value := values[arg], Whole) else _number(value),
        )

    args, kwargs = arguments(lambda one: one.value)
    given = [value for arg in node.all_input_nodes if isinstance(value := values[arg], Whole)]
    summed, fake = any(one.summed for one in given), node.meta["val"]
    if summed and checks_linearity and not _is_linear(name, fx.map_arg(node.args, values.__getitem__)):
        raise Unsupported(
            "a weight's gradient is not linear in the one that arrives; use a hook on the parameter"
        )
    result = once.add(torch.ops.aten.reshape.default if name in RESHAPES else node.target, *args, **kwargs)
    several = isinstance(fake, tuple | list)
    results = [once.add(operator.getitem, result, at) for at in range(len(fake))] if several else [result]
    fakes = fake if several else [fake]
    found = [whole(one, own, summed) for one, own in zip(results, fakes, strict=True) if own is not None]
    if name in _VIEWS:
        try:
            views = _viewed(name, *arguments(lambda one: one.view))
            found = [
                replace(given[0], value=one, view=view) for one, view in zip(results, views, strict=True)
            ]
        except (RuntimeError, ValueError):  # these strides allow no such view, so it is a copy
            found = [replace(found[0], fill=given[0].fill)]
    return found if several else found[0]


def _number(value: Any) -> float:
    if batch_multiple(value):
        raise Unsupported(BATCH_AS_NUMBER)
    return value if isinstance(value, float) else int(value)


def _viewed(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
    if name in COPIES:
        return args[:1]
    found = getattr(torch.ops.aten, "view" if name in RESHAPES else name)(*args, **kwargs)
    return found if isinstance(found, tuple | list) else [found]


def _is_linear(name: str, args: Sequence[Any]) -> bool:
    """Whether an operation is linear in those of its arguments that are sums."""
    tensors = [
        one for arg in args for one in (arg if isinstance(arg, list) else [arg]) if isinstance(one, Whole)
    ]
    if name in ("mul", "mm", "bmm", "div"):
        return sum(one.summed for one in tensors) == 1 and (name != "div" or args[0].summed)
    if name.endswith("_backward"):  # torch's own, whose first argument is the gradient that arrives
        return not any(one.summed for one in tensors[1:])
    if name in ("add", "sub", "where"):
        return all(one.summed or one.fill == 0 if isinstance(one, Whole) else one == 0 for one in args[-2:])
    return name in (*MOVES, "neg", "sum", "_to") and all(one.summed or one.fill == 0 for one in tensors)
