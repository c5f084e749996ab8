"""Lower a graph of ATen operations to the IR, through the tables in pointwise, moves and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from layerswap.ir import Node
from layerswap.trace.arrays import Arrays, Items, NodeArray, Unsupported, array, each
from layerswap.trace.moves import MOVES, RESHAPES
from layerswap.trace.pointwise import INTEGER_RULES, RULES, trunc
from layerswap.trace.reductions import REDUCTIONS

_CASTS = ("_to", "copy", "full", "full_like", "scalar_tensor")
_CURES = {
    **dict.fromkeys(("nonzero", "masked_select", "masked_scatter", "gather"), "use torch.where"),
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like", "normal"), "declare ls.Noise in a cell"),
    **dict.fromkeys(("bernoulli", "uniform", "native_dropout"), "declare ls.Noise in a cell"),
}


def lower(
    arrays: Arrays, module: torch.fx.GraphModule, inputs: Sequence[NodeArray], dtype: torch.dtype
) -> Any:
    """The values of the outputs of `module`, for kernels that compute in `dtype`."""
    *nodes, output = module.graph.nodes
    values: dict[torch.fx.Node, Any] = dict(zip(nodes, inputs, strict=False))
    for node in nodes[len(inputs) :]:
        try:
            values[node] = _lowered(arrays, node, values, dtype)
        except Unsupported as error:
            error.where = node.meta.get("stack_trace")
            raise
    return [values[node] for node in output.args[0]]


def _lowered(arrays: Arrays, node: Any, values: Mapping[torch.fx.Node, Any], dtype: torch.dtype) -> Any:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.op == "get_attr":
        tensor = getattr(node.graph.owning_module, node.target)
        return arrays.value(each(arrays.g.const, np.array(tensor.tolist(), dtype=object)), tensor.shape)
    name = node.target.__name__.split(".")[0]
    name = name if name == "index_copy" else name.removesuffix("_copy")
    arrays.result = result = node.meta.get("val")
    given = [arg.meta.get("val") for arg in node.all_input_nodes]
    check_types(name, given, result)
    try:
        items = _operation(arrays, name, _is_integer(result))(*args, **kwargs)
        if isinstance(result, tuple | list):
            return [_typed(arrays, *pair, dtype) for pair in zip(items, result, strict=True)]
        if name in _CASTS and _is_integer(result) and not (name == "_to" and _is_integer(given[0])):
            items = each(partial(trunc, arrays.g), items)
        return _typed(arrays, items, result, dtype)
    except (TypeError, ValueError, IndexError) as error:  # ATen has more overloads than the tables know
        raise Unsupported(f"the kernels have {name!r}, but not with these arguments") from error


def _is_integer(fake: Any) -> bool:
    return isinstance(fake, int | torch.SymInt) or getattr(fake, "dtype", None) in (torch.int32, torch.int64)


def check_types(name: str, given: Sequence[Any], result: Any) -> None:
    """The IR has one type of number. Refuse what would mean something else in it."""
    dtype = getattr(result, "dtype", torch.float32)
    if dtype not in (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool):
        raise Unsupported(f"it computes in {dtype}; leave the precision to the layer")
    if (name.startswith("bitwise") and dtype != torch.bool) or (name in RESHAPES and dtype != given[0].dtype):
        raise Unsupported("it works on the bits of numbers")
    if (
        name in ("sum", "cumsum", "prod", "cumprod")
        and given[0].is_floating_point() > dtype.is_floating_point
    ):
        raise Unsupported(f"it reduces floats as {dtype}; convert them first")


def _operation(arrays: Arrays, name: str, integer: bool) -> Callable[..., Any]:
    rule = INTEGER_RULES[name] if integer and name in INTEGER_RULES else RULES.get(name)
    if rule:
        return partial(_pointwise, partial(rule, arrays.g))
    if other := MOVES.get(name) or REDUCTIONS.get(name):
        return partial(other, arrays)
    raise Unsupported(f"the kernels have no operation {name!r}; {_CURES.get(name, 'write it with others')}")


def _pointwise(rule: Callable[..., Node], *args: Any, **kwargs: Any) -> Items:
    def one(*values: Any) -> Node:
        return rule(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    values = [*args, *kwargs.values()]
    return each(one, *(arg.items if isinstance(arg, NodeArray) else array(arg) for arg in values))


def _typed(arrays: Arrays, items: Any, fake: Any, dtype: torch.dtype) -> NodeArray:
    value, own = arrays.value(items, getattr(fake, "shape", ())), getattr(fake, "dtype", None)
    widened = own == torch.float64 and own not in (dtype, torch.get_default_dtype())
    if widened and any(node.axes for node in value.items.flat):
        raise Unsupported("it computes in torch.float64; leave the precision to the layer")
    items = each(arrays.g.truth if own == torch.bool else arrays.g.number, value.items)
    return NodeArray(items, value.axes, fake if isinstance(fake, torch.SymInt) else None)
