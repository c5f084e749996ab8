"""Call a formula on named tensors, and check what it returns. Tracing and the eager back end both do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Option
from layerswap.text import suggest

APART = ("from_input", "from_hidden", "bias")  # the three terms of a cell's gates


@dataclass(frozen=True)
class Signature:
    """All that a trace depends on, besides the formula and its options."""

    training: bool
    dtype: torch.dtype  # what the maths is done in: float32 or float64
    absent: frozenset[str]  # the tensors that the layer lacks, and the side inputs that were not fed
    kernel_size: tuple[int, ...] = ()
    projected: bool = False


def center(formula: Formula, kernel_size: tuple[int, ...]) -> int:
    index = 0
    for size in kernel_size:
        index = index * size + (size - 1 if formula.padding == "causal" else (size - 1) // 2)
    return index


def buffer_names(formula: Formula) -> tuple[str, ...]:
    """All that a norm can track."""
    return ("running_mean", "running_var", *formula.buffers)


def state_names(formula: Formula) -> tuple[str, ...]:
    return ("h", "c", *formula.states)


class Layer:
    """The `layer` argument of a formula."""

    def __init__(self, values: Mapping[str, Any], read: set[str]) -> None:
        vars(self).update(__values__=values, __read__=read)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("__values__", {})
        if name not in values:
            raise AttributeError(
                f"layer has no {name!r}; it offers {', '.join(values)}.{suggest(name, values)}"
            )
        self.__read__.add(name)
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"layer.{name} cannot be assigned to; a buffer changes through layer.track")


def call(
    formula: Formula,
    signature: Signature,
    operands: Mapping[str, Any],
    options: Mapping[str, Option | Tensor],
    read: set[str] | None = None,
) -> dict[str, Tensor]:
    """The formula's outputs by name, for one channel, one sample or one output element.

    A cell is given `gates`, or `from_input`, `from_hidden` and `bias`, or all four. `read` gains the names
    that the formula reads from `layer`.
    """
    values = dict(operands)
    state = tuple(values.pop(name) for name in state_names(formula)) if formula.kind == "lstm" else ()
    like = state[1] if state else values["x"]
    for name in signature.absent & {"weight", "bias", *formula.inputs}:
        default = formula.inputs.get(name, float(name == "weight"))
        spread = name in formula.inputs and not state
        values[name] = torch.full_like(like, default) if spread else like.new_full((), default)
    outputs: dict[str, Any] = {}
    shapes = {"y": () if formula.kind == "depthwise_conv" else like.shape}

    def track(**moved: Any) -> None:
        for name, value in moved.items():
            if name not in buffer_names(formula):
                raise ValueError(f"layer.track got {name!r}, which is not a buffer; declare it in buffers=")
            if name not in signature.absent:
                value = value.detach() if isinstance(value, Tensor) else like.new_full((), value)
                shapes[name] = values[name].shape
                outputs[name] = value.reshape(()) if not shapes[name] and _is_single(value) else value

    if formula.kind == "lstm":
        if "from_input" in values:
            values["bias"] = values["bias"].expand_as(values["from_input"])
        if "gates" not in values:
            values["gates"] = values["from_input"] + values["from_hidden"] + values["bias"]
        args: tuple[Any, ...] = (values.pop("gates"), state)
        values["output"] = lambda y: outputs.update(y=y)
    else:
        args = (values.pop("x"),)
        is_norm = formula.kind == "batch_norm"
        values |= {"track": track} if is_norm else {"center": center(formula, signature.kernel_size)}
    values["training"] = signature.training
    keywords = {name: options[name] for name in options if not (name == "chunk_size" and formula.chunk_size)}
    result = formula.fn(*args, Layer(values, set() if read is None else read), **keywords)

    if formula.kind == "lstm":
        names = state_names(formula)
        if not isinstance(result, tuple | list) or len(result) != len(names):
            raise FormulaError(
                f"{formula.where}: {formula.name} must return the new state ({', '.join(names)})"
            )
        outputs |= zip(names, result, strict=True)
        shapes |= dict.fromkeys(names, like.shape)
    else:
        outputs["y"] = result
    for name, value in outputs.items():
        _check(formula, name, value, shapes[name])
    return {name: value.to(like.dtype) for name, value in outputs.items()}


def _is_single(value: Tensor) -> bool:
    return all(isinstance(size, int) and size == 1 for size in value.shape)


def _check(formula: Formula, name: str, value: object, shape: tuple[int, ...]) -> None:
    if isinstance(value, Tensor) and value.shape == shape:
        return
    what = "its result" if name == "y" else repr(name)
    got = type(value).__name__ if not isinstance(value, Tensor) else f"the shape {list(value.shape)}"
    wanted = f"a tensor of the shape {list(shape)}" if shape else "one number (a tensor with no dimensions)"
    raise FormulaError(f"{formula.where}: {formula.name} gives {got} for {what}, which must be {wanted}")
