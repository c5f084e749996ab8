"""`F.batch_norm` with a formula. `owner` is the module that holds the formula and its extra tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap import runtime
from layerswap.kinds.norm import exchange
from layerswap.kinds.norm.geometry import COUNT, STOCK, Update
from layerswap.kinds.norm.sharded import run_sharded
from layerswap.kinds.norm.sides import run_with_sides
from layerswap.layers.base import Settings, empty_result
from layerswap.layers.extras import for_each_unit
from layerswap.layers.kind import Arguments, StockFunctions
from layerswap.runtime import Binding, Run

aten = torch.ops.aten
_ATEN = ("input", *STOCK, "training", "momentum", "eps")
_STAY, _EXPONENTIAL, _CUMULATIVE, _ = map(int, Update)  # an enum's members are slow to look up


def batch_norm(
    owner: Any,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    track: bool,
    count: Tensor | None = None,
    counted: int = 0,
    sides: Mapping[str, Any] = {},
    run: Run = runtime.run,
) -> Tensor:
    """With `track` the buffers move, and `count` gains one for each chunk, less what has been `counted`."""
    settings = owner._layerswap
    binding = settings.binding
    formula = binding.formula
    tensors = {"x": input}
    if weight is not None:
        tensors["weight"] = weight
    if bias is not None:
        tensors["bias"] = bias
    if running_mean is not None and running_var is not None:
        tensors["running_mean"] = running_mean
        tensors["running_var"] = running_var
    elif not training:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    for name, param in formula.params.items():
        tensors[name] = for_each_unit(getattr(owner, name), param, input.shape[1])
    for name in formula.buffers:
        tensors[name] = getattr(owner, name)

    group, update, elements = 0, _STAY, input.numel()
    if training:
        group = _sync_group(settings, owner)
        if not group and elements == input.shape[1] and elements:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {input.shape}"
            )
        if track and running_mean is not None:
            update = _EXPONENTIAL if momentum is not None else _STAY if count is None else _CUMULATIVE
    if elements == 0 and not group:
        if count is not None:
            count.add_(1 - counted)
        return empty_result(input.shape, input, list(tensors.values())[1:])
    if count is not None:
        tensors[COUNT] = count

    geometry, numbers = (update, counted, 0, 0, group), (eps, 0.0 if momentum is None else momentum)
    if type(input) is not Tensor and hasattr(input, "device_mesh"):
        return run_sharded(owner, sides, tensors, training, geometry, numbers)
    if group:  # all ranks must run the same kernel, though a hook may keep one of them from folding
        run = runtime.run
    if formula.inputs or sides:
        return run_with_sides(run, owner, sides, 0, tensors, training, geometry, numbers)
    return run(binding, tensors, training, geometry, numbers)[0]


def check_eps(eps: float, training: bool) -> None:
    """As `F.batch_norm` does."""
    if training and eps <= 0:
        raise ValueError(f"batch_norm eps must be positive during training, but got {eps}")
    if eps < 0:
        raise ValueError(f"batch_norm eps must be non-negative, but got {eps}")


def _sync_group(settings: Settings, owner: nn.Module) -> int:
    wanted = isinstance(owner, nn.SyncBatchNorm) if settings.sync is None else settings.sync
    if not (wanted and owner.training and dist.is_available() and dist.is_initialized()):
        return 0
    group: Any = getattr(owner, "process_group", None) or dist.group.WORLD
    return exchange.number_of(group) if dist.get_world_size(group) > 1 else 0


def prepare(binding: Binding, dtype: torch.dtype, names: Collection[str]) -> None:
    binding.prepare(dtype, names, modes=(True, False) if "running_mean" in names else (True,))


class BatchNormFunctions(StockFunctions):
    label = "batch_norm"
    positional = {
        F.batch_norm: (
            "input",
            "running_mean",
            "running_var",
            "weight",
            "bias",
            "training",
            "momentum",
            "eps",
        ),
        torch.batch_norm: (*_ATEN, "cudnn_enabled"),
        aten.batch_norm.default: (*_ATEN, "cudnn_enabled"),
        aten._native_batch_norm_legit.default: _ATEN,
        aten._native_batch_norm_legit.no_stats: (*_ATEN[:3], *_ATEN[5:]),
        aten._native_batch_norm_legit_functional.default: _ATEN,
        aten._native_batch_norm_legit_no_training.default: (*_ATEN[:5], *_ATEN[6:]),
    }
    defaults = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
    may_lack_tensors = True

    def attributes(self, arguments: Arguments) -> dict[str, Any]:
        x, own = arguments["input"], self.anchor(arguments)
        found = {
            "eps": arguments["eps"],
            "momentum": arguments["momentum"],
            "affine": arguments["weight"] is not None,
            "bias": arguments["bias"] is not None,
            "track_running_stats": arguments.get("running_mean") is not None,
        }
        if isinstance(own, Tensor):
            found |= {"num_features": own.numel(), "dtype": own.dtype}
        elif isinstance(x, Tensor):
            found |= {"num_features": x.shape[1], "dtype": x.dtype}
        return found

    def stock_class(self, arguments: Arguments) -> type[nn.Module] | None:
        x = arguments["input"]
        return (
            {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.dim(), nn.BatchNorm1d)
            if isinstance(x, Tensor)
            else None
        )

    def prepare(self, binding: Binding, attributes: Arguments) -> None:
        present = (attributes["affine"], attributes["bias"], *[attributes["track_running_stats"]] * 2)
        names = [name for name, there in zip(STOCK, present, strict=True) if there]
        prepare(binding, attributes.get("dtype", torch.float32), names)

    def run(self, owner: Any, arguments: Arguments, run: Run = runtime.run) -> Tensor:
        input, training, momentum = arguments["input"], arguments["training"], arguments["momentum"]
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if "cudnn_enabled" not in arguments:  # torch.batch_norm takes any
            check_eps(arguments["eps"], training)
        # A subclass's forward has counted one batch and worked out its momentum, but knows nothing of chunks.
        count, chunked = None, owner._layerswap.binding.formula.chunk_size is not None
        if (chunked or momentum is None) and training and isinstance(owner, _BatchNorm):
            count = owner.num_batches_tracked
            momentum = None if count is not None and owner.momentum is None else momentum
        tensors: Any = [arguments.get(name) for name in STOCK]
        rest: Any = (training, momentum, arguments["eps"], True, count, 1, {}, run)
        return batch_norm(owner, input, *tensors, *rest)
