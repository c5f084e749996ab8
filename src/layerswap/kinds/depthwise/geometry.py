"""Where a convolution's windows lie on its input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from layerswap.errors import LayerSwapError
from layerswap.formula import Formula

Sizes = int | Sequence[int]


class Window(NamedTuple):
    """Along one axis."""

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


class Geometry(NamedTuple):
    windows: tuple[Window, ...]

    def output_shape(self, x: Tensor, weight: Tensor) -> tuple[int, ...]:
        lengths = [window.outputs(x.shape[2 + axis]) for axis, window in enumerate(self.windows)]
        return (x.shape[0], weight.shape[0], *lengths)

    def pads(self) -> list[int]:
        """As `F.pad` takes them."""
        return [side for window in self.windows[::-1] for side in (window.before, window.after)]


def geometry_of(
    formula: Formula, x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes | str | None, dilation: Sizes
) -> Geometry:
    """Raises the stock layer's errors. With `padding=None` the input has been padded already."""
    kernel, sizes = [int(size) for size in weight.shape[2:]], list(x.shape[2:])
    rank = len(kernel)
    if x.dim() != rank + 2:
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to conv{rank}d, "
            f"but got input of size: {list(x.shape)}"
        )
    if weight.shape[1] != 1 or x.shape[1] == 0 or weight.shape[0] % x.shape[1]:
        raise LayerSwapError(
            f"a weight of size {list(weight.shape)} is not depthwise for input{list(x.shape)}"
        )
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    if padding is None or (formula.padding is None and not isinstance(padding, str)):
        pads = [(size, size) for size in _per_axis(padding or 0, rank)]
    else:
        pads = _named_padding(formula.padding or str(padding), kernel, stride, dilation)
    windows = tuple([Window(kernel[at], stride[at], *pads[at], dilation[at]) for at in range(rank)])
    for size, window in zip(sizes, windows, strict=True):
        if min(window.before, window.after) < 0 or min(window.stride, window.dilation) < 1:
            raise LayerSwapError(f"bad stride, padding or dilation: {stride}, {pads}, {dilation}")
        if size + window.before + window.after < window.span or size == 0:
            raise RuntimeError(
                f"Kernel size can't be greater than actual input size: kernel {kernel} with dilation "
                f"{list(dilation)}, input {sizes} with padding {pads}"
            )
    return Geometry(windows)


def _per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    if not isinstance(sizes, (tuple, list)):
        return (sizes,) * rank  # type: ignore[return-value]
    if len(sizes) == rank:
        return tuple(sizes)
    if len(sizes) != 1:
        raise RuntimeError(f"expected one number or {rank} for a {rank}D convolution, but got {sizes}")
    return tuple(sizes) * rank


def _named_padding(
    name: str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[tuple[int, int]]:
    reach = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    if name == "causal":
        return [(size, 0) for size in reach]
    if name == "valid":
        return [(0, 0)] * len(kernel)
    if name != "same":
        raise RuntimeError(f"Invalid padding string: {name!r}")
    if any(step != 1 for step in stride):
        raise RuntimeError("padding='same' is not supported for strided convolutions")
    return [(size // 2, size - size // 2) for size in reach]
