"""Twins of `F.batch_norm` and of depthwise `F.conv1d/2d/3d` that run a formula.

`owner` is the module that holds the formula's extra tensors and is in train or eval mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap import ops
from layerswap.errors import LayerSwapError
from layerswap.layers.base import Settings, autocast_dtype, empty_result
from layerswap.layers.side_inputs import Value, fit, keep_alive

Sizes = int | Sequence[int]


def batch_norm(
    settings: Settings,
    owner: nn.Module,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    track: bool = True,
) -> Tensor:
    """As `F.batch_norm`. With `track=False` the formula can read the buffers, but they do not move."""
    binding = settings.binding
    formula = binding.formula
    shape = input.shape
    if len(shape) < 2:
        raise ValueError(f"expected at least 2D input (got {len(shape)}D input)")
    tensors = {}
    if weight is not None:
        tensors["weight"] = weight
    if bias is not None:
        tensors["bias"] = bias
    if running_mean is not None and running_var is not None:
        tensors["running_mean"] = running_mean
        tensors["running_var"] = running_var
    elif not training:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    for name in formula.params:
        tensors[name] = getattr(owner, name)
    for name in formula.buffers:
        tensors[name] = getattr(owner, name)

    group = _sync_group(settings, owner) if training else None
    if group is None:
        if input.numel() == 0:
            return empty_result(shape, input, tensors.values())
        if training and input.numel() == shape[1]:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")

    if formula.inputs:
        fed = settings.fed.read(formula.inputs, input.device)
        tensors.update({name: _per_position(name, value, shape) for name, value in fed.items()})
    output, tracked = ops.batch_norm(binding, input, tensors, training=training, eps=eps, group=group)
    if formula.inputs:
        keep_alive(fed, output)
    if training and track and tracked and running_mean is not None:
        _move_buffers(owner, tensors, tracked, momentum, chunked=formula.chunk_size is not None)
    return output


def _sync_group(settings: Settings, owner: nn.Module) -> Any:
    wanted = isinstance(owner, nn.SyncBatchNorm) if settings.sync is None else settings.sync
    if not (wanted and owner.training and dist.is_available() and dist.is_initialized()):
        return None
    group: Any = getattr(owner, "process_group", None) or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


def _per_position(name: str, value: Value, shape: torch.Size) -> Tensor:
    if isinstance(value, Tensor) and value.dim() == len(shape) and value.shape[1] == 1:
        value = value.squeeze(1)
    fitted = fit(name, value, (shape[0], *shape[2:]), "the input's shape without the channels")
    return fitted.unsqueeze(-1).flatten(1)


def _move_buffers(
    owner: nn.Module,
    tensors: dict[str, Tensor],
    tracked: dict[str, Tensor],
    momentum: float | None,
    *,
    chunked: bool,
) -> None:
    """Move each buffer as the stock layer would if it were called on each chunk in turn."""
    chunks = next(iter(tracked.values())).shape[0]
    count = None
    counts = (chunked or momentum is None) and isinstance(owner, _BatchNorm)
    if counts and isinstance(owner.num_batches_tracked, Tensor):
        count = owner.num_batches_tracked.add_(chunks - 1)  # its forward has counted the first
        momentum = None if owner.momentum is None else momentum
    for name, values in tracked.items():
        buffer, values = tensors[name], values.detach() if values.requires_grad else values
        if momentum is None:
            if count is not None:
                buffer.add_((values - buffer).sum(0) / count)
        elif not chunked and buffer.dtype == values.dtype:
            buffer.mul_(1 - momentum).add_(values[0], alpha=momentum)
        else:
            age = torch.arange(chunks - 1, -1, -1, dtype=values.dtype, device=values.device)
            share = (momentum * (1 - momentum) ** age).view(-1, *[1] * buffer.dim())
            buffer.copy_((values * share).sum(0).add(buffer, alpha=(1 - momentum) ** chunks))


def depthwise_conv(
    settings: Settings,
    owner: nn.Module,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    *,
    padding_mode: str = "zeros",
) -> Tensor:
    """As `F.conv1d`, `F.conv2d` or `F.conv3d` with one group for each input channel."""
    binding = settings.binding
    formula = binding.formula
    filters, per_group, *kernel = weight.shape
    rank = len(kernel)
    if input.dim() == rank + 1:
        arguments = (weight, bias, stride, padding, dilation)
        return depthwise_conv(settings, owner, input[None], *arguments, padding_mode=padding_mode)[0]
    if input.dim() != rank + 2:
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to conv{rank}d, "
            f"but got input of size: {list(input.shape)}"
        )
    samples, channels, *sizes = input.shape
    if per_group != 1 or channels == 0 or filters % channels:
        raise LayerSwapError(
            f"a weight of size {list(weight.shape)} is not depthwise for input{list(input.shape)}"
        )
    if (dtype := autocast_dtype(input)) is not None:
        input = input.to(dtype)
    elif input.dtype != weight.dtype:
        raise RuntimeError(f"Input type ({input.dtype}) and weight type ({weight.dtype}) should be the same")

    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    if formula.padding is None and not isinstance(padding, str):
        pads = tuple([(size, size) for size in _per_axis(padding, rank)])
    else:
        pads = _named_padding(formula.padding or str(padding), kernel, stride, dilation)
    for axis in range(rank):
        if sizes[axis] + sum(pads[axis]) <= dilation[axis] * (kernel[axis] - 1) or sizes[axis] == 0:
            raise RuntimeError(
                f"Kernel size can't be greater than actual input size: kernel {kernel} with dilation "
                f"{list(dilation)}, input {sizes} with padding {list(pads)}"
            )

    tensors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    for name in formula.params:
        tensors[name] = getattr(owner, name)
    if samples == 0:
        geometry = zip(sizes, pads, kernel, stride, dilation, strict=True)
        sizes = [(size + sum(pad) - d * (k - 1) - 1) // s + 1 for size, pad, k, s, d in geometry]
        return empty_result((0, filters, *sizes), input, tensors.values())
    if padding_mode != "zeros":
        padded = F.pad(input, [side for pad in reversed(pads) for side in pad], mode=padding_mode)
        input, pads = padded.to(input.dtype), ((0, 0),) * rank  # autocast pads in float32
    return ops.depthwise_conv(
        binding, input, tensors, training=owner.training, stride=stride, padding=pads, dilation=dilation
    )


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
) -> tuple[tuple[int, int], ...]:
    reach = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    if name == "causal":
        return tuple([(size, 0) for size in reach])
    if name == "valid":
        return ((0, 0),) * len(kernel)
    if name != "same":
        raise RuntimeError(f"Invalid padding string: {name!r}")
    if any(step != 1 for step in stride):
        raise RuntimeError("padding='same' is not supported for strided convolutions")
    return tuple([(size // 2, size - size // 2) for size in reach])
