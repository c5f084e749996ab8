"""One call of a program on real operands, and the contract that each kernel back end meets."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from layerswap.formula import Option
from layerswap.ir import Ref
from layerswap.schedule import schedule_lstm, schedule_norm
from layerswap.trace.program import Program

Tensors = dict[str, Tensor]


class Window(NamedTuple):
    """A convolution's geometry along one axis."""

    size: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - self.span) // self.stride + 1


@dataclass(slots=True)
class Call:
    """`tensors` are named and shaped as the functions of `layerswap.ops` take them, with any strides.

    A cell's states are there under their names, and so is `batch_sizes` for packed input. `geometry` is a
    norm's chunk size (0 for none), a cell's `reverse`, or a convolution's windows, flattened.
    """

    program: Program
    tensors: Tensors
    scalars: dict[str, float]  # `eps` and `option.<name>`
    geometry: tuple[int, ...]

    @property
    def options(self) -> dict[str, Option]:
        return {
            **self.program.fixed,
            **{name: self.scalars[f"option.{name}"] for name in self.program.runtime},
        }

    @property
    def chunk(self) -> int:
        return self.geometry[0] or self.tensors["x"].shape[0]

    @property
    def chunks(self) -> int:
        return (self.tensors["x"].shape[0] + self.chunk - 1) // self.chunk if self.geometry[0] else 1

    @property
    def reverse(self) -> bool:
        return bool(self.geometry[0])

    @property
    def windows(self) -> list[Window]:
        return [Window(*self.geometry[at : at + 5]) for at in range(0, len(self.geometry), 5)]

    def output_lengths(self) -> list[int]:
        """A convolution's outputs along each axis."""
        lengths = self.tensors["x"].shape[2:]
        return [window.outputs(length) for window, length in zip(self.windows, lengths, strict=True)]

    def batch_sizes(self) -> list[int]:
        """A cell's number of rows at each step."""
        if "batch_sizes" in self.tensors:
            return self.tensors["batch_sizes"].tolist()
        batch = self.tensors["c"].shape[0]
        return [batch] * (self.tensors["x"].shape[0] // batch) if batch else [0]

    def per_channel(self, ref: Ref) -> Tensor | float:
        """A norm's or a convolution's outer input: a number, or a view with one value for each channel."""
        if ref.name in self.scalars:
            return self.scalars[ref.name]
        tensor = self.tensors[ref.name]
        return tensor if tensor.ndim == 1 else tensor.flatten(1)[:, ref.at]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Call:
        return Call(self.program, {**self.tensors, **tensors}, self.scalars, self.geometry)


class Kernel(Protocol):
    """One program on one back end, for calls with the sizes, strides and dtypes of the first."""

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        """Results laid out as `empty_outputs`, and, if `save`, as `empty_saved`."""

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        """The gradient of each operand in `needs`, in its shape and any float dtype. `saved` stays intact."""


def is_channels_last(x: Tensor) -> bool:
    """Whether results keep the channels innermost, as those of the stock layers would."""
    return x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous()


def format_of(like: Tensor) -> torch.memory_format:
    if not is_channels_last(like):
        return torch.contiguous_format
    return torch.channels_last if like.ndim == 4 else torch.channels_last_3d


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` without gaps, in the layout that the kernels use for `like`."""
    return tensor.contiguous(memory_format=format_of(like))


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=format_of(like))


def empty_outputs(call: Call) -> Tensors:
    program, tensors = call.program, call.tensors
    x = tensors["x"]
    if program.formula.kind == "depthwise_conv":
        return {"y": empty((x.shape[0], tensors["weight"].shape[0], *call.output_lengths()), x)}
    if program.formula.kind == "lstm":
        outputs = {"y": x.new_empty(x.shape[0], tensors["c"].shape[1])}
        return outputs | {name: x.new_empty(tensors[name].shape) for name in program.outputs[1:]}
    outputs = {"y": empty(x.shape, x)}
    for name in program.outputs[1:]:
        outputs[name] = x.new_empty((call.chunks, *tensors[name].shape), dtype=program.signature.dtype)
    return outputs


def empty_saved(call: Call) -> list[Tensor]:
    """What the forward hands to the backward, besides the operands. A back end fills it as it likes.

    Norm: the forward's folds for each chunk and channel, then for each sample if any fold is per sample.
    Cell, for each row: `gates` (or `from_input`), `from_hidden` if apart, the `h` and the other states that
    the step started from, and the forward's folds.
    """
    program, x = call.program, call.tensors["x"]
    dtype = program.signature.dtype
    if program.formula.kind == "batch_norm":
        folds = schedule_norm(program.ir).forward.folds
        samples = x.shape[0] if any(fold.axes for fold in folds) else 0
        return [x.new_empty((count, len(folds), x.shape[1]), dtype=dtype) for count in (call.chunks, samples)]
    if program.formula.kind == "lstm":
        rows, hidden = x.shape[0], call.tensors["c"].shape[1]
        width = len(program.formula.gates) * hidden
        return [
            x.new_empty((rows, width), dtype=dtype),
            x.new_empty((rows, width if program.apart else 0), dtype=dtype),
            x.new_empty((rows, call.tensors["h"].shape[1])),
            x.new_empty((1 + len(program.formula.states), rows, hidden), dtype=dtype),
            x.new_empty((rows, len(schedule_lstm(program.ir).forward.folds)), dtype=dtype),
        ]
    return []


def stacked(call: Call, columns: Mapping[Ref, Tensor], needs: Collection[str]) -> Tensors:
    """Gradients in the shapes of their parameters, from one column, `[C]` or `[C, K]`, for each entry."""
    grads: Tensors = {}
    for name in {ref.name for ref in columns}.intersection(needs):
        shape = call.tensors[name].shape
        count = 1 if name == "weight" else math.prod(shape[1:])
        parts = [columns[Ref(name, at)] for at in range(count)]
        grad = (parts[0] if count == 1 else torch.stack(parts, 1)).reshape(shape)
        # Two parameters may have one gradient, and autograd would make its memory the `.grad` of both.
        grads[name] = grad.clone() if any(_aliases(grad, other) for other in grads.values()) else grad
    return grads


def _aliases(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage() and bool(a.storage_offset() == b.storage_offset())
