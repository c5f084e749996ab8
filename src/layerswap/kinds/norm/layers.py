"""The stock norms with a formula. Each takes its formula's side inputs as keywords."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from layerswap.errors import warn
from layerswap.formula import Formula
from layerswap.kinds.norm import offset
from layerswap.kinds.norm.batch import batch_norm, check_eps
from layerswap.kinds.norm.per_sample import group_norm, instance_norm, layer_norm, rms_norm
from layerswap.kinds.norm.sides import batched
from layerswap.layers.base import Swapped
from layerswap.layers.extras import Extra, extras_for
from layerswap.runtime import Run, run


class _WithStatistics(Swapped):
    @staticmethod
    def _extras(layer: _NormBase, formula: Formula) -> list[Extra]:
        return extras_for(formula, layer.num_features)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()  # type: ignore[misc]
        for extra in self._own_extras():
            if extra.is_buffer:
                extra.fill(getattr(self, extra.name))


class BatchNorm(_WithStatistics, _BatchNorm):
    def forward(self, input: Tensor, *, _run: Run = run, **sides: Any) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input, **sides)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean, var, training = self.running_mean, self.running_var, self.training
        track = training and self.track_running_stats
        count = self.num_batches_tracked if track else None
        training = training or (mean is None and var is None)
        if (eps := self.eps) <= 0:
            check_eps(eps, training)
        weight, bias = self.weight, self.bias
        return batch_norm(
            self, input, weight, bias, mean, var, training, self.momentum, eps, track, count, 0, sides, _run
        )

    _run = forward


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    pass


class InstanceNorm(_WithStatistics, _InstanceNorm):
    def forward(self, input: Tensor, *, _run: Run = run, **sides: Any) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input, **sides)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        axis = input.dim() - self._get_no_batch_dim()  # type: ignore[no-untyped-call]
        if input.shape[axis] != self.num_features:
            self._mind_width(axis, input.shape[axis])
        if not axis:
            input, sides = input[None], batched(self, sides, input.device)
        own = self.training or not self.track_running_stats
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        output = instance_norm(self, input, *tensors, own, self.momentum or 0.0, self.eps, sides, _run)
        return output if axis else output[0]

    _run = forward

    def _mind_width(self, axis: int, width: int) -> None:
        """Programs and torch's tests match these texts."""
        if self.affine:
            raise ValueError(
                f"expected input's size at dim={axis} to match num_features ({self.num_features}), "
                f"but got: {width}."
            )
        warn(f"input's size at dim={axis} does not match num_features")


class GroupNorm(Swapped, nn.GroupNorm):
    def forward(self, input: Tensor, *, _run: Run = run, **sides: Any) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input, **sides)
        return group_norm(self, input, self.num_groups, self.weight, self.bias, self.eps, sides, _run)

    _run = forward

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        return extras_for(formula, layer.num_channels)


class _OverRows(Swapped):
    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        return extras_for(formula, math.prod(layer.normalized_shape))


class LayerNorm(_OverRows, nn.LayerNorm):
    def forward(self, input: Tensor, *, _run: Run = run, **sides: Any) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input, **sides)
        return layer_norm(self, input, self.normalized_shape, self.weight, self.bias, self.eps, sides, _run)

    _run = forward


class RMSNorm(_OverRows, nn.RMSNorm):
    def forward(self, x: Tensor, *, _run: Run = run, **sides: Any) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._record(x, **sides)
        return rms_norm(self, x, self.normalized_shape, self.weight, self.eps, sides, _run)

    _run = forward


class OffsetRMSNorm(_OverRows, offset.OffsetRMSNorm):
    def forward(self, x: Tensor, *, _run: Run = run, **sides: Any) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._record(x, **sides)
        return rms_norm(self, x, self.normalized_shape, self.scale(), self.eps, sides, _run, casts=False)

    _run = forward
