"""The norms in which no sample depends on another, as `torch.nn.functional` has them, with a formula."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.kinds.norm.geometry import Update
from layerswap.kinds.norm.sharded import run_sharded
from layerswap.kinds.norm.sides import joined, run_with_sides
from layerswap.layers.base import empty_result
from layerswap.layers.extras import for_each_unit
from layerswap.programs.call import Tensors
from layerswap.runtime import Run
from layerswap.torch_private.modules import autocast_devices, jagged_like

Sides = Mapping[str, Any]
_STAY, _OF_MEAN = int(Update.NONE), int(Update.OF_MEAN)  # an enum's members are slow to look up
_EPS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}
_AUTOCAST = {name: autocast_devices(name) for name in ("group_norm", "layer_norm", "rms_norm")}


def group_norm(
    owner: Any,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    sides: Sides,
    run: Run,
) -> Tensor:
    if input.dim() < 2 or num_groups < 1 or input.shape[1] % num_groups or input.numel() == num_groups:
        F.group_norm(torch.empty(input.shape, device="cpu"), num_groups)  # raises PyTorch's own error
    tensors = _operands(owner, _autocast(input, "group_norm"), weight, bias)
    return _run(run, owner, tensors, sides, True, (_STAY, 0, num_groups, 0), (eps, 0.0))


def instance_norm(
    owner: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    sides: Sides,
    run: Run,
) -> Tensor:
    tensors, update = _operands(owner, input, weight, bias), _STAY
    if use_input_stats and math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    if running_mean is not None and running_var is not None:
        tensors["running_mean"], tensors["running_var"] = running_mean, running_var
        update = _OF_MEAN if use_input_stats else _STAY
    elif not use_input_stats:
        raise RuntimeError(
            "Expected running_mean and running_var to be defined when use_input_stats is false"
        )
    return _run(run, owner, tensors, sides, use_input_stats, (update, 0, 0, 0), (eps, momentum))


def layer_norm(
    owner: Any,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    sides: Sides,
    run: Run,
    function: str = "layer_norm",
    casts: bool = True,
) -> Tensor:
    if input.is_nested:  # as `nn.TransformerEncoder` makes of a padded batch
        arguments = (normalized_shape, weight, bias, eps, joined(owner, sides, input), run, function, casts)
        return _nested(input, lambda rows: layer_norm(owner, rows, *arguments))
    features = len(normalized_shape)
    if input.shape[-features:] != tuple(normalized_shape) or not features:
        stock = getattr(F, function)
        stock(torch.empty(input.shape, device="cpu"), normalized_shape)  # raises PyTorch's own error
    tensors = _operands(owner, _autocast(input, function) if casts else input, weight, bias, features)
    return _run(run, owner, tensors, sides, True, (_STAY, 0, 0, features), (eps, 0.0))


def rms_norm(
    owner: Any,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
    sides: Sides,
    run: Run,
    casts: bool = True,
) -> Tensor:
    """Unless it `casts`, autocast leaves it alone."""
    eps = _EPS.get(input.dtype, _EPS[torch.float32]) if eps is None else eps
    return layer_norm(owner, input, normalized_shape, weight, None, eps, sides, run, "rms_norm", casts)


def _autocast(input: Tensor, function: str) -> Tensor:
    """Where autocast has a rule for a norm, that is to run it in float32."""
    if input.element_size() == 2 and input.is_floating_point():
        device = input.device.type
        if device in _AUTOCAST[function] and torch.is_autocast_enabled(device):
            return input.float()
    return input


def _operands(
    owner: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, features: int = 0
) -> Tensors:
    """Parameters run along the last `features` axes, or else along the channels."""
    formula, tensors = owner._layerswap.binding.formula, {"x": input}
    if weight is not None:
        tensors["weight"] = weight
    if bias is not None:
        tensors["bias"] = bias
    for name, param in formula.params.items():
        width = math.prod(input.shape[-features:]) if features else input.shape[1]
        tensors[name] = for_each_unit(getattr(owner, name), param, width)
    for name in formula.buffers:
        tensors[name] = getattr(owner, name)
    return tensors


def _run(
    run: Run,
    owner: Any,
    tensors: Tensors,
    sides: Sides,
    training: bool,
    geometry: tuple[int, ...],
    numbers: tuple[float, ...],
) -> Tensor:
    binding, x = owner._layerswap.binding, tensors["x"]
    if type(x) is not Tensor and hasattr(x, "device_mesh"):
        return run_sharded(owner, sides, tensors, training, geometry, numbers)
    if not x.numel():
        return empty_result(x.shape, x, list(tensors.values())[1:])
    if binding.formula.inputs or sides:
        return run_with_sides(run, owner, sides, geometry[-1], tensors, training, geometry, numbers)
    return run(binding, tensors, training, geometry, numbers)[0]


def _nested(input: Any, normalise: Any) -> Tensor:
    """One call for the rows of all sequences."""
    if input.layout == torch.jagged:
        return jagged_like(input, normalise(input.values()))
    parts = input.unbind()
    rows = normalise(torch.cat(parts)).split([len(part) for part in parts])
    return torch.nested.as_nested_tensor(list(rows))
