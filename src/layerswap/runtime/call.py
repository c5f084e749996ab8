"""One call of a program on its operands, and the layouts of what goes in and comes out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.errors import LayerSwapError
from layerswap.ir import Ref, option

if TYPE_CHECKING:
    from layerswap.formula import Option
    from layerswap.trace.program import Program

Tensors = dict[str, Tensor]


class Call(NamedTuple):
    """`tensors` may have any strides, and parameters another float dtype than `x`, which comes first."""

    program: Program
    tensors: Tensors
    numbers: dict[Ref, float]  # the kind's own, then the float options
    geometry: Any  # the family's named tuple

    @property
    def x(self) -> Tensor:
        return self.tensors["x"]

    @property
    def options(self) -> dict[str, Option]:
        return {**self.program.fixed, **{name: self.numbers[option(name)] for name in self.program.runtime}}

    @property
    def learning(self) -> list[str]:
        """The operands that can get a gradient."""
        return [name for name in self.tensors if name in self.program.learns]

    def per_channel(self, ref: Ref) -> Tensor | float:
        """A number, or a view of the entry `ref` of an operand that has its channels first."""
        if ref in self.numbers:
            return self.numbers[ref]
        tensor = self.tensors[ref.name]
        return tensor if tensor.ndim == 1 else tensor.flatten(1)[:, ref.at]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Call:
        return Call(self.program, {**self.tensors, **tensors}, self.numbers, self.geometry)


class Spec(NamedTuple):
    """A tensor that is yet to be allocated."""

    shape: Sequence[int]
    dtype: torch.dtype
    format: torch.memory_format = torch.contiguous_format

    def strides(self) -> tuple[int, ...]:
        axes = [*range(len(self.shape))]
        found, step = list(axes), 1
        for axis in reversed(axes if self.format == torch.contiguous_format else [0, *axes[2:], 1]):
            found[axis], step = step, step * self.shape[axis]
        return tuple(found)

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=self.format)


def is_channels_last(x: Tensor) -> bool:
    """Whether results keep the channels innermost, as those of the stock layers would."""
    if x.ndim < 4 or x.stride(1) != 1 or x.is_contiguous():
        return False
    return x.shape[1] > 1 and x.shape[2:].numel() > 1  # or else a dense copy would be contiguous too


def format_of(like: Tensor) -> torch.memory_format:
    if not is_channels_last(like):
        return torch.contiguous_format
    return torch.channels_last if like.ndim == 4 else torch.channels_last_3d


def spec_of(like: Tensor) -> Spec:
    return Spec(like.shape, like.dtype, format_of(like))


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` without gaps, in the layout that the kernels use for `like`."""
    if is_channels_last(like) and torch_private.func_transforms_active():  # vmap has no memory formats
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous(memory_format=format_of(like))


def stacked(call: Call, columns: Mapping[Ref, Tensor], names: Sequence[str]) -> list[Tensor]:
    """Tensors shaped as the operands `names`, from a column for each entry, or one that holds all entries."""
    found = []
    for name in names:
        parts = [columns[ref] for ref in sorted(columns) if ref.name == name]
        # Stacking copies, or two parameters with one gradient would share its memory as their `.grad`.
        found.append(torch.stack(parts, 1).reshape(call.tensors[name].shape))
    return found


def expect_shapes(formula: str, tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name in tensors and tensors[name].shape != shape:
            raise LayerSwapError(
                f"{formula} needs {name!r} of the shape {list(shape)} for this input, "
                f"not {list(tensors[name].shape)}"
            )
