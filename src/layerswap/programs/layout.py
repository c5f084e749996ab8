"""The layouts of the tensors that go into a kernel and come out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layerswap.errors import LayerSwapError
from layerswap.torch_private.modes import func_transforms_active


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
    if is_channels_last(like) and func_transforms_active():  # vmap has no memory formats
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous(memory_format=format_of(like))


def expect_shapes(formula: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name in tensors and tensors[name].shape != shape:
            raise LayerSwapError(
                f"{formula} needs {name!r} of the shape {list(shape)} for this input, "
                f"not {list(tensors[name].shape)}"
            )
