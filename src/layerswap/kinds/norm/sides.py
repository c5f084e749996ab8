"""A norm's side inputs: from the shapes that users give to the forms that kernels read."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from layerswap.formula import Formula
from layerswap.layers.side_inputs import Sides, fit, is_one, with_keywords
from layerswap.programs.call import Tensors
from layerswap.runtime import Run
from layerswap.torch_private.modes import is_exporting
from layerswap.trace.view import Side


def run_with_sides(
    run: Run, owner: Any, keywords: Mapping[str, Any], features: int, tensors: Tensors, *arguments: Any
) -> Tensor:
    """`run`, with what has been fed and what came by keyword."""
    x = tensors["x"]
    stored = as_operands(broadcastable(owner, keywords, x, features), x, features)
    return run(owner._layerswap.binding, tensors | stored, *arguments)[0]


def as_operands(values: Tensors, x: Tensor, features: int) -> Tensors:
    if is_exporting():  # reshaping a slice would fix a dynamic size whose example is 1
        values = {name: one.clone(memory_format=torch.contiguous_format) for name, one in values.items()}
    return _for_rows(values, x.shape, x.dim() - features) if features else _for_channels(values, x.shape)


def _given(owner: Any, keywords: Mapping[str, Any], device: torch.device) -> Sides:
    formula = owner._layerswap.binding.formula
    return with_keywords(formula, owner._layerswap.fed.read(formula.inputs, device), keywords)


def batched(owner: Any, keywords: Mapping[str, Any], device: torch.device) -> Sides:
    """The side inputs of an unbatched input, as keywords for a batch of one."""
    values = _given(owner, keywords, device).items()
    return {name: one[None] if isinstance(one, Tensor) and one.dim() else one for name, one in values}


def joined(owner: Any, keywords: Mapping[str, Any], x: Tensor) -> Sides:
    """The side inputs of a padded batch, as keywords for the rows of its nested form `x`."""
    values = dict(_given(owner, keywords, x.device))
    for name, value in values.items():
        if isinstance(value, Tensor) and value.dim():
            lengths = [len(part) for part in x.unbind()]
            steps = max(*lengths, *value.shape[1:2])
            padded = fit(name, value, (len(lengths), steps, *value.shape[2:]), "that of the padded batch")
            values[name] = torch.cat([rows[:length] for rows, length in zip(padded, lengths, strict=True)])
    return values


def broadcastable(owner: Any, keywords: Mapping[str, Any], x: Tensor, features: int) -> Tensors:
    """Each side input with the rank of `x`. It may come without the channels, or without a row's features."""
    values, shape = _given(owner, keywords, x.device), x.shape
    found, lead = {}, len(shape) - features
    short = tuple(shape[:lead]) if features else (shape[0], *shape[2:])
    for name, value in values.items():
        if isinstance(value, Tensor) and value.dim() == len(shape):
            fit(name, value, tuple(shape), "the input's shape, in which any size may be 1")
            found[name] = value
            continue
        without = "the normalised sizes" if features else "the channels"
        fit(
            name,
            value,
            short,
            f"the input's shape without {without}, or one of the input's rank that broadcasts",
        )
        assert isinstance(value, Tensor)
        own = tuple(value.shape) or (1,) * len(short)
        found[name] = value.reshape((*own, *[1] * features) if features else (own[0], 1, *own[1:]))
    return found


def _for_channels(values: Tensors, shape: torch.Size) -> Tensors:
    found, (samples, channels, *positions) = {}, shape
    for name, value in values.items():
        if is_one(value.shape[1]):
            found[name] = value.expand(samples, 1, *positions).flatten(1)
        elif is_one(math.prod(value.shape[2:])) and not is_one(math.prod(positions)):
            found[name] = value.reshape(-1, channels, 1).expand(samples, channels, 1)
        else:
            found[name] = value if value.shape == shape else value.expand(shape)
    return found


def _for_rows(values: Tensors, shape: torch.Size, lead: int) -> Tensors:
    """The rows are cut into samples after the last dimension along which a `[N, S]` input varies."""
    found, cut = {}, 0
    for name, value in values.items():
        varies = max([0, *[axis + 1 for axis in range(lead) if not is_one(value.shape[axis])]])
        if is_one(math.prod(value.shape[lead:])) and math.prod(shape[lead:]) > 1:
            found[name] = value.expand(*shape[:lead], *value.shape[lead:]).reshape(-1, 1, 1)
        elif is_one(math.prod(shape[varies:lead])):
            found[name] = value if value.shape == shape else value.expand(shape)
        else:
            cut = max(cut, varies)
    sizes = (*shape[:cut], *[1] * (lead - cut), *shape[lead:])
    return {
        name: found[name] if name in found else value.expand(sizes).reshape(-1, math.prod(shape[lead:]))
        for name, value in values.items()
    }


def described(formula: Formula, tensors: Tensors, learning: Collection[str]) -> tuple[Side, ...]:
    """Forms go by the values of `Form`, which a compiler can hold as constants."""
    found, x = [], tensors["x"]
    for name in formula.inputs:
        if (tensor := tensors.get(name)) is not None:
            # Comparing the sizes of another rank would put a guard on a dynamic one.
            is_dense = tensor.dim() == x.dim() and tensor.shape == x.shape
            form = "dense" if is_dense else "positions" if tensor.dim() == 2 else "channels"
            if form != "positions" or name in learning:
                found.append((name, form, name in learning))
    return tuple(found)
